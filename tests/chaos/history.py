"""Decides whether what hosts saw of one block has a lawful explanation.

Each command must seem to take effect at one instant between its sending and its answer. A write with no answer may take
effect at any time, or never, but not after a write that is later. A write is later if it was sent

- by any host, once the target was known to have received the first (nothing can order bytes still on their way), or
- by the same host, once it had given up the first one's connection.
"""

import collections
import enum
from dataclasses import dataclass

ZEROS = 0  # The generation of a block that was never written, or was zeroed.
REMEMBERED = 24


class Corruption(AssertionError):
    pass


class Fate(enum.Enum):
    DONE = "done"
    MISCOMPARED = "miscompared"
    REFUSED = "refused"  # It must have had no effect.
    FAILED = "failed"  # It may have taken effect, but only before this answer.
    UNANSWERED = "unanswered"


@dataclass(eq=False)
class Access:
    """One attempt at a read (`expects`), a write (`writes`) or a compare-and-write (both), in generations."""

    host: str
    expects: int | None = None
    writes: int | None = None
    fate: Fate | None = None
    note: str = ""

    def __str__(self) -> str:
        if self.writes is None:
            return f"{self.host} reads {'nothing' if self.expects is None else self.expects} {self.note}"
        condition = "" if self.expects is None else f" if it holds {self.expects}"
        return f"{self.host} writes {self.writes}{condition} {self.note}: {self.fate.value}"

    def fits(self, generation: int) -> bool:
        if self.fate is Fate.MISCOMPARED:
            return generation != self.expects
        return self.expects in (None, generation)


State = tuple[int, frozenset[Access]]  # What the block holds, and what has yet to take effect.


class History:
    """Takes events in their real order. An access comes with its fate already filled in."""

    def __init__(self, place: str):
        self.place = place
        self._states: set[State] = {(ZEROS, frozenset())}  # Every explanation that is still possible.
        self._unanswered: dict[Access, bool] = {}  # Whether the target is known to have received it.
        self._earlier: dict[Access, frozenset[Access]] = {}  # The unanswered writes that cannot follow each access.
        self._recent = collections.deque(maxlen=REMEMBERED)

    def sent(self, access: Access) -> None:
        self._recent.append(("sent", access))
        if access.fate is Fate.REFUSED:
            return
        earlier = (each for each, received in self._unanswered.items() if received or each.host == access.host)
        self._earlier[access] = frozenset(earlier)
        self._states = {(generation, open_ | {access}) for generation, open_ in self._states}

    def ended(self, access: Access) -> None:
        """It was answered, or its host gave it up."""
        self._recent.append(("ended", access))
        if access.fate is Fate.UNANSWERED:
            self._unanswered[access] = False
        elif access.fate is not Fate.REFUSED:
            self._explain(access)

    def received(self, access: Access) -> None:
        """An unanswered write has reached the target by now, if it ever will."""
        if access in self._unanswered:
            self._recent.append(("received", access))
            self._unanswered[access] = True

    def _after(self, state: State, access: Access) -> State:
        generation, open_ = state
        if access.writes is None or access.fate is Fate.MISCOMPARED:
            return generation, open_ - {access}
        return access.writes, open_ - {access} - self._earlier[access]

    def _explain(self, access: Access) -> None:
        """Lets open accesses take effect, in every order, until this one has."""
        explained, seen, pending = set(), set(self._states), list(self._states)
        while pending:
            generation, open_ = state = pending.pop()
            if access not in open_:
                explained.add(state)
                continue
            if access.fate is Fate.FAILED:
                explained.add((generation, open_ - {access}))
            following = {self._after(state, each) for each in open_ if each.fits(generation)} - seen
            seen |= following
            pending += following
        if not explained:
            lawful = sorted({generation for generation, _ in seen})
            events = "".join(f"\n  {event:8} {each}" for event, each in self._recent)
            raise Corruption(f"{self.place} must hold one of the generations {lawful}, but {access}{events}")
        self._states = explained
        del self._earlier[access]
        for each in list(self._unanswered):
            if not any(each in open_ for _, open_ in explained):
                del self._unanswered[each], self._earlier[each]
