"""The command line. It needs neither Ceph nor SPDK, and imports what only some commands use when they run."""
