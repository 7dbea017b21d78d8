"""Members of a gateway group: ownership, fencing and balance."""
