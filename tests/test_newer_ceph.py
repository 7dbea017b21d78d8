"""What a cluster that is newer than our libraries may ask of them: a type of key, or a feature."""

import base64
import errno
import socketserver
import struct
import threading

import pytest
import rados
from support.card import Card
from support.direct import BLOCK, Disk, assert_stays_on_librbd, create_image
from support.gateway import Gateway
from support.waiting import wait_for

pytestmark = [pytest.mark.long, pytest.mark.timeout(300), pytest.mark.lab(gateways=0)]
CEPH_SIDE = "198.51.100.1"
# The type, when it was made, and the secret with its length.
FUTURE_KEY = base64.b64encode(struct.pack("<HQH", 7, 0, 32) + bytes(range(32))).decode()
LACKS_KEY_TYPE = "has a cephx key of type 7, which this image's Ceph libraries lack"
LACKS_FEATURE = "require a feature that this image's Ceph libraries lack"


class ClientFiles:
    """A ceph.conf and a keyring that a test can change under a running daemon."""

    def __init__(self, lab):
        self.conf, self.keyring = lab.shared / "client.conf", lab.shared / "client.keyring"
        self.config = {"ceph.config_file": self.conf}
        self.good_key = lab.ceph("auth", "get", "client.nvmeof").split("key = ")[1].split()[0]
        self.write()

    def write(self, key="", port=3300, more=""):
        self.keyring.write_text(f"[client.nvmeof]\n\tkey = {key or self.good_key}\n")
        self.conf.write_text(f"[global]\nmon_host = [v2:{CEPH_SIDE}:{port}]\nkeyring = {self.keyring}\n{more}\n")


@pytest.fixture
def files(lab):
    return ClientFiles(lab)


@pytest.fixture
def future_monitor():
    """The port of one whose banner requires a feature of the messenger that does not exist yet."""

    class Greeter(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(b"ceph v2\n" + struct.pack("<HQQ", 16, 1 << 63 | 3, 1 << 63))
            self.request.recv(4096)

    with socketserver.ThreadingTCPServer((CEPH_SIDE, 0), Greeter) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def last_words(files) -> str:
    gateway = Gateway(0)
    gateway.start(files.config, wait=False)
    wait_for(lambda: not gateway.running, "the gateway to give up", interval_s=0.3)
    return gateway.logs().strip().splitlines()[-1]


def test_a_gateway_that_cannot_log_in_ends_and_says_why(files, future_monitor):
    files.write(key=FUTURE_KEY)
    assert f"{files.keyring} {LACKS_KEY_TYPE}" in (words := last_words(files))
    assert FUTURE_KEY not in words
    files.write(more=f"key = {FUTURE_KEY}")
    assert f"{files.conf} {LACKS_KEY_TYPE}" in last_words(files)
    files.write(port=future_monitor, more="client_mount_timeout = 2")
    assert LACKS_FEATURE in last_words(files)


def test_status_says_why_a_new_target_cannot_log_in_and_it_recovers(lab, files, future_monitor):
    gateway = lab.add_gateway(files.config)
    export = lab.export()
    host = lab.multipath(export)
    host.write(export.nsid, 0, b"x" * BLOCK)
    faults = {
        LACKS_KEY_TYPE: {"key": FUTURE_KEY},
        LACKS_FEATURE: {"port": future_monitor, "more": "client_mount_timeout = 2"},
    }
    for words, fault in faults.items():
        files.write(**fault)
        gateway.kill_target()
        wait_for(lambda words=words: words in str(gateway.api.get_status().problems).replace("\\", ""), words, 60)
        files.write()
        assert host.read(export.nsid, 0, 1) == b"x" * BLOCK


def test_a_card_refuses_an_image_while_it_cannot_log_in(lab, files, future_monitor):
    create_image(lab, "image")
    card = Card(lab).start(files.config)
    for words, fault in {LACKS_KEY_TYPE: {"key": FUTURE_KEY}, LACKS_FEATURE: {"port": future_monitor}}.items():
        files.write(**fault)
        reply = card.attach("disk", "image", check=False)
        assert reply["status"] == errno.EIO and words in reply["error_message"], reply
    assert card.remains() == []
    files.write()
    card.attach("disk", "image")
    assert card.disk("disk").read(0, BLOCK) == bytes(BLOCK)


def test_an_image_with_a_feature_that_we_do_not_know_is_left_to_librbd(lab):
    lab.add_gateway()
    with lab.image(create_image(lab, "image")) as image:
        header, features = f"rbd_header.{image.id()}", image.features()
    with rados.WriteOpCtx() as op:
        lab.ioctx.set_omap(op, ("features",), (struct.pack("<Q", features | 1 << 40),))
        lab.ioctx.operate_write_op(op, header)
    assert_stays_on_librbd(Disk(lab, "image"), "does not know")
