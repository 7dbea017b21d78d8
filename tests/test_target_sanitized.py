"""Ordering and reservations under AddressSanitizer and UndefinedBehaviorSanitizer, whose findings end the target."""

import contextlib
import random

import pytest
import rados
import test_data_path as data_path
import test_reservations as reservations
import test_write_ordering as ordering


@pytest.fixture
def sanitized(lab):
    target = lab.add_gateway(image="gateway-sanitized").target_pid
    yield
    assert lab.gateway.target_pid == target, lab.gateway.logs()[-6000:]


pytestmark = [pytest.mark.lab(gateways=0), pytest.mark.usefixtures("sanitized")]


def test_commands_and_several_connections(lab, wait_for):
    data_path.test_every_command_matches_a_model(lab, 512, True)
    export = ordering.export_on_two_listeners(lab)
    ordering.test_commands_stuck_behind_an_osd_land_first(lab, export, wait_for, connected_before=False)
    ordering.test_two_live_connections_of_one_host_both_keep_working(lab, export, wait_for)
    with contextlib.closing(ordering.Relay(lab.gateway.addr)) as relay:
        ordering.test_a_write_whose_data_outlasts_a_reconnection_is_refused(lab, export, relay, wait_for)


def test_mangled_reservation_records(lab):
    export, chance = lab.export(), random.Random(1)
    host, _ = reservations.reserve(lab, export)
    with lab.image(export.image) as image:
        header, intact = f"rbd_header.{image.id()}", image.metadata_get("reservation_key").encode()
    for _ in range(200):
        text = bytearray(intact)
        for _ in range(chance.randint(1, 4)):
            start, source = chance.randrange(len(text)), chance.randrange(len(intact))
            text[start : start + chance.randrange(9)] = intact[source : source + chance.randrange(9)]
        lab.gateway.spdk("bdev_rbd_withdraw", name=f"bdev_{export.uuid}")
        with rados.WriteOpCtx() as write:
            lab.ioctx.set_omap(write, ("metadata_reservation_key",), (bytes(text),))
            lab.ioctx.operate_write_op(write, header)
        lab.gateway.spdk("bdev_rbd_serve", name=f"bdev_{export.uuid}", fenced=[])
        report = host.reservations(export.nsid)
        assert bool(report.type) == bool(report.holders), text
