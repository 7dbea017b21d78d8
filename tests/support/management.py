"""What the tests of the management interface share."""

import rados

from .nvme import Ana, Controller, NvmeError
from .waiting import wait_for

STATE_OBJECT = "nvmeof.state"
OTHER_HOST = "nqn.2016-06.io.spdk:other"


def stored(lab, name=STATE_OBJECT):
    """The configuration's OMAP."""
    with rados.ReadOpCtx() as operation:
        entries, _ = lab.ioctx.get_omap_vals(operation, "", "", 1000)
        lab.ioctx.operate_read_op(operation, name)
        return dict(entries)


def admits(address, nqn, port=4420, **options):
    try:
        with Controller(address, nqn, port, io_queues=0, timeout_s=5, **options):
            return True
    except (OSError, NvmeError):
        return False


def served(lab, address, nqn, nsid=1, port=4420, **options):
    """Connects the Python host, until the test ends, once the namespace is optimized there."""

    def connect():
        host = Controller(address, nqn, port, **options)
        if host.ana_states().get(nsid) == Ana.OPTIMIZED:
            return lab.cleanups.enter_context(host)
        host.close()
        return None

    return wait_for(connect, f"namespace {nsid} of {nqn}", ignore=(OSError, NvmeError))


def size_seen(host, nsid):
    return host.identify_namespace(nsid).size
