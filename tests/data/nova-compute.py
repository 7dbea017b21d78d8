"""Attaches, extends and detaches a volume as Nova does. usage: nova-compute.py FOLDER CONNECTION-PROPERTIES"""

import json
import os
import sys
import time
from pathlib import Path

import os_brick
from os_brick import privileged
from oslo_concurrency import lockutils
from oslo_config import cfg
from oslo_service import backend

backend.init_backend(backend.BackendType.THREADING)
from os_brick.initiator import connector  # noqa: E402

folder, properties = Path(sys.argv[1]), json.loads(sys.argv[2])
lockutils.set_defaults("/tmp")
os_brick.setup(cfg.CONF)
privileged.default.set_client_mode(False)  # This is root already.
nvme = connector.InitiatorConnector.factory("NVMEOF", None, use_multipath=True)

device = nvme.connect_volume(properties)
(folder / "attached").touch()
while not (folder / "resized").exists():
    time.sleep(0.2)
size = nvme.extend_volume(properties)
with open(device["path"], "r+b") as disk:
    disk.seek(size - 512)
    disk.write(b"x" * 512)
    disk.flush()
    os.fsync(disk.fileno())
nvme.disconnect_volume(properties, device)
print(size)
