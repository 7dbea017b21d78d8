"""A pytest plugin, for `-p support.sanitized`: gateways run a target built with ASan and UBSan."""

import functools
import re

import pytest

from .lab import Lab

Lab.add_gateway = functools.partialmethod(Lab.add_gateway, image="gateway-sanitized")


@pytest.fixture(autouse=True)
def no_findings(lab):
    """A finding ends the target, which a test that does no more I/O would not notice."""
    yield
    for gateway in lab.gateways:
        assert not re.search("AddressSanitizer|runtime error", gateway.logs()), gateway.logs()[-8000:]
