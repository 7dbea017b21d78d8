"""A YAML file as a tree of nodes, if that tree is small enough to walk in seconds."""

from argparse import ArgumentTypeError
from typing import NoReturn

import yaml

DEEPEST = 32
LONGEST_VALUE = 4096
# A group at its limits, with every key given, has about half as many.
MOST_NODES = 500_000


def fail(where: yaml.Node | yaml.Event, problem: str) -> NoReturn:
    raise ArgumentTypeError(f"line {where.start_mark.line + 1 if where.start_mark else 1}: {problem}")


def is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")


def compose(text: bytes) -> yaml.Node:
    _check_extent(text)
    documents: list[yaml.Node] = [root for root in yaml.compose_all(text, yaml.CSafeLoader) if not is_null(root)]
    if not documents:
        raise ArgumentTypeError("it is empty; `export` prints the format")
    if len(documents) > 1:
        fail(documents[1], "a second YAML document begins here. List all subsystems in one, or apply each by itself")
    return documents[0]


def _check_extent(text: bytes) -> None:
    """On the stream of events, since libyaml composes by recursion and an alias may stand for any number of nodes."""
    nodes = 0
    # Each open collection's anchor and the count before it; and the nodes that each finished anchor stands for.
    enclosing: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append((event.anchor, nodes))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = enclosing.pop()
            anchored[anchor] = nodes - before
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in enclosing):
                fail(event, f"*{event.anchor} is nested in what it stands for")
            nodes += anchored.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            if len(event.value) > LONGEST_VALUE:
                fail(event, f"a value is longer than {LONGEST_VALUE} characters")
            nodes += 1
        if len(enclosing) > DEEPEST:
            fail(event, f"this is nested more than {DEEPEST} deep")
        if nodes > MOST_NODES:
            fail(event, f"with its aliases written out, the file has over {MOST_NODES} keys and values")
