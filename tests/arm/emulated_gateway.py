"""Runs the gateway under qemu-user, which lacks the ioctl that gives a link's speed."""

import runpy

import psutil

psutil._psplatform.cext.net_if_duplex_speed = lambda name: (psutil._psplatform.cext.DUPLEX_UNKNOWN, 0)
runpy.run_module("control", run_name="__main__")
