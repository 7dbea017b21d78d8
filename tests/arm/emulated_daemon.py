"""Runs a module under qemu-user, which lacks the ioctl that gives a link's speed. usage: MODULE [ARGUMENTS]"""

import runpy
import sys

import psutil

psutil._psplatform.cext.net_if_duplex_speed = lambda name: (psutil._psplatform.cext.DUPLEX_UNKNOWN, 0)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
