"""Checks that span several flags, and the request fields and wording derived from them."""

import sys
from argparse import Namespace

from control.cli.action import UsageError
from control.cli.values import ANY, MIB, bracketed, endpoint, family, rounded_size
from control.model.names import DISCOVERY_NQN
from control.model.rates import rounded_iops


def refuse(condition: object, message: str) -> None:
    if condition:
        raise UsageError(message)


def io_stats_mode(args: Namespace) -> None:
    refuse(args.enabled == args.disabled, "give either --enable or --disable")
    args.mode = "enabled" if args.enabled else "disabled"


def drain(args: Namespace) -> None:
    refuse(len(args.server_address) > 1 and not args.gateway, "with several addresses, say which one with --gateway")
    args.which = f"gateway {args.gateway}" if args.gateway else "this gateway"


def ordinary_subsystem(args: Namespace) -> None:
    refuse(args.subsystem == DISCOVERY_NQN, "the discovery subsystem cannot be added or deleted")


def new_subsystem(args: Namespace) -> None:
    ordinary_subsystem(args)
    masks = args.network_mask or args.use_group_config_network_masks
    refuse(args.port and not masks, "--port needs --network-mask")
    refuse(args.secure_listeners and not masks, "--secure-listeners needs --network-mask")


def kmip_endpoint(args: Namespace) -> None:
    args.endpoints = [{"address": args.address, "port": args.port}]
    args.endpoint = endpoint(args.address, args.port)


def listener(args: Namespace) -> None:
    refuse(args.host_name == ANY and not args.force, "host name * means every gateway, and needs --force")
    refuse(args.adrfam not in (None, family(args.traddr)), f"{args.traddr} is not an {args.adrfam} address")
    args.adrfam = family(args.traddr)
    args.endpoint = endpoint(args.traddr, args.trsvcid)
    args.traddr = bracketed(args.traddr)
    args.whose = "all hosts" if args.host_name == ANY else f"host {args.host_name}"


def new_hosts(args: Namespace) -> None:
    refuse(args.dhchap_ctrlr_key and not args.dhchap_key, "--dhchap-controller-key needs --dhchap-key")
    if args.psk or args.dhchap_key:
        refuse(len(args.host_nqn) > 1 or ANY in args.host_nqn, "a key belongs to one host: give one NQN, not *")


def removed_hosts(args: Namespace) -> None:
    refuse(args.keep_connections and ANY in args.host_nqn, "--keep-connections needs a host's NQN, not *")


def one_host(args: Namespace) -> None:
    refuse(args.host_nqn == ANY, "give one host's NQN, not *")


def new_namespace(args: Namespace) -> None:
    formats, key_ids = args.encryption_format or [], args.key_id or []
    if args.create_image:
        refuse(args.size is None, "--rbd-create-image needs --size")
        refuse(args.size % args.block_size, "--size must be a multiple of --block-size")
        refuse(len(formats) > 1, "a new image takes one --encryption-format")
    else:
        refuse(args.size, "--size needs --rbd-create-image; `namespace resize` grows an existing image")
        refuse(args.encryption_algorithm, "--encryption-algorithm needs --rbd-create-image")
        refuse(args.trash_image, "--rbd-trash-image-on-delete needs --rbd-create-image")
    refuse(len(formats) != len(key_ids), "give one --key-id for each --encryption-format")
    refuse(args.encryption_algorithm and not formats, "--encryption-algorithm needs --encryption-format")
    args.encryption_entries = [{"format": f, "key_id": key_id} for f, key_id in zip(formats, key_ids, strict=True)]


def resize(args: Namespace) -> None:
    args.new_size = args.size // MIB
    args.shown_size = rounded_size(args.size)


def any_limit(args: Namespace) -> None:
    limits = (args.rw_ios_per_second, args.rw_mbytes_per_second, args.r_mbytes_per_second, args.w_mbytes_per_second)
    refuse(all(limit is None for limit in limits), "give at least one limit; 0 lifts it")


def qos(args: Namespace) -> None:
    any_limit(args)
    iops = args.rw_ios_per_second or 0
    if iops != rounded_iops(iops) and args.format in ("text", "plain"):
        print(f"IOs per second {iops} will be rounded up to {rounded_iops(iops)}", file=sys.stderr)


def visibility(args: Namespace) -> None:
    args.audience = "all" if args.auto_visible else "selected"


def trash_image(args: Namespace) -> None:
    args.negation = "" if args.trash_image else "do not "


def auto_resize(args: Namespace) -> None:
    args.negation = "" if args.auto_resize else "do not "
