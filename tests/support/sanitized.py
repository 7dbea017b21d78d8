"""A pytest plugin, for `-p support.sanitized --sanitizer NAME`: every gateway runs a sanitized target."""

import functools

import pytest

from .lab import Lab
from .sanitizers import IMAGES, add_sanitized_gateway, assert_no_findings


def pytest_addoption(parser):
    parser.addoption("--sanitizer", choices=IMAGES, default="address")


def pytest_configure(config):
    Lab.add_gateway = functools.partialmethod(add_sanitized_gateway, sanitizer=config.getoption("sanitizer"))


@pytest.fixture(autouse=True)
def no_findings(lab):
    earlier_logs = {gateway: len(gateway.logs()) for gateway in lab.gateways}
    yield
    for gateway in lab.gateways:
        assert_no_findings(gateway, earlier_logs.get(gateway, 0))
