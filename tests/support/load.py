"""I/O in the background, while a test changes things."""

import contextlib
import itertools
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor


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
