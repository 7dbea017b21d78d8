"""The group's stored roster."""

import msgspec

from control.model.roster import Roster
from control.store.ceph import OmapObject


def read_roster(lab) -> Roster:
    return msgspec.json.decode(OmapObject(lab.ioctx, "nvmeof.gateways").get("roster")["roster"], type=Roster)


def amend_roster(lab, change):
    lab.gateway.disturbed = True
    while True:
        old = read_roster(lab)
        new = msgspec.structs.replace(change(old), generation=old.generation + 1)
        put = {"roster": msgspec.json.encode(new), "live.generation": b"%d" % new.generation}
        if OmapObject(lab.ioctx, "nvmeof.gateways").write({"live.generation": b"%d" % old.generation}, put):
            return


def incarnations(lab):
    return {member.name: member.incarnation for member in read_roster(lab).members.values()}
