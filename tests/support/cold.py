"""An inactive placement group."""

from .waiting import wait_for

COLD_HOST = "nqn.2016-06.io.spdk:cold"
OLD = b"o" * 512


class ColdPool:
    """A data pool whose only placement group can be made inactive."""

    def __init__(self, lab):
        self.lab = lab
        lab.ceph("osd", "pool", "create", "cold", "1")
        lab.ceph("osd", "pool", "set", "cold", "size", "2")

    def export(self, **fields):
        export = self.lab.export(rbd_data_pool_name="cold", **fields)
        # A namespace moves only to a gateway that its hosts have a path to.
        self.lab.multipath(export, host_nqn=COLD_HOST)
        owner = self.lab.owner(export, among=[self.lab.gateways[fields["anagrpid"] - 1]])
        host = self.lab.connect(export, owner, host_nqn=COLD_HOST)
        wait_for(lambda: not host.execute(host.write_command(export.nsid, 0, OLD)).status, "a first write")
        return export, host

    def set_active(self, active):
        self.lab.ceph("osd", "pool", "set", "cold", "min_size", "1" if active else "2")
        if not active:
            wait_for(lambda: "peered" in self.lab.ceph("pg", "ls-by-pool", "cold"), interval_s=0.5)
