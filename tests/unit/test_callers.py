"""Which addresses a server trusts."""

import pytest

from control.api.callers import Callers


@pytest.mark.parametrize(
    ("allowed", "address", "trusted"),
    [
        ("", "127.8.0.1", True),
        ("", "[::1]", True),
        ("", "[::ffff:127.0.0.1]", True),
        ("", "192.0.2.77", False),
        ("", "", False),
        ("192.0.2.0/25", "::ffff:192.0.2.77", True),
        ("192.0.2.0/25", "192.0.2.128", False),
        ("192.0.2.0/25", "::192.0.2.77", False),
        ("::ffff:192.0.2.0/121", "192.0.2.77", True),
        ("::ffff:192.0.2.0/121", "192.0.2.128", False),
        ("::/0", "::ffff:192.0.2.77", False),
        ("0.0.0.0/0", "2001:db8::77", False),
        ("192.0.2.7, 2001:db8::/64 fe80::/64", "[fe80::7%2]", True),
    ],
)
def test_allowed_clients(allowed, address, trusted):
    assert Callers("gateway", allowed).trusts(address) == trusted


def test_an_address_is_trusted_for_as_long_as_any_source_gives_it():
    callers = Callers("gateway", "")
    callers.learn("monitors", ["192.0.2.71", "192.0.2.72", "[2001:db8:0::71]"])
    callers.learn("manager", ["192.0.2.72"])
    assert callers.trusts("192.0.2.71") and callers.trusts("2001:db8::71")
    callers.learn("monitors", ["192.0.2.73"])
    assert [callers.trusts(f"192.0.2.{node}") for node in (71, 72, 73)] == [False, True, True]
