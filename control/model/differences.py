"""Keeps what is derived from a large mapping up to date, at the cost of the keys that have changed."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def differing(old: Mapping[K, V], new: Mapping[K, V]) -> set[K]:
    """The keys that only one has, or that have another value. No value may be None."""
    if old is new or old == new:
        return set()
    changed = {key for key, value in new.items() if (before := old.get(key)) is not value and before != value}
    return changed | (old.keys() - new.keys())


def refreshed(mapping: dict[K, V], keys: Collection[K], value_of: Callable[[K], V | None]) -> dict[K, V]:
    """With these keys worked out anew, and left out if their value is None. `mapping` itself never changes."""
    if not keys:
        return mapping
    result = dict(mapping)
    for key in keys:
        if (value := value_of(key)) is not None:
            result[key] = value
        else:
            result.pop(key, None)
    return result
