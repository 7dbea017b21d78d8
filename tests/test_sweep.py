"""perf/sweep, the benchmark for real clusters."""

import configparser
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import rbd
from support.commands import run
from support.waiting import wait_for

PERF = Path(__file__).parents[1] / "perf"


def test_it_refuses_an_image_that_it_did_not_create(lab, tmp_path):
    rbd.RBD().create(lab.ioctx, "nvmeof-sweep-0", 4 << 20)
    with lab.image("nvmeof-sweep-0") as image:
        image.write(b"precious", 0)
        image.metadata_set("nvmeof_sweep", "the ID of the image that this is a copy of")
    result = run(PERF / "sweep", "--gateway", lab.gateway.addr, "--pool", lab.pool, "--output", tmp_path, check=False)
    assert result.returncode and "did not create" in result.stderr
    assert lab.image_bytes("nvmeof-sweep-0").rstrip(b"\0") == b"precious"


@pytest.mark.long
def test_it_sweeps_every_axis_from_a_linux_host(lab, guest, ceph_in_guest):
    shutil.copy(PERF / "sweep", lab.shared)
    for folder in ("jobs", "perfkit"):
        shutil.copytree(PERF / folder, lab.shared / folder)
    allow_guest = {"gateway.allowed_clients": guest.addr}
    lab.gateway.restart(allow_guest)
    request, settings = lab.shared / "request", []
    restart = f"cat >{request}.new && mv {request}.new {request} && while [ -e {request} ]; do sleep 0.2; done"
    command = (
        f"{lab.shared}/sweep --gateway {lab.gateway.addr} --pool {lab.pool} --size 8M --seconds 1 --jobs 16k-randrw"
        f" --images 1 --reactors 1 --client-threads 2 --bdevs-per-cluster 1 --output {lab.shared} --restart '{restart}'"
    )
    with ThreadPoolExecutor(1) as pool:
        sweep = pool.submit(guest.run, command)
        while wait_for(lambda: request.exists() or sweep.done(), timeout_s=1200) and not sweep.done():
            (drop_in := configparser.ConfigParser()).read(request)
            settings.append(list(drop_in["spdk"]))
            lab.gateway.restart(allow_guest | {f"spdk.{key}": value for key, value in drop_in["spdk"].items()})
            request.unlink()
        sweep.result()
    assert settings == [["bdevs_per_cluster"], ["ceph_client_options"], ["tgt_cmd_extra_args"], []]
    results = json.loads((lab.shared / "results.json").read_text())
    assert len(results) == 4
    for axis, jobs in results.items():
        assert all(min(jobs["16k-randrw"][side].values()) > 0 for side in ("gateway", "librbd"))
        assert (lab.shared / f"{axis}.png").stat().st_size
    assert not lab.gateway.api.list_subsystems().subsystems
