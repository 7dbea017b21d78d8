"""Another program has the metrics port."""

import subprocess
import sys
import urllib.request

import pytest
from support.card import Card
from support.waiting import wait_for

SQUATTER = "import socket, sys; s = socket.create_server(('', int(sys.argv[1]))); print(flush=True); sys.stdin.read()"


def squat(node, port):
    """Holds the port until the `with` ends."""
    command = ["nsenter", f"--net={node.netns}", sys.executable, "-c", SQUATTER, str(port)]
    squatter = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert squatter.stdout.readline()
    return squatter


def wait_for_metrics(node, port):
    wait_for(lambda: urllib.request.urlopen(f"http://{node.addr}:{port}/metrics", timeout=30).read(), ignore=OSError)


def test_the_gateway_serves_meanwhile_and_takes_the_port_later(lab):
    gateway, export = lab.gateway, lab.export()
    with squat(gateway, 10108):
        gateway.restart({"gateway.prometheus_port": 10108})
        lab.connect(export).write(export.nsid, 0, bytes(512))
        assert [problem.kind for problem in gateway.api.get_status().problems] == ["metrics"]
    wait_for_metrics(gateway, 10108)
    assert not gateway.api.get_status().problems


@pytest.mark.long
def test_so_does_the_agent(lab):
    card = Card(lab).start()
    card.power_off()
    with squat(card.node, 10109):
        card.start({"nic.prometheus_port": 10109})
        assert "10109" in str(card.call("status", check=False)["problems"])
    wait_for_metrics(card.node, 10109)
    assert not card.call("status").get("problems")
