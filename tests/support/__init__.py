"""The test rig: see docs/lab.md."""
