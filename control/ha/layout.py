"""Where the ANA groups are and where they should be. A change costs only the subsystems that it touches."""

from collections.abc import Collection, Iterator, Mapping

from control.ha.placement import Placement, affected_subsystems, place
from control.model.differences import differing, refreshed
from control.model.roster import Roster


class Layout:
    def __init__(self, name: str) -> None:
        self._name = name
        self._roster = Roster()
        self._groups: Mapping[str, Collection[int]] = {}
        self.placement: Placement = {}
        # The subsystems in which a group's owner is not its heir.
        self.misplaced: set[str] = set()
        # By subsystem, the groups that the named gateway owns.
        self.owned: dict[str, frozenset[int]] = {}

    def follow(self, roster: Roster, groups: Mapping[str, Collection[int]]) -> None:
        """`groups` is as for `place`. Neither may be changed afterwards."""
        affected = set() if roster is self._roster else affected_subsystems(self._roster, roster)
        if affected is None:
            affected = {*self._roster.owners, *roster.owners, *groups}
        affected |= differing(self._groups, groups)
        self._roster, self._groups = roster, groups
        placed = place(roster, {nqn: groups[nqn] for nqn in affected if nqn in groups})
        self.placement = refreshed(self.placement, affected, placed.get)
        self.owned = refreshed(self.owned, affected, self._own_groups)
        self.misplaced -= affected
        self.misplaced |= {nqn for nqn in affected if placed.get(nqn, {}) != roster.owners.get(nqn, {})}

    def _own_groups(self, nqn: str) -> frozenset[int] | None:
        owners = self._roster.owners.get(nqn, {})
        return frozenset(group for group, owner in owners.items() if owner == self._name) or None

    def heir(self, nqn: str, group: int) -> str | None:
        return self.placement.get(nqn, {}).get(group)

    def moves(self) -> Iterator[tuple[str, int, str | None, str | None]]:
        """The subsystem, group, owner and heir of each group that is not in its place."""
        for nqn in self.misplaced:
            owners, heirs = self._roster.owners.get(nqn, {}), self.placement.get(nqn, {})
            for group in differing(owners, heirs):
                yield nqn, group, owners.get(group), heirs.get(group)
