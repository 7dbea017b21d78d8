"""Typed records, validation and limits. No I/O."""
