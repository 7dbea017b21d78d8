"""A namespace or a card's volume belongs to an image, not to whichever image has its name."""

import errno
import json
import os
import uuid

import pytest
import rados
import rbd
from support.card import Card
from support.lab import MIB
from support.management import STATE_OBJECT, size_seen, stored
from support.waiting import wait_for
from support.writer import Writer

OURS, STRANGER = b"O" * 512, b"N" * 512
MARKS = "NVME_IMAGE_IDENTIFICATION"
BINDINGS = "nvmeof.images"
FIRST_RELEASE = "46e3a42"


def create(lab, name, content=STRANGER, ioctx=None):
    rbd.RBD().create(ioctx or lab.ioctx, name, 64 * MIB)
    write(lab, name, content, ioctx)


def write(lab, name, content, ioctx=None):
    with rbd.Image(ioctx or lab.ioctx, name) as image:
        image.write(content, 0)


def first_block(lab, name):
    with lab.image(name, read_only=True) as image:
        return image.read(0, 512)


def metadata(lab, name):
    with lab.image(name, read_only=True) as image:
        return dict(image.metadata_list())


def exported(lab, **fields):
    export = lab.export(**fields)
    lab.connect(export).write(export.nsid, 0, OURS)
    return export


def rename(lab, name):
    rbd.RBD().rename(lab.ioctx, name, f"{name}-renamed")
    return f"{name}-renamed"


def replace(lab, name):
    """Renames the image, and gives its name to a stranger."""
    renamed = rename(lab, name)
    create(lab, name)
    return renamed


def replace_by_copy(lab, name):
    """As `replace`, but the stranger has the image's metadata."""
    renamed = rename(lab, name)
    with lab.image(renamed) as image:
        image.copy(lab.ioctx, name)
    write(lab, name, STRANGER)
    assert metadata(lab, name)[MARKS] == metadata(lab, renamed)[MARKS]
    return renamed


def record(lab, export):
    return json.loads(stored(lab)[f"namespace_{export.nqn}_{export.nsid}"])


def listed(gateway, export):
    (namespace,) = gateway.api.list_namespaces(subsystem=export.nqn, nsid=export.nsid).namespaces
    return namespace


def served(lab, export):
    return lab.connect(export).read(export.nsid, 0, 1)


def problem(gateway, export):
    def reason():
        found = gateway.api.get_status().problems
        return next((each.reason for each in found if each.object == f"{export.nqn}/{export.nsid}"), None)

    return wait_for(reason, "the namespace to be reported")


def assert_not_served(lab, export, words):
    assert words in problem(lab.gateway, export)
    assert export.nsid not in lab.connect(export, lab.gateway).namespaces()


def delete(gateway, export):
    return gateway.api.namespace_delete(subsystem_nqn=export.nqn, nsid=export.nsid, i_am_sure=True).error_message


def add(gateway, export, image, **fields):
    return gateway.raw.namespace_add(
        subsystem_nqn=export.nqn, rbd_pool_name="rbd", rbd_image_name=image, block_size=512, **fields
    )


def stop(lab, end=None):
    """Stops the gateway, or calls `end`. Its clients are blocklisted, or each rename would wait for their watches."""
    addresses = set()
    for name in rbd.RBD().list(lab.ioctx):
        with lab.image(name, read_only=True) as image:
            addresses |= {watcher["addr"] for watcher in image.watchers_list()}
    if end:
        end()
    else:
        lab.gateway.stop()
        wait_for(lambda: not lab.gateway.running, "the gateway to end")
    for address in addresses:
        lab.rados.blocklist_add(address, 60)
    lab.rados.wait_for_latest_osdmap()


def put(lab, name, values):
    with rados.WriteOpCtx() as operation:
        lab.ioctx.set_omap(operation, tuple(values), tuple(values.values()))
        lab.ioctx.operate_write_op(operation, name)


def set_marks(lab, name, change):
    with lab.image(name) as image:
        marks = change(image.metadata_get(MARKS))
        image.metadata_set(MARKS, marks) if marks else image.metadata_remove(MARKS)


def without_image_id(mark):
    return "_".join(mark.split("_")[:3])


@pytest.mark.lab(gateways=2)
def test_a_rename_is_followed_under_io_and_both_gateways_keep_the_image(lab):
    export = exported(lab)
    hosts = [lab.connect(export, gateway) for gateway in lab.gateways]
    with Writer(lab.multipath(export), export.nsid) as writer:
        renamed = replace(lab, export.image)
        for gateway in lab.gateways:
            wait_for(lambda gateway=gateway: listed(gateway, export).rbd_image_name == renamed, "the new name")
        assert f"image: {renamed}\n" in lab.gateway.cli("export").stdout
        wait_for(lambda: record(lab, export)["rbd_image_name"] == renamed, "the record to follow")
        writer.progress()
        assert [host.changed_namespaces() for host in hosts] == [[], []]
        (standby,) = set(lab.gateways) - {lab.owner(export)}
        lab.owner(export).kill()
        assert lab.owner(export, [standby]) is standby
    assert lab.image_bytes(export.image) == STRANGER.ljust(64 * MIB, b"\0")


def test_every_request_goes_to_the_namespaces_own_image(lab):
    api, export = lab.gateway.api, exported(lab, trash_image=True)
    place = {"subsystem_nqn": export.nqn, "nsid": export.nsid}
    # Each request comes straight after a rename, when the record still has the old name.
    name = export.image

    def replaced():
        nonlocal name
        wait_for(lambda: record(lab, export)["rbd_image_name"] == name, "the record to follow")
        stranger, name = name, replace(lab, name)
        return stranger

    stranger = replaced()
    api.namespace_resize(**place, new_size=80)
    assert size_seen(lab.connect(export), export.nsid) == 80 * MIB
    with lab.image(stranger) as image:
        assert image.size() == 64 * MIB

    stranger = replaced()
    api.namespace_set_auto_resize(**place, auto_resize=False)
    assert (metadata(lab, name)["NVME_GATEWAY_AUTO_RESIZE"], metadata(lab, stranger)) == ("no", {})

    with lab.image(stranger := replaced()) as image:
        image.metadata_set("conf_rbd_qos_iops_limit", "100")
    api.namespace_set_qos_limits(**place, rw_ios_per_second=5000)

    stranger = replaced()
    assert add(lab.gateway, export, name).status == errno.EEXIST
    stranger = replaced()
    assert add(lab.gateway, export, stranger).status == 0

    replaced()
    others = set(rbd.RBD().list(lab.ioctx)) - {name}
    assert delete(lab.gateway, export) == ""
    assert set(rbd.RBD().list(lab.ioctx)) == others
    assert export.uuid not in stored(lab, BINDINGS)


def test_what_happens_to_images_while_the_gateway_is_down(lab):
    nqn = lab.subsystem()
    moved, copied, unmarked, trashed, removed, half_removed = (
        exported(lab, nqn=nqn, trash_image=True) for _ in range(6)
    )
    stop(lab)
    set_marks(lab, unmarked.image, lambda _: "")
    names = {moved.nsid: replace(lab, moved.image), copied.nsid: replace_by_copy(lab, copied.image)}
    names[unmarked.nsid] = replace(lab, unmarked.image)
    rbd.RBD().remove(lab.ioctx, removed.image)
    rbd.RBD().trash_move(lab.ioctx, half_removed.image)
    ((key, entry),) = stored(lab, "rbd_trash").items()
    put(lab, "rbd_trash", {key: entry[:-1] + b"\2"})  # As an interrupted `rbd trash rm` leaves it.
    rbd.RBD().trash_move(lab.ioctx, trashed.image)
    for export in (trashed, removed, half_removed):
        create(lab, export.image)
    lab.gateway.start()

    for export in (moved, copied, unmarked):
        assert (served(lab, export), listed(lab.gateway, export).rbd_image_name) == (OURS, names[export.nsid])
    assert (served(lab, trashed), "in the trash" in problem(lab.gateway, trashed)) == (OURS, True)
    assert_not_served(lab, removed, "has been removed")
    assert_not_served(lab, half_removed, "being removed")
    resize = lab.gateway.raw.namespace_resize(subsystem_nqn=nqn, nsid=removed.nsid, new_size=80)
    assert resize.status == errno.ENOENT

    assert "left in the trash" in delete(lab.gateway, trashed)
    lab.gateway.api.delete_subsystem(subsystem_nqn=nqn, force=True, i_am_sure=True)
    left = {name: first_block(lab, name) for name in rbd.RBD().list(lab.ioctx)}
    assert left == {each.image: STRANGER for each in (moved, copied, unmarked, trashed, removed, half_removed)}


def test_an_image_is_served_all_the_way_into_the_trash_and_back(lab):
    export = exported(lab)
    host = lab.connect(export)
    rbd.RBD().trash_move(lab.ioctx, export.image)
    assert "in the trash" in problem(lab.gateway, export)
    host.write(export.nsid, 1, OURS)
    (entry,) = rbd.RBD().trash_list(lab.ioctx)
    rbd.RBD().trash_restore(lab.ioctx, entry["id"], "restored")
    wait_for(lambda: listed(lab.gateway, export).rbd_image_name == "restored", "the new name")
    assert not lab.gateway.api.get_status().problems
    assert (host.read(export.nsid, 0, 2), host.changed_namespaces()) == (OURS * 2, [])


def test_namespaces_without_a_binding_are_bound_by_their_marks(lab):
    nqn = lab.subsystem()
    moved, copied, old_mark, unmarked, only_a_copy = (exported(lab, nqn=nqn, trash_image=True) for _ in range(5))
    stop(lab)
    lab.ioctx.remove_object(BINDINGS)
    set_marks(lab, old_mark.image, without_image_id)
    set_marks(lab, unmarked.image, lambda _: "")
    names = {moved.nsid: replace(lab, moved.image)}
    names |= {each.nsid: replace_by_copy(lab, each.image) for each in (copied, old_mark)}
    rbd.RBD().remove(lab.ioctx, replace_by_copy(lab, only_a_copy.image))
    lab.gateway.start()

    for export in (moved, copied, old_mark, unmarked):
        name = names.get(export.nsid, export.image)
        assert (served(lab, export), listed(lab.gateway, export).rbd_image_name) == (OURS, name)
    assert_not_served(lab, only_a_copy, "is a copy")
    assert "was kept" in delete(lab.gateway, unmarked)
    for export in (moved, copied, only_a_copy):
        assert delete(lab.gateway, export) == ""
    assert {name for name in rbd.RBD().list(lab.ioctx) if "renamed" in name} == {names[old_mark.nsid]}
    assert [first_block(lab, each.image) for each in (moved, copied, only_a_copy)] == [STRANGER] * 3


def test_a_uuid_can_be_given_to_another_image_of_the_same_name(lab):
    export = exported(lab)
    binding, marks = stored(lab, BINDINGS)[export.uuid], metadata(lab, export.image)[MARKS]
    delete(lab.gateway, export)
    # An older release leaves the binding behind, and the mark too if the image was renamed first.
    put(lab, BINDINGS, {export.uuid: binding})
    with lab.image(replace(lab, export.image)) as image:
        image.metadata_set(MARKS, marks)
    assert served(lab, lab.export(nqn=export.nqn, image=export.image, uuid=export.uuid)) == STRANGER


@pytest.mark.long
def test_an_image_of_format_1_is_bound_too(lab):
    export = exported(lab, trash_image=True)
    stop(lab)
    rbd.RBD().remove(lab.ioctx, export.image)
    lab.ioctx.remove_object(BINDINGS)

    def create_format_1(name, content):
        lab.rbd("create", "--image-format=1", "--size=64M", name, env=os.environ | {"RBD_FORCE_ALLOW_V1": "1"})
        write(lab, name, content)

    create_format_1(export.image, OURS)
    lab.gateway.start()
    assert served(lab, export) == OURS
    stop(lab)
    renamed = rename(lab, export.image)
    create_format_1(export.image, STRANGER)
    lab.gateway.start()
    assert (served(lab, export), listed(lab.gateway, export).rbd_image_name) == (OURS, renamed)
    lab.gateway.api.namespace_resize(subsystem_nqn=export.nqn, nsid=export.nsid, new_size=80)
    assert size_seen(lab.connect(export), export.nsid) == 80 * MIB
    assert add(lab.gateway, export, export.image).status == errno.EOPNOTSUPP
    assert "was kept" in delete(lab.gateway, export)
    lab.disturb_cluster()


@pytest.mark.long
def test_a_renamed_pool_is_followed(lab):
    def create_pool(name):
        lab.ceph("osd", "pool", "create", name, "1")
        lab.rbd("pool", "init", name)

    for pool in ("images", "data"):
        create_pool(pool)
    bound = exported(lab, rbd_pool_name="images", rbd_data_pool_name="data")
    host = lab.connect(bound)
    for pool in ("images", "data"):
        lab.ceph("osd", "pool", "rename", pool, f"{pool}2")

    def pools_on_record(export):
        return [record(lab, export)[name] for name in ("rbd_pool_name", "rbd_data_pool_name")]

    wait_for(lambda: pools_on_record(bound) == ["images2", "data2"], "the record to follow")
    assert (host.read(bound.nsid, 0, 1), host.changed_namespaces()) == (OURS, [])

    unbound = exported(lab, rbd_pool_name="images2")
    stop(lab)
    with rados.WriteOpCtx() as operation:
        lab.ioctx.remove_omap_keys(operation, (unbound.uuid,))
        lab.ioctx.operate_write_op(operation, BINDINGS)
    lab.ceph("osd", "pool", "rename", "images2", "images3")
    create_pool("images2")
    for export in (bound, unbound):
        lab.rbd("import", "--no-progress", "-", f"images2/{export.image}", input="N" * MIB)
    lab.gateway.start()
    for export in (bound, unbound):
        assert (served(lab, export), listed(lab.gateway, export).rbd_pool_name) == (OURS, "images3")


@pytest.mark.long
@pytest.mark.lab(gateways=2, release=FIRST_RELEASE)
def test_renames_beside_the_first_release(lab):
    old, new = lab.gateways
    new.restart({})
    nqn = lab.subsystem()
    export, left_behind = exported(lab, nqn=nqn), exported(lab, nqn=nqn)
    old_group = old.api.get_gateway_info().load_balancing_group
    move = {"subsystem_nqn": nqn, "nsid": export.nsid, "anagrpid": old_group, "auto_lb_logic": True}
    old.api.namespace_change_load_balancing_group(**move)
    wait_for(lambda: lab.owner(export) is old, "the old gateway to serve it")
    delete(old, left_behind)

    with Writer(lab.multipath(export), export.nsid) as writer:
        renamed = rename(lab, export.image)
        wait_for(lambda: listed(new, export).rbd_image_name == renamed, "the new name")
        for _ in range(4):  # Longer than a round of following renames.
            writer.progress()
        assert (record(lab, export)["rbd_image_name"], lab.owner(export)) == (export.image, old)
        create(lab, export.image)
        wait_for(lambda: listed(old, export).rbd_image_name == renamed, "the record to follow")
        assert lab.owner(export) is new
        old.restart()
        new.restart()
    assert lab.image_bytes(export.image) == STRANGER.ljust(64 * MIB, b"\0")
    wait_for(lambda: left_behind.uuid not in stored(lab, BINDINGS), "the old binding to go")


@pytest.mark.long
@pytest.mark.lab(gateways=0)
@pytest.mark.parametrize("earlier", [{"release": FIRST_RELEASE}, {"upstream": True}], ids=["first", "upstream"])
def test_an_image_that_was_replaced_before_the_upgrade_is_found_and_named_for_the_way_back(lab, earlier):
    gateway = lab.add_gateway(**earlier)
    lab.disturb_cluster()  # The monitor knows upstream's gateway.
    export = lab.export(wait=False)
    write(lab, export.image, OURS)
    renamed = replace_by_copy(lab, export.image)
    gateway.restart({})
    assert served(lab, export) == OURS
    wait_for(lambda: record(lab, export)["rbd_image_name"] == renamed, "the record to follow")
    gateway.restart({}, **earlier)
    wait_for(lambda: gateway.spdk("bdev_get_bdevs"), "the image to open")
    assert listed(gateway, export).rbd_image_name == renamed


@pytest.mark.long
@pytest.mark.lab(gateways=0)
def test_a_running_upstream_gateway_keeps_its_record(lab):
    upstream = lab.add_gateway(upstream=True)
    lab.disturb_cluster()
    export = lab.export(wait=False, trash_image=True)
    ours = lab.add_gateway()
    renamed = replace(lab, export.image)
    wait_for(lambda: listed(ours, export).rbd_image_name == renamed, "the new name")
    with pytest.raises(TimeoutError):
        wait_for(lambda: record(lab, export)["rbd_image_name"] != export.image, "a change", timeout_s=6)
    upstream.stop()
    wait_for(lambda: record(lab, export)["rbd_image_name"] == renamed, "the record to follow", timeout_s=90)
    assert first_block(lab, export.image) == STRANGER


@pytest.mark.long
def test_the_stranger_that_a_restarted_upstream_gateway_took_is_not_served(lab):
    export = exported(lab, trash_image=True)
    lab.disturb_cluster()
    stop(lab)
    renamed = replace(lab, export.image)
    lab.gateway.start({}, upstream=True)
    wait_for(lambda: MARKS in metadata(lab, export.image), "upstream to mark the stranger")
    lab.gateway.restart({})
    assert_not_served(lab, export, "exported both")
    delete(lab.gateway, export)
    assert served(lab, lab.export(nqn=export.nqn, image=renamed, uuid=export.uuid)) == OURS
    assert first_block(lab, export.image) == STRANGER


@pytest.mark.long
def test_the_images_of_a_pool_that_hangs_hold_up_no_other(lab):
    lab.ceph("osd", "pool", "create", "stuck", "1")
    lab.ceph("osd", "pool", "set", "stuck", "size", "2")
    lab.ceph("osd", "pool", "set", "stuck", "min_size", "2")  # More than the lab's one OSD.
    wait_for(lambda: "peered" in lab.ceph("pg", "ls-by-pool", "stuck"), "the pool to hang")
    export = exported(lab, nqn=lab.subsystem(max_namespaces=512))
    stop(lab)
    lab.ioctx.remove_object(BINDINGS)
    set_marks(lab, export.image, lambda _: "")
    records = {}
    for nsid in range(2, 300):
        fields = {"nsid": nsid, "uuid": str(uuid.uuid4()), "rbd_pool_name": "stuck", "rbd_image_name": f"i{nsid}"}
        records[f"namespace_{export.nqn}_{nsid}"] = json.dumps(record(lab, export) | fields).encode()
    put(lab, STATE_OBJECT, records)
    lab.gateway.start()
    assert served(lab, export) == OURS
    wait_for(
        lambda: sum("taking long" in each.reason for each in lab.gateway.api.get_status().problems) == len(records)
    )
    assert served(lab, exported(lab)) == OURS


def test_apply_makes_no_blank_image_under_an_old_uuid_unasked(lab, tmp_path):
    kept = exported(lab)
    lost = exported(lab, nqn=kept.nqn)
    (tmp_path / "group.yaml").write_text(lab.gateway.cli("export").stdout)
    lab.gateway.api.delete_subsystem(subsystem_nqn=kept.nqn, force=True)
    renamed = rename(lab, lost.image)

    def apply(*flags):
        return lab.gateway.cli("apply", "-f", tmp_path / "group.yaml", *flags, check=False)

    refusal = apply()
    assert (refusal.returncode, lost.uuid in refusal.stderr, kept.uuid in refusal.stderr) == (errno.EINVAL, True, False)
    assert not lab.gateway.api.list_subsystems().subsystems
    assert set(rbd.RBD().list(lab.ioctx)) == {kept.image, renamed}
    creating = [line for line in apply("--create-blank-images").stdout.splitlines() if "creates image" in line]
    assert creating == [f"+ {lost.nqn}: namespace {lost.nsid} (rbd/{lost.image}), 64M, creates image"]
    assert (served(lab, kept), served(lab, lost)) == (OURS, bytes(512))


def read_disk(card, name):
    card.wait_state(name)
    disk = card.disk(name)
    try:
        return disk.read(0, 512)
    finally:
        disk.close()


def test_a_cards_volume_stays_with_its_image(lab):
    card = Card(lab).start()
    create(lab, "own", OURS)
    first = card.attach("first", "own")
    stop(lab, card.power_off)
    renamed = replace(lab, "own")
    card.start()
    assert read_disk(card, "first") == OURS
    assert card.volumes()["first"]["rbd"] == f"rbd/{renamed}"
    assert card.attach("first", renamed)["uuid"] == first["uuid"]
    for name, image in (("first", "own"), ("twin", renamed)):
        assert card.attach(name, image, check=False)["status"] == errno.EEXIST
    assert card.attach("second", "own")["uuid"] != first["uuid"]
    assert read_disk(card, "second") == STRANGER


@pytest.mark.long
def test_the_volumes_of_the_first_releases_agent_are_bound_by_their_locks(lab):
    card = Card(lab).start(release=FIRST_RELEASE)
    for name in ("plain", "moved"):
        create(lab, name, OURS)
    before = {name: card.attach(name, name)["uuid"] for name in ("plain", "moved")}
    renamed = replace(lab, "moved")
    card.power_off()
    card.start()
    assert [read_disk(card, name) for name in before] == [OURS, OURS]
    assert {name: volume["uuid"] for name, volume in card.volumes().items()} == before
    assert card.volumes()["moved"]["rbd"] == f"rbd/{renamed}"
    card.power_off()
    card.start(release=FIRST_RELEASE)
    assert read_disk(card, "moved") == OURS
