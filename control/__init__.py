"""The control plane and command line of the Ceph NVMe-oF gateway."""

# The package's own. The build takes the first version in this file, and the Dockerfile's labels repeat it.
__version__ = "2.0.0"
# The upstream release whose interface we implement. Clients compare it, and need exactly three integers.
VERSION = "1.8.2"
