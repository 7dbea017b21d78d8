"""The life of a service under real cephadm, in order. tests/cephadm/run sets the cluster up."""

import errno
import json
import re
import uuid
from pathlib import Path

import pytest
import yaml
from support.commands import run
from support.guest import Guest
from support.nvme import Multipath
from support.nvme.controller import HOST_NQN
from support.waiting import wait_for
from support.writer import Writer

pytestmark = pytest.mark.long

CLUSTER = json.loads(Path("/lab/cephadm.json").read_text())
ADDRESSES = {name: host["addr"] for name, host in CLUSTER["hosts"].items()}
SPECS = Path("deploy/cephadm")
SERVICE, NQN = "nvmeof.rbd.group1", "nqn.2016-06.io.spdk:cephadm.group1"
HOST_KEY = "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"
WAY_BACK = {"mount_path": "/src/ceph-nvmeof.conf.d/back.conf", "content": "[gateway]\nuse_upstream_cipher = True\n"}


def until(condition, what=""):
    return wait_for(condition, what, timeout_s=420, interval_s=2, ignore=RuntimeError)


def ceph(command, **options):
    return run("ceph", *command.split(), timeout=300, **options).stdout


def query(command):
    return json.loads(ceph(f"{command} --format=json"))


def on(host, *command, **options):
    return run(*CLUSTER["hosts"][host]["enter"], "systemd-run", "--pipe", "--wait", "-q", *command, **options)


def cli(command, *, host="host0", caller="host0", mount=(), **options):
    """By default it calls from the monitor's machine."""
    container = ["podman", "run", "--rm", "--network=host", *mount, CLUSTER["images"]["cli"]]
    return on(caller, *container, "--server-address", ADDRESSES[host], *command.split(), **options)


def daemons():
    return {each["hostname"]: each for each in query("orch ps --daemon-type nvmeof")}


def container(host):
    """The ID and the image of the host's running gateway."""
    return on(host, "podman", "ps", "--filter=name=nvmeof", "--format={{.ID}} {{.Image}}").stdout.split()


def registrations():
    return query("nvme-gw show rbd group1").get("Created Gateways:", [])


def warnings():
    return {check for check in query("health")["checks"] if check.startswith("NVMEOF_GATEWAY")}


def settle(count=2):
    """Waits until cephadm, the monitor and the service map all have just that many working gateways."""
    until(lambda: [each["Availability"] for each in registrations()] == ["AVAILABLE"] * count, "beacons")
    until(lambda: len(daemons()) == count, "cephadm's list")
    names = {each["daemon_id"] for each in daemons().values()}
    assert {each["gw-id"] for each in registrations()} == {f"client.nvmeof.{name}" for name in names}
    until(lambda: set(query("service dump")["services"]["nvmeof"]["daemons"]) - {"summary"} == names, "ceph -s")
    assert not warnings()


def strays():
    check = query("health detail")["checks"].get("CEPHADM_STRAY_DAEMON", {"detail": []})
    return [detail["message"].split()[2] for detail in check["detail"]]


def use_image(stage):
    ceph(f"config set mgr mgr/cephadm/container_image_nvmeof {CLUSTER['images'][stage]}")


def replace(action, writer, stage="gateway"):
    """Restarts or redeploys the gateways one at a time."""
    for host, daemon in daemons().items():
        before = container(host)[0]
        ceph(f"orch daemon {action} {daemon['daemon_name']}" + " --force" * (action == "restart"))
        until(lambda host=host, before=before: container(host)[:1] not in ([], [before]), f"a new gateway on {host}")
        assert container(host)[1] == CLUSTER["images"][stage]
        until(
            lambda host=host: json.loads(cli("--format json gw info", host=host).stdout)["gateway_initialization_over"]
        )
        until(lambda: all(path.states for path in writer.host.paths), "both paths")
        writer.progress()
    settle()


def remove():
    ceph(f"orch rm {SERVICE}")
    until(lambda: not daemons() and not registrations() and SERVICE not in ceph("orch ls"), "the service to go")


@pytest.fixture
def writer(request):
    with Multipath(list(ADDRESSES.values()), NQN) as host, Writer(host, 1) as writer:
        yield writer
    print(f"{request.node.name}: {writer.writes} writes, longest stall {writer.longest_stall_s:.1f} s")


@pytest.fixture
def empty():
    if SERVICE in until(lambda: ceph("orch ls"), "the manager"):
        remove()
    run("sh", "-c", "rados -p rbd ls | grep -vx rbd_info | xargs -r rados -p rbd rm")


def test_apply_with_the_default_spec(empty):
    use_image("gateway")
    ceph("orch apply nvmeof --pool rbd --group group1 --placement label:nvmeof")
    settle()
    ceph("orch ps --refresh")
    until(
        lambda: (
            [(each["status_desc"], each.get("version")) for each in daemons().values()] == [("running", "1.8.2")] * 2
        )
    )


def test_provision_with_ceph_and_with_the_cli_image():
    until(lambda: ceph("nvmeof gateway info"), "the dashboard to know the gateways")
    ceph(f"nvmeof subsystem add {NQN.removesuffix('.group1')}")
    ceph(f"nvmeof host add {NQN} *")
    ceph(f"nvmeof listener add {NQN} host0 {ADDRESSES['host0']}")
    ceph(f"nvmeof namespace add {NQN} first --rbd-pool rbd --create-image --size 64M")
    cli(f"listener add -n {NQN} --host-name host1 --traddr {ADDRESSES['host1']}", host="host1")
    cli("status", caller="host1")
    stranger = run("nvmeof-cli", "--server-address", ADDRESSES["host0"], "status", check=False)
    assert stranger.returncode == errno.EACCES
    cli(f"namespace add -n {NQN} --rbd-pool rbd --rbd-image second --rbd-create-image --size 64M")
    listed = query(f"nvmeof namespace list {NQN}")["namespaces"]
    assert [each["rbd_image_name"] for each in listed] == ["first", "second"]
    for nsid, image in ((1, "first"), (2, "second")):
        with Multipath(list(ADDRESSES.values()), NQN) as host, Writer(host, nsid) as writer:
            pass
        stored = run("rbd", "export", image, "-", text=False).stdout
        assert all(stored[extent * 4096 :][:4096] == data for extent, data in writer.written.items())


def test_restart_under_io(writer):
    replace("restart", writer)


def test_redeploy_under_io_keeps_the_settings_that_cephadm_lacks(writer):
    def messenger_cpus(host):
        script = (
            "for t in /proc/$(pgrep -f '^[^ ]*nvmf_tgt')/task/*; do cat $t/comm; grep Cpus_allowed_l $t/status; done"
        )
        return set(re.findall(r"(msgr-worker-\d)\n.*\t(.*)", on(host, "sh", "-c", script.replace("$", "$$")).stdout))

    wanted = {("msgr-worker-0", "1"), ("msgr-worker-1", "1")}
    assert messenger_cpus("host0") != wanted
    ceph(f"orch apply -i {SPECS / 'tuned.yaml'}")
    for _ in range(2):
        replace("redeploy", writer)
        assert [messenger_cpus(host) for host in ADDRESSES] == [wanted] * 2


def test_a_dead_gateway_shows_in_ceph_health(writer):
    unit = f"ceph-{ceph('fsid').strip()}@{daemons()['host0']['daemon_name']}"
    on("host0", "systemctl", "kill", "--signal=KILL", unit)
    on("host0", "systemctl", "stop", unit)
    until(lambda: warnings() == {"NVMEOF_GATEWAY_DOWN"})
    writer.progress()
    on("host0", "systemctl", "start", unit)
    settle()


def test_scale_down_and_up_under_io(writer):
    ceph("orch host label rm host0 nvmeof")
    settle(1)
    writer.progress()
    until(lambda: strays() == ["osd.0"], "the OSD alone to be stray")
    ceph("orch host label add host0 nvmeof")
    settle(2)
    until(lambda: all(path.states for path in writer.host.paths), "both paths")


def test_remove():
    remove()
    assert not warnings()
    assert not any(container(host) for host in ADDRESSES)
    until(lambda: strays() == ["osd.0"], "the OSD alone to be stray")


def test_the_spec_for_x86_and_arm_is_accepted():
    spec = (SPECS / "x86-and-arm.yaml").read_text().replace("x86-host", "host0").replace("arm-host", "host1")
    ceph("orch apply -i - --dry-run", input=spec)


def test_the_mtls_spec_admits_only_key_holders(empty, tmp_path):
    use_image("gateway")
    spec = run(SPECS / "add-keys", tmp_path, *ADDRESSES.values(), input=(SPECS / "mtls.yaml").read_text()).stdout
    ceph("orch apply -i -", input=spec)
    settle()
    for name in ("server.cert", "client.cert", "client.key"):
        on("host0", "sh", "-c", f"mkdir -p /keys; cat >/keys/{name}", input=(tmp_path / name).read_text())
    keys = "--server-cert /keys/server.cert --client-cert /keys/client.cert --client-key /keys/client.key"
    until(lambda: cli(f"{keys} subsystem add -n {NQN} --no-group-append", mount=["--volume=/keys:/keys"]))
    assert cli("subsystem list", check=False).returncode
    assert NQN in until(lambda: ceph("nvmeof subsystem list"))


def test_swap_from_upstream_and_back_under_io(empty, tmp_path):
    use_image("cephadm-upstream")
    spec = yaml.safe_load((SPECS / "x86-and-arm.yaml").read_text()) | {"placement": {"label": "nvmeof"}}
    spec["spec"]["tgt_cmd_extra_args"] = "-m 0x1 --interrupt-mode"  # Upstream would spin on four cores.
    spec["spec"]["encryption_key"] = run("openssl", "genpkey", "-algorithm", "rsa").stdout
    ceph("orch apply -i -", input=yaml.safe_dump(spec))
    until(lambda: cli(f"subsystem add -n {NQN} --no-group-append"), "upstream's gateway")
    cli(f"host add -n {NQN} --host-nqn {HOST_NQN}")
    cli(f"host add -n {NQN} --host-nqn {Guest.host_nqn} --dhchap-key {HOST_KEY}")
    disks = [str(uuid.uuid4()) for _ in range(2)]
    for host, address in ADDRESSES.items():
        until(lambda host=host, address=address: cli(f"listener add -n {NQN} -t {host} -a {address}", host=host))
    settle()
    for group, disk in enumerate(disks, 1):
        until(lambda: cli(f"ns add -n {NQN} -p rbd -i {disk} -u {disk} -l {group} -c --size 64M"))  # noqa: B023

    guest = Guest()
    for address in ADDRESSES.values():
        guest.run(
            f"nvme connect -t tcp -a {address} -s 4420 -n {NQN} --reconnect-delay=1 --ctrl-loss-tmo=-1 -S {HOST_KEY}"
        )
    device = guest.device(disks[1])
    identify = "cat /sys/class/nvme-subsystem/*/{model,serial,subsysnqn} /sys/block/nvme?n?/{diskseq,nguid,uuid,size}"
    until(lambda: guest.run(identify).stdout.count(disks[0]))
    identity = guest.run(identify).stdout
    job = f"--filename={device} --direct=1 --rw=randwrite --size=1M --rate_iops=20 --verify=crc32c --verify_fatal=1"
    loop = f"until [ -e /tmp/stop ]; do fio --name=swap {job} --randrepeat=0 --verify_state_save=0 || exit; done"
    guest.run(f"rm -f /tmp/stop /tmp/status; ( set +e; ({loop}); echo $? >/tmp/status ) >/tmp/fio.log 2>&1 &")
    with Multipath(list(ADDRESSES.values()), NQN) as host, Writer(host, 1) as writer:

        def redeploy(stage):
            use_image(stage)
            replace("redeploy", writer, stage)
            print(f"to {stage}: longest stall {writer.longest_stall_s:.1f} s")
            writer.longest_stall_s = 0
            until(lambda: guest.run("cat /sys/class/nvme/*/state").stdout == "live\nlive\n", "the guest's paths")
            assert guest.run(identify).stdout == identity
            until(lambda: strays() == ["osd.0"], "the OSD alone to be stray")

        redeploy("gateway")
        spec["custom_configs"] = [WAY_BACK]
        ceph("orch apply -i -", input=yaml.safe_dump(spec))
        redeploy("gateway")
        redeploy("cephadm-upstream")
    guest.run("test ! -e /tmp/status && touch /tmp/stop")
    assert until(lambda: guest.run("cat /tmp/status").stdout) == "0\n", guest.run("tail -30 /tmp/fio.log").stdout
    guest.power_off()
    remove()


def install_unit(host, name, image):
    unit = Path(f"deploy/systemd/{name}.container").read_text()
    unit = re.sub(r"(?m)^Image=.*", f"Image={CLUSTER['images'][image]}", unit)
    on(host, "sh", "-c", f"cat >/etc/containers/systemd/{name}.container; systemctl daemon-reload", input=unit)


def write_files(host, folder, files):
    for name, text in files.items():
        on(host, "sh", "-c", f"mkdir -p {folder}; cat >{folder}/{name}", input=text)


@pytest.fixture
def quadlet_gateway(empty):
    files = {
        "ceph.conf": ceph("config generate-minimal-conf"),
        "keyring": run(
            "ceph", "auth", "get-or-create", "client.nvmeof", "mon", "profile rbd", "osd", "profile rbd"
        ).stdout,
        "ceph-nvmeof.conf": f"[gateway]\naddr = {ADDRESSES['host0']}\n[ceph]\nid = nvmeof\n",
    }
    write_files("host0", "/etc/ceph-nvmeof", files)
    install_unit("host0", "nvmeof-gateway", "gateway")
    on("host0", "systemctl", "start", "nvmeof-gateway")
    try:
        until(lambda: cli(f"subsystem add -n {NQN}"), "the gateway")
        cli(f"host add -n {NQN} --host-nqn *")
        cli(f"listener add -n {NQN} --host-name host0 --traddr {ADDRESSES['host0']} --verify-host-name")
        cli(f"namespace add -n {NQN} --rbd-pool rbd --rbd-image disk --rbd-create-image --size 64M")
        yield
    finally:
        on("host0", "systemctl", "stop", "nvmeof-gateway")


def test_systemd_restarts_a_killed_gateway(quadlet_gateway, writer):
    before = container("host0")[0]
    on("host0", "podman", "kill", before)
    writer.progress()
    assert container("host0")[0] != before


def test_restarting_the_nic_agent_spares_its_data_path(quadlet_gateway):
    def nic(command):
        agent = ["podman", "exec", "nvmeof-nic", "nvmeof-cli", "--format=json", "--output=stdio", "nic"]
        return json.loads(on("host1", *agent, *command.split()).stdout)

    def data_path():
        return on("host1", "pgrep", "-f", "^[^ ]*nic_tgt").stdout

    write_files("host1", "/etc/nvmeof-nic", {"nic.conf": "[nic]\nstart_spdk = False\n"})
    for unit in ("nvmeof-nic-spdk", "nvmeof-nic"):
        install_unit("host1", unit, "nic")
    on("host1", "systemctl", "start", "nvmeof-nic")
    try:
        until(lambda: nic("status").get("ready"))
        source = f"--discovery-address {ADDRESSES['host0']} --subsystem {NQN} --nsid 1"
        nic(f"attach --name disk --front-end vhost-user {source}")
        before = data_path()
        for unit, spared in (("nvmeof-nic", True), ("nvmeof-nic-spdk", False)):
            on("host1", "systemctl", "restart", unit)
            until(lambda spared=spared: (data_path() == before) == spared)
            until(lambda: [volume["state"] for volume in nic("list")["volumes"]] == ["ok"])
        nic("detach --name disk")
    finally:
        on("host1", "systemctl", "stop", "nvmeof-nic", "nvmeof-nic-spdk")
