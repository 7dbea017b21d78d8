"""The control plane and command line of the Ceph NVMe-oF gateway."""

# The upstream release whose interface we implement. Clients compare it, and need exactly three integers.
VERSION = "1.8.2"
