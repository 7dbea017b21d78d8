"""What is kept of the target's standard error, and what is passed on."""

import asyncio
import os

from control.target.output import Output

KEY = "DHHC-1:00:" + "k" * 48 + ":"
ERROR = "[2027-01-04 10:00:00.000001] ctrlr.c: 812:nvmf_qpair_access_allowed: *ERROR*: host '{}' is not allowed"
KEPT = [
    "2027-01-04T10:00:00.001+0000 7f2a1c7fe6c0 -1 librbd::image::OpenRequest: failed to retrieve initial metadata",
    "nvmf_tgt: bdev/lane.c:40: lane_of: Assertion `lane' failed.",
]
SECRET = [
    "dh secret:",
    "00000000  73 65 63 72 65 74 00 00  00 00 00 00 00 00 00 00   secret..........",
    "[2027-01-04 10:00:00.000002] auth.c: 416:nvmf_auth_reply_exec: *DEBUG*: secret",
    '[2027-01-04 10:00:00.000003] request: {"passphrase": "a.c: 1:f: *ERROR*: secret"}',
    "2027-01-04T10:00:00.002+0000 7f2a1c7fe6c0 -1 auth: failed to decode key 'secret'",
    "2027-01-04T10:00:00.003+0000 7f2a1c7fe6c0 20 librbd::crypto: secret",
]


def relay(output, *pieces):
    async def write():
        async with output.pipe() as descriptor:
            for piece in pieces:
                os.write(descriptor, piece.encode())

    asyncio.run(write())


def test_all_is_passed_on_and_no_secret_is_kept(capfd):
    output, text = Output(), "".join(f"{line}\n" for line in [*SECRET, ERROR.format(KEY), *KEPT])
    relay(output, *text)
    assert capfd.readouterr().err == text
    assert output.text().splitlines() == [ERROR.format("<key>"), *KEPT]


def test_only_the_latest_lines_are_kept():
    output = Output()
    for run in range(10):
        relay(output, *(ERROR.format(f"{run}.{number}") + "\n" for number in range(300)))
    lines = output.text().splitlines()
    assert (len(lines), lines[-1]) == (2000, ERROR.format("9.299"))
