"""Everything that the gateway keeps in, or asks of, Ceph and the key server."""
