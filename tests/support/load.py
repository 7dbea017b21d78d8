"""I/O in the background, while a test changes things, and what it costs the target."""

import contextlib
import itertools
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def reactor_load(gateway, observation_s=1):
    """The share of a core that the target's reactors take."""
    threads = list(Path(f"/proc/{gateway.target_pid}/task").iterdir())

    def used_ns():
        reactors = [each for each in threads if each.exists() and (each / "comm").read_text().startswith("reactor")]
        return sum(int((each / "schedstat").read_text().split()[0]) for each in reactors)

    before = used_ns()
    time.sleep(observation_s)
    return (used_ns() - before) / 1e9 / observation_s


@contextlib.contextmanager
def verified_io(host, *nsids):
    """Writes each namespace's first block again and again, reading it back. Raises any error at the end."""
    stop = threading.Event()

    def work(nsid):
        for generation in itertools.count():
            last = stop.wait(0.005)
            data = (b"%15d " % generation) * 256
            host.write(nsid, 0, data)
            assert host.read(nsid, 0, 8) == data, f"namespace {nsid} lost generation {generation}"
            if last:
                return

    with ThreadPoolExecutor(len(nsids)) as pool:
        workers = [pool.submit(work, nsid) for nsid in nsids]
        try:
            yield
        finally:
            stop.set()
    for worker in workers:
        worker.result()


@contextlib.contextmanager
def flooded(gateway, export, size):
    address = f"trtype:TCP adrfam:IPv4 traddr:{gateway.addr} trsvcid:4420 subnqn:{export.nqn}"
    load = ["-q", "128", "-P", "4", "-o", str(size), "-w", "randread", "-t", "120", "-c", "0x2", "-r", address]
    initiator = subprocess.Popen(["spdk_nvme_perf", "--no-huge", "-s", "512", *load], stdout=subprocess.DEVNULL)
    try:
        yield
    finally:
        initiator.kill()
        initiator.wait()
