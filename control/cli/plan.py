"""The calls that take the present configuration to the wanted one. It does no I/O."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from control.cli.schema import Entry, image_of, key_server_name, listener_name, listener_port
from control.cli.values import ANY, KEEP_KEY, MIB, bracketed, exact_size, family
from control.cli.views import image_path
from control.model.errors import GatewayError
from control.model.names import check_nqn
from control.model.rates import rounded_iops
from control.model.records import QOS_LIMITS

FIXED_IN_SUBSYSTEM = ("serial_number", "model_name", "max_namespaces", "port", "secure_listeners")
FIXED_IN_NAMESPACE = ("nsid", "uuid", "pool", "rados_namespace", "image", "block_size", "read_only", "encryption")
# Each setting's call, its field there, and what else the call needs.
NAMESPACE_SETTINGS: dict[str, tuple[str, str, Entry]] = {
    "auto_visible": ("namespace_change_visibility", "auto_visible", {"force": True}),
    "auto_resize": ("namespace_set_auto_resize", "auto_resize", {}),
    "trash_image": ("namespace_set_rbd_trash_image", "trash_image", {}),
    "location": ("namespace_change_location", "location", {}),
    "load_balancing_group": ("namespace_change_load_balancing_group", "anagrpid", {}),
}
ONLY_FOR_NEW_IMAGES = dict.fromkeys(("create_image", "size", "trash_image", "encryption_algorithm"))
HOST_KEYS = {"psk": "psk", "dhchap_key": "dhchap_key", "dhchap_controller_key": "dhchap_ctrlr_key"}


@dataclass
class Step:
    sign: str  # "+", "~" or "-"
    subsystem: str
    text: str
    rpc: str
    fields: Entry

    def __str__(self) -> str:
        return f"{self.sign} {self.subsystem}: {self.text}"

    @property
    def image(self) -> tuple[str, str, str]:
        """The pool, RADOS namespace and image of a `namespace_add`."""
        return self.fields["rbd_pool_name"], self.fields["rados_namespace_name"] or "", self.fields["rbd_image_name"]


@dataclass
class Plan:
    prune: bool = False
    rekey: bool = False
    i_am_sure: bool = False
    create_blank_images: bool = False
    allow_unadmitted_hosts: bool = False
    # Which of the images to be exported do not exist. None if the gateway has not said.
    missing_images: set[str] | None = None
    # Removals go first, because they free NSIDs, images and addresses for the rest.
    removals: list[Step] = field(default_factory=list)
    changes: list[Step] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    removed_images: set[str] = field(default_factory=set)
    unnamed: int = 0
    uncompared_keys: int = 0

    def compare(self, wanted: list[Entry], present: list[Entry]) -> "Plan":
        existing = {subsystem["nqn"]: subsystem for subsystem in present}
        for subsystem in wanted:
            _SubsystemPlan(self, subsystem["nqn"]).update(subsystem, existing.pop(subsystem["nqn"], None))
        for nqn, subsystem in existing.items():
            _SubsystemPlan(self, nqn).delete(subsystem)
        self._plan_images()
        return self

    def _plan_images(self) -> None:
        """Decides which additions make an image, once it is known which images the removals take with them."""
        missing = (self.missing_images or set()) | self.removed_images
        created: set[str] = set()
        for step in self.additions:
            image = image_path(*step.image)
            if not step.fields["create_image"]:
                if image in missing and image not in created:
                    self.conflicts.append(
                        f"{step.subsystem}: image {image} does not exist. Restore it, or correct its name"
                    )
                continue
            # Hosts know a disk by its UUID, and would take the blank image for the one that has their data.
            permitted = not step.fields["uuid"] or self.create_blank_images
            if image in missing and not permitted:
                self.conflicts.append(
                    f"{step.subsystem}: image {image} does not exist, and UUID {step.fields['uuid']} would get a blank "
                    "one. Restore the image or correct its name; remove the uuid; or give --create-blank-images"
                )
            elif image in missing and image not in created:
                created.add(image)
                step.text += ", creates image"
            elif self.missing_images is None and permitted:
                step.text += ", creates image if it is missing"
            else:
                step.fields |= ONLY_FOR_NEW_IMAGES

    @property
    def additions(self) -> list[Step]:
        return [step for step in self.changes if step.rpc == "namespace_add"]

    @property
    def steps(self) -> list[Step]:
        return self.removals + self.changes


def _shown(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value or "unset")


@dataclass
class _SubsystemPlan:
    plan: Plan
    nqn: str
    # The hosts that the subsystem will have.
    admitted: set[str] = field(default_factory=set)

    def _step(self, sign: str, text: str, rpc: str, **fields: Any) -> None:
        step = Step(sign, self.nqn, text, rpc, {"nqn" if "listener" in rpc else "subsystem_nqn": self.nqn, **fields})
        if sign != "-":
            self.plan.changes.append(step)
        elif self.plan.prune:
            self.plan.removals.append(step)
        else:
            self.plan.unnamed += 1

    def _conflict(self, condition: object, text: str) -> None:
        if condition:
            self.plan.conflicts.append(f"{self.nqn}: {text}")

    def _check_fixed(self, what: str, names: tuple[str, ...], want: Entry, have: Entry) -> None:
        for name in names:
            if name in want and (want[name] or None) != (have.get(name) or None):
                change = f"from {_shown(have.get(name))} to {_shown(want[name])}"
                advice = "delete it first"
                if name in ("pool", "image"):
                    advice = f"after a rename, put the new name in the file; otherwise {advice}"
                self._conflict(True, f"{what}: {name} cannot change {change}; {advice}")

    def _check_new_host(self, nqn: str) -> None:
        """Not left to the schema, since a gateway without verify_nqns may hold hosts with other names."""
        try:
            if nqn != ANY:
                check_nqn("host", nqn, strict=True)
        except GatewayError as error:
            self._conflict(True, str(error))

    def _check_admitted(self, what: str, host: str) -> None:
        """A mistyped NQN in a mask would hide the disk from the host that was meant, with no other sign."""
        if not (self.plan.allow_unadmitted_hosts or self.admitted & {host, ANY}):
            # Only once, since the comparison is slow.
            near = [] if self.plan.conflicts else difflib.get_close_matches(host, self.admitted, 1, cutoff=0.9)
            advice = f"did you mean {near[0]}? Otherwise add it" if near else "add it"
            problem = f"{what}: host {host} is not among the subsystem's hosts"
            self._conflict(True, f"{problem}; {advice} there, or give --allow-unadmitted-hosts")

    def _key_to_send(self, what: str, name: str, want: Entry, have: Entry) -> str | None:
        """Stored keys cannot be read back, so one that is set counts as right unless --rekey is given."""
        key: str | None = want.get(name)
        if key == KEEP_KEY:
            self._conflict(name not in have, f'{what}: {name} is "-", but none is stored; give the key or "@FILE"')
            return None
        if key and name in have and not self.plan.rekey:
            self.plan.uncompared_keys += 1
            return None
        return key

    def delete(self, have: Entry) -> None:
        for namespace in have.get("namespaces", ()):
            self._delete_namespace(namespace)
        self._step("-", "subsystem", "delete_subsystem")

    def update(self, want: Entry, have: Entry | None) -> None:
        key = self._key_to_send("subsystem", "dhchap_key", want, have or {})
        if have is None:
            have = {"network_masks": want.get("network_masks", [])}
            settings = {name: want.get(name) for name in FIXED_IN_SUBSYSTEM}
            settings |= {"enable_ha": True, "no_group_append": True, "network_mask": have["network_masks"]}
            self._step("+", "subsystem", "create_subsystem", dhchap_key=key, **settings)
        else:
            self._check_fixed("subsystem", FIXED_IN_SUBSYSTEM, want, have)
        if "qos" in want:
            self._qos("subsystem", want["qos"], have, "set_subsystem_qos")
        namespaces = self._match_namespaces(want.get("namespaces", []), have.get("namespaces", []))
        for server, old in self._match("kmip_servers", key_server_name, want, have):
            self._key_server(server, old)
        for host, old in self._match("hosts", lambda host: host["nqn"], want, have):
            self._host(host, old)
            if host or not self.plan.prune:
                self.admitted.add((host or old)["nqn"])
        # After the hosts, which must have keys before their subsystem may.
        if key and "nqn" in have:
            self._step("~", "subsystem: dhchap_key", "change_subsystem_key", dhchap_key=key)
        for namespace, old in namespaces:
            self._namespace(namespace, old)
        self._group_masks(want, have)
        for mask, old in self._match("network_masks", str, want, have):
            if not (mask and old):
                sign, rpc = ("+", "add_subsystem_network") if mask else ("-", "del_subsystem_network")
                self._step(sign, f"network {mask or old}", rpc, network_mask=mask or old)
        for listener, old in self._match("listeners", listener_name, want, have):
            self._listener(listener, old)

    @staticmethod
    def _match(kind: str, name: Callable[[Any], str], want: Entry, have: Entry) -> list[tuple[Any, Any]]:
        wanted, present = ({name(entry): entry for entry in side.get(kind, ())} for side in (want, have))
        return [(wanted.get(key), present.get(key)) for key in wanted | present]

    def _group_masks(self, want: Entry, have: Entry) -> None:
        had = have.get("use_group_masks", False)
        use = want.get("use_group_masks", had)
        own = want.get("network_masks") or want.get("listeners")
        self._conflict(use and own, "use_group_masks excludes network_masks and listeners")
        if use != had:
            text, rpc = f"subsystem: use_group_masks {_shown(use)}", "set_subsystem_use_group_config_network_masks"
            self._step("~", text, rpc, use_group_config_network_masks=use)

    def _key_server(self, want: Entry | None, have: Entry | None) -> None:
        if not (want and have) and (server := want or have):
            sign, rpc = ("+", "add_kmip_server_endpoints") if want else ("-", "del_kmip_server_endpoints")
            endpoints = [{"address": server["address"], "port": server.get("port")}]
            text = f"key server {key_server_name(server)}"
            # Removals go first, so the endpoint that replaces it is not there yet.
            forced = {} if want else {"force": True}
            self._step(sign, text, rpc, server_name=server["name"], endpoints=endpoints, **forced)

    def _host(self, want: Entry | None, have: Entry | None) -> None:
        nqn = (want or have or {})["nqn"]
        what = f"host {nqn}"
        if not want:
            self._step("-", what, "remove_host", host_nqn=nqn, force=True)
            return
        keys = {sent: self._key_to_send(what, name, want, have or {}) for name, sent in HOST_KEYS.items()}
        self._conflict(nqn == ANY and any(keys.values()), "a key belongs to one host, not to *")
        proves_itself = "dhchap_key" in want or "dhchap_key" in (have or {})
        self._conflict(keys["dhchap_ctrlr_key"] and not proves_itself, f"{what}: a controller key needs dhchap_key")
        if not have:
            self._check_new_host(nqn)
            self._step("+", what, "add_host", host_nqn=nqn, **keys)
            return
        if keys.pop("psk"):
            self._conflict("psk" not in have, f"{what}: psk cannot be added to it; delete the host first")
            self.plan.notes.append(f"{self.nqn}: {what} keeps its psk; to replace that, delete the host first")
        if any(keys.values()):
            keys = {name: key or KEEP_KEY for name, key in keys.items()}
            self._step("~", f"{what}: DH-HMAC-CHAP keys", "change_host_key", host_nqn=nqn, **keys)

    def _listener(self, want: Entry | None, have: Entry | None) -> None:
        listener = want or have or {}
        what = f"listener {listener_name(listener)}"
        if want and have:
            self._check_fixed(what, ("secure",), want, have)
            return
        address = listener["address"]
        fields = {"host_name": listener["host_name"], "traddr": bracketed(address), "adrfam": family(address)}
        fields["trsvcid"] = listener_port(listener)
        if listener.get("rdma"):
            fields["transport"] = "RDMA"
        if want:
            self._step("+", what, "create_listener", secure=want.get("secure"), force=want.get("force"), **fields)
        else:
            self._step("-", what, "delete_listener", force=True, **fields)

    def _match_namespaces(self, wanted: list[Entry], present: list[Entry]) -> list[tuple[Entry, Entry | None]]:
        """Pairs by NSID, else UUID, else image, and plans the removal of the rest."""
        by_nsid = {entry["nsid"]: entry for entry in present}
        by_uuid = {entry.get("uuid"): entry for entry in present}
        by_image = {image_of(entry): entry for entry in present}
        unclaimed = dict(by_nsid)
        pairs = []
        # Entries that name their NSID go first, so that the gateway does not give it to one that names none.
        for want in sorted(wanted, key=lambda entry: "nsid" not in entry):
            have = by_nsid.get(want.get("nsid")) or by_uuid.get(want.get("uuid", ""))
            if not have and not (want.get("force") and ("nsid" in want or "uuid" in want)):
                have = by_image.get(image_of(want))
            if have and not unclaimed.pop(have["nsid"], None):
                self._conflict(True, f"two entries describe namespace {have['nsid']} ({image_of(have)})")
            pairs.append((want, have))
        for have in unclaimed.values():
            self._delete_namespace(have)
        return pairs

    def _delete_namespace(self, have: Entry) -> None:
        what = f"namespace {have['nsid']} ({image_of(have)})"
        if have["trash_image"]:
            self._conflict(self.plan.prune and not self.plan.i_am_sure, f"{what} takes its image with it: --i-am-sure")
            what += " AND ITS IMAGE"
            if self.plan.prune:
                self.plan.removed_images.add(image_of(have))
        self._step("-", what, "namespace_delete", nsid=have["nsid"], i_am_sure=self.plan.i_am_sure)

    def _namespace(self, want: Entry, have: Entry | None) -> None:
        nsid = (have or want).get("nsid")
        what = f"namespace {nsid} ({image_of(want)})" if nsid else f"namespace ({image_of(want)})"
        visible = want.get("auto_visible", have["auto_visible"] if have else True)
        self._conflict(visible and want.get("hosts"), f"{what}: hosts needs `auto_visible: false`")
        if have:
            self._check_fixed(what, FIXED_IN_NAMESPACE, want, have)
            self._update_settings(what, want, have)
        else:
            size = f", {exact_size(want['size'])}" if "size" in want else ""
            self._step("+", what + size, "namespace_add", **_creation(want))
        # With no NSID yet, these two take that of the namespace_add before them.
        if "qos" in want:
            limits = want["qos"] | {"rw_ios_per_second": rounded_iops(want["qos"].get("rw_ios_per_second", 0))}
            self._qos(what, limits, have or {}, "namespace_set_qos_limits", nsid=nsid)
        for host, old_host in self._match("hosts", str, want, have or {}):
            if not old_host:
                self._check_new_host(host)
                self._check_admitted(what, host)
                self._step("+", f"{what}: host {host}", "namespace_add_host", nsid=nsid, host_nqn=host, force=True)
            elif not host:
                self._step("-", f"{what}: host {old_host}", "namespace_delete_host", nsid=nsid, host_nqn=old_host)

    def _qos(self, what: str, limits: Entry, have: Entry, rpc: str, **fields: Any) -> None:
        given = {name: limit for name, limit in limits.items() if limit}
        if given != (old := have.get("qos", {})):
            text = f"{what}: qos {_shown(old)} -> {_shown(given)}"
            self._step("~", text, rpc, **fields, **dict.fromkeys(QOS_LIMITS, 0) | given)

    def _update_settings(self, what: str, want: Entry, have: Entry) -> None:
        for name, (rpc, sent, more) in NAMESPACE_SETTINGS.items():
            if name in want and want[name] != have.get(name):
                text = f"{what}: {name} {_shown(have.get(name))} -> {_shown(want[name])}"
                self._step("~", text, rpc, nsid=have["nsid"], **{sent: want[name]}, **more)
        if "size" not in want or "size" not in have or want["size"] == have["size"]:
            return
        change = f"size {exact_size(have['size'])} -> {exact_size(want['size'])}"
        if want["size"] < have["size"]:
            self.plan.notes.append(f"{self.nqn}: {what}: {change} is left out, since a namespace never shrinks")
            return
        self._step("~", f"{what}: {change}", "namespace_resize", nsid=have["nsid"], new_size=want["size"] // MIB)


def _creation(want: Entry) -> Entry:
    return {
        "rbd_pool_name": want["pool"],
        "rbd_image_name": want["image"],
        "rados_namespace_name": want.get("rados_namespace"),
        "rbd_data_pool_name": want.get("data_pool"),
        "block_size": want.get("block_size", 512),
        "anagrpid": want.get("load_balancing_group", 0),
        "no_auto_visible": not want.get("auto_visible", True),
        "disable_auto_resize": not want.get("auto_resize", True),
        "encryption_entries": want.get("encryption"),
        "create_image": "size" in want,
        **{name: want.get(name) for name in ("nsid", "uuid", "size", "read_only", "location", "force")},
        **{name: want.get(name) for name in ("trash_image", "encryption_algorithm")},
    }
