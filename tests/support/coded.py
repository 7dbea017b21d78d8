"""Erasure-coded data pools. They need three BlueStore OSDs, and work with any one of them down."""

CODED_POOL, OPTIMIZED_POOL = "coded", "optimized"  # Without and with Tentacle's allow_ec_optimizations.
CODED_POOLS = CODED_POOL, OPTIMIZED_POOL


def create_coded_pool(lab, pool):
    """On the OSDs under the default root."""
    commands = [
        "osd erasure-code-profile set two-one k=2 m=1 crush-failure-domain=osd",
        f"osd pool create {pool} 4 erasure two-one",
        f"osd pool application enable {pool} rbd",
        f"osd pool set {pool} allow_ec_overwrites true",
    ]
    if pool == OPTIMIZED_POOL:
        commands.append(f"osd pool set {pool} allow_ec_optimizations true")
    for command in commands:
        lab.ceph(*command.split())
    return pool
