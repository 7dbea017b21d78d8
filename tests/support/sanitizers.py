"""Gateways whose target is built with a sanitizer, and has more reactors than the machine needs to have CPUs."""

import contextlib
import os
import re

from .lab import Lab
from .spdk import SpdkError

IMAGES = {"address": "gateway-sanitized", "thread": "gateway-thread-sanitized"}
FINDING = re.compile(r"(?s)(\w+Sanitizer|runtime error|Assertion .{1,200} failed).{,8000}")
REACTORS = 8
_add_gateway = Lab.add_gateway  # The plugin replaces it.


def add_sanitized_gateway(lab, config=None, *, sanitizer, **options):
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    reactors = {"spdk.tgt_cmd_extra_args": f"--lcores (0-{REACTORS - 1})@({cpus})"}
    return _add_gateway(lab, reactors | (config or {}), **options | {"image": IMAGES[sanitizer]})


def assert_no_findings(gateway, since=0):
    """A finding ends the target, and hosts may see no more than a failover. Leaks show only when they are asked for."""
    finding, leaked = FINDING.search(gateway.logs()[since:]), False
    with contextlib.suppress(SpdkError, OSError):  # It has another sanitizer, or is not running.
        # What travels in a message between reactors only looks lost, and has arrived by the second call.
        leaked = gateway.spdk("sanitizer_find_leaks") and gateway.spdk("sanitizer_find_leaks")
    if leaked:
        finding = FINDING.search(gateway.logs()[since:])
    assert not (finding or leaked), f"{gateway}: {finding and finding[0]}"
