"""The parts of deploy/lab. Standard library only, since it runs on the bare machine."""
