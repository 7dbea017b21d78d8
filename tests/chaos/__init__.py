"""Seeded rounds of faults under checked I/O: see docs/lab.md."""
