"""A stand-in for NVIDIA's SNAP service, in front of an unmodified SPDK.

It takes SNAP's calls with exactly the parameters, and in the order, that docs/smartnic.md gives the sources of. Any
other call goes to SPDK. A PCI function is an NVMe/TCP subsystem, so that a test can do the host's I/O.
"""

import contextlib
import json
import os
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from .card import HOST_NQN
from .management import admits
from .nvme import Controller
from .spdk import SpdkError, spdk_call
from .waiting import wait_for

NVME_FUNCTIONS = ("27:00.2", "27:00.4")  # A physical function and its virtual one.
VIRTIO_FUNCTION = "27:00.3"
FOREIGN_FUNCTION = "27:00.5"  # Has a controller that the agent did not make.
PORT, RELAY_PORT = 4430, 4429


class Violation(Exception):
    pass


def expect(condition, what):
    if not condition:
        raise Violation(what)


def function_nqn(function):
    return f"nqn.2016-06.io.spdk:pci-{function.replace(':', '-')}"


class SnapCalls:
    """A method for each call; its signature is the call's parameters."""

    def __init__(self, spdk, address):
        self._spdk, self._address = spdk, address
        self._subsystems = {}  # Namespaces by NQN, then by NSID.
        self._controllers = {"NVMeCtrl0": {"function": FOREIGN_FUNCTION, "nqn": None}}
        self._vhca_ids = {name: n for n, name in enumerate((*NVME_FUNCTIONS, VIRTIO_FUNCTION, FOREIGN_FUNCTION))}

    def _controller_on(self, function):
        return next((name for name, each in self._controllers.items() if each["function"] == function), None)

    def _add_controller(self, prefix, function, **details):
        expect(not self._controller_on(function), f"{function} has a controller")
        name = f"{prefix}{self._vhca_ids[function] + 1}"
        self._controllers[name] = {"function": function, "running": False, **details}
        self._spdk("nvmf_create_subsystem", nqn=function_nqn(function), allow_any_host=True)
        return name

    def _nqn_of(self, ctrl_id):
        expect(ctrl_id in self._controllers and ctrl_id != "NVMeCtrl0", f"{ctrl_id} is not the agent's controller")
        return function_nqn(self._controllers[ctrl_id]["function"])

    def _run(self, ctrl_id):
        address = {"trtype": "TCP", "adrfam": "ipv4", "traddr": self._address, "trsvcid": str(PORT)}
        self._spdk("nvmf_subsystem_add_listener", nqn=self._nqn_of(ctrl_id), listen_address=address)
        self._controllers[ctrl_id]["running"] = True

    def _namespace(self, ctrl_id, nsid):
        self._nqn_of(ctrl_id)
        namespaces = self._subsystems[self._controllers[ctrl_id]["nqn"]]
        expect(nsid in namespaces, f"namespace {nsid} was not created")
        return namespaces[nsid]

    def emulation_function_list(self, *, all):
        def describe(function, kind, **more):
            controller = {"ctrl_id": name} if (name := self._controller_on(function)) else {}
            identity = {"pci_bdf": function, "vhca_id": self._vhca_ids[function], "emulation_type": kind}
            return identity | {"hotplugged": False} | controller | more

        physical, virtual = NVME_FUNCTIONS
        return [
            describe(FOREIGN_FUNCTION, "NVME"),
            describe(physical, "NVME", vfs=[describe(virtual, "NVME")] if all else []),
            describe(VIRTIO_FUNCTION, "VBLK"),
        ]

    def nvme_subsystem_list(self):
        return [{"nqn": nqn, "namespaces": list(each.values())} for nqn, each in self._subsystems.items()]

    def nvme_subsystem_create(self, *, nqn):
        expect(nqn not in self._subsystems, f"{nqn} exists")
        self._subsystems[nqn] = {}

    def nvme_namespace_create(self, *, nqn, nsid, uuid, bdev_type, bdev_name):
        expect(nqn in self._subsystems and nsid not in self._subsystems[nqn], f"cannot create {nqn} {nsid}")
        expect(bdev_type == "spdk" and self._spdk("bdev_get_bdevs", name=bdev_name), "not an SPDK bdev")
        self._subsystems[nqn][nsid] = {"nsid": nsid, "nqn": nqn, "uuid": uuid, "bdev": bdev_name, "controllers": []}

    def nvme_controller_create(self, *, nqn, pci_bdf, suspended):
        expect(nqn in self._subsystems and pci_bdf in NVME_FUNCTIONS, f"cannot create {nqn} on {pci_bdf}")
        expect(suspended is True, "a controller starts suspended")
        return {"ctrl_id": self._add_controller("NVMeCtrl", pci_bdf, nqn=nqn)}

    def nvme_controller_attach_ns(self, *, ctrl_id, nsid):
        namespace = self._namespace(ctrl_id, nsid)
        expect(not namespace["controllers"], f"namespace {nsid} is attached")
        details = {"nsid": nsid, "bdev_name": namespace["bdev"], "uuid": namespace["uuid"]}
        self._spdk("nvmf_subsystem_add_ns", nqn=self._nqn_of(ctrl_id), namespace=details)
        namespace["controllers"].append({"ctrl_id": ctrl_id})

    def nvme_controller_resume(self, *, ctrl_id):
        expect(self._spdk("nvmf_get_subsystems", nqn=self._nqn_of(ctrl_id))[0]["namespaces"], "nothing is attached")
        if self._controllers[ctrl_id]["running"]:
            raise SpdkError("nvme_controller_resume", {"code": -22, "message": "not suspended"})
        self._run(ctrl_id)

    def nvme_controller_detach_ns(self, *, ctrl_id, nsid):
        namespace = self._namespace(ctrl_id, nsid)
        expect(namespace["controllers"] == [{"ctrl_id": ctrl_id}], f"namespace {nsid} is not attached")
        self._spdk("nvmf_subsystem_remove_ns", nqn=self._nqn_of(ctrl_id), nsid=nsid)
        namespace["controllers"].clear()

    def nvme_controller_destroy(self, *, ctrl_id, force):
        expect(not self._spdk("nvmf_get_subsystems", nqn=self._nqn_of(ctrl_id))[0]["namespaces"], "still attached")
        self._spdk("nvmf_delete_subsystem", nqn=self._nqn_of(ctrl_id))
        del self._controllers[ctrl_id]

    def nvme_namespace_destroy(self, *, nqn, nsid):
        expect(not self._subsystems[nqn].pop(nsid)["controllers"], f"namespace {nsid} is attached")

    def virtio_blk_controller_list(self):
        listed = self._controllers.items()
        return [{"ctrl_id": name, "vblk_id": each["vblk_id"]} for name, each in listed if "vblk_id" in each]

    def virtio_blk_controller_create(self, *, vhca_id, bdev, vblk_id):
        expect(vhca_id == self._vhca_ids[VIRTIO_FUNCTION], f"{vhca_id} is not a virtio-blk function")
        name = self._add_controller("VblkCtrl", VIRTIO_FUNCTION, vblk_id=vblk_id)
        self._spdk("nvmf_subsystem_add_ns", nqn=self._nqn_of(name), namespace={"bdev_name": bdev})
        self._run(name)
        return {"ctrl_id": name}

    def virtio_blk_controller_destroy(self, *, ctrl_id, force):
        self._spdk("nvmf_delete_subsystem", nqn=self._nqn_of(ctrl_id))
        del self._controllers[ctrl_id]


class Snap:
    """Runs on the card's node. `violations` stays empty while the agent behaves."""

    def __init__(self, card):
        self._card = card
        self.socket, self._spdk_socket = card.home / "snap.sock", card.home / "snap-spdk.sock"
        self.violations, self.history = [], []
        self._lock = threading.Lock()
        self._running = contextlib.ExitStack()
        card.lab.cleanups.callback(self.stop)

    def spdk(self, method, /, **params):
        return spdk_call(self._spdk_socket, method, **params)

    def start(self):
        command = ["nsenter", f"--net={self._card.node._details()['netns']}", "nice", "/opt/stock/nvmf_tgt"]
        command += ["--no-huge", "-s", "1024", "--no-pci", "--disable-cpumask-locks", "--num-trace-entries", "0"]
        command += ["-m", f"[{min(os.sched_getaffinity(0))}]", "-r", self._spdk_socket]
        process = self._running.enter_context(subprocess.Popen(command))
        self._running.callback(process.kill)
        wait_for(lambda: self.spdk("framework_wait_init"), ignore=OSError)
        self.spdk("nvmf_create_transport", trtype="TCP")
        self.calls = SnapCalls(self.spdk, self._card.node.addr)
        self.socket.unlink(missing_ok=True)
        server = self._running.enter_context(socketserver.ThreadingUnixStreamServer(str(self.socket), self._serve))
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self._running.callback(server.shutdown)

    def stop(self):
        self._running.close()

    def host(self, function) -> Controller:
        controller = Controller(self._card.node.addr, function_nqn(function), PORT)
        return self._card.lab.cleanups.enter_context(controller)

    def relay_admits_a_host_without_keys(self, volume) -> bool:
        """Tries from the card's own loopback, under SNAP's host NQN."""

        def attempt():
            with open(self._card.node._details()["netns"]) as namespace:
                os.setns(namespace, os.CLONE_NEWNET)
            return admits("127.0.0.1", f"nqn.2016-06.io.spdk:nic:relay:{volume}", RELAY_PORT, host_nqn=HOST_NQN)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(attempt).result()

    def _serve(self, connection, *_):
        def hang_up():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

        self._running.callback(hang_up)
        text = ""
        with contextlib.suppress(OSError):
            while received := connection.recv(65536):
                text += received.decode()
                with contextlib.suppress(json.JSONDecodeError):
                    while True:
                        request, end = json.JSONDecoder().raw_decode(text)
                        text = text[end:]
                        threading.Thread(target=self._answer, args=(connection, request), daemon=True).start()

    def _answer(self, connection, request):
        method, params = request["method"], request.get("params", {})
        with contextlib.suppress(OSError):
            try:
                if call := getattr(self.calls, method, None):
                    with self._lock:
                        self.history.append(method)
                        reply = {"result": True if (result := call(**params)) is None else result}
                else:
                    reply = {"result": self.spdk(method, **params)}
            except (Violation, TypeError, KeyError) as error:
                self.violations.append(f"{method} {params}: {error!r}")
                reply = {"error": {"code": -22, "message": str(error)}}
            except SpdkError as error:
                if error.code in (-32601, -32602):  # An unknown call or parameter.
                    self.violations.append(str(error))
                reply = {"error": {"code": error.code, "message": error.message}}
            connection.sendall(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}).encode() + b"\n")
