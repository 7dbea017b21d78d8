"""Finds needless fences, in the roster and in Ceph's blocklist."""

from support.roster import read_roster

from control.store.ceph import OmapObject
from control.store.roster import beat_key

ROSTER_OBJECT = "nvmeof.gateways"


class FenceCheck:
    """Covers the time since the last check, so that nothing falls between two rounds."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._roster = read_roster(cluster.lab)
        self._excused = set()

    def excuse(self, address):
        """A fault accounts for the end of the incarnation that it hit, and not for that of any later one."""
        self._excused |= {member.incarnation for member in self._roster.live() if member.addr == address}

    def excuse_newcomer(self, address):
        """Just before it is stopped."""
        self._excused |= {
            member.incarnation for member in read_roster(self._cluster.lab).live() if member.addr == address
        }

    def beats(self):
        """The heartbeat counters of the excused incarnations that are still in the roster."""
        lab = self._cluster.lab
        keys = [beat_key(each.incarnation) for each in read_roster(lab).live() if each.incarnation in self._excused]
        return OmapObject(lab.ioctx, ROSTER_OBJECT).get(*keys) if keys else {}

    def needless(self):
        # In this order, since a member that is live in the later roster was live at the time of the blocklist.
        blocked = self._cluster.blocklist()
        old, new = self._roster, read_roster(self._cluster.lab)
        accounted = self._excused | {fence.incarnation for fence in old.fences}
        self._roster, self._excused = new, set()
        by_seat = {member.seat: member for member in new.members.values()}
        found = []
        for fence in new.fences:
            if fence.incarnation not in accounted:
                member = by_seat[fence.seat]
                how = (
                    "ended, or was blocklisted" if fence.claimant == member.name else f"was fenced by {fence.claimant}"
                )
                found.append(f"the healthy target of {member.host_name} {how}")
        # The roster forgets old fences when there are many.
        known = accounted | {each.incarnation for each in (*new.fences, *new.live())}
        found += [
            f"the healthy target of {each.host_name} ended" for each in old.live() if each.incarnation not in known
        ]
        for member in new.live():
            clients = {member.manager, *member.clients}
            found += [f"{client} of the running {member.host_name} is blocklisted" for client in clients & blocked]
        return found
