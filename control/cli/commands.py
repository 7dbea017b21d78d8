"""Every command, with its flags. Those that upstream's CLI has keep its names, short forms and abbreviations.

A new flag must not share a prefix with an old one of the same action: scripts rely on `--host` and the like.
"""

# One flag or action to a line reads better here than the formatter's layout.
# fmt: off

import errno
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

from control.cli import checks, health, merging, nic, special, values, views, volumes
from control.cli.action import LONG_TIMEOUT_SEC, Action, Flag, choice, switch
from control.cli.merging import whole_group
from control.cli.output import LEVELS, Output
from control.cli.values import ANY, KEEP_KEY


class Command(NamedTuple):
    help: str
    actions: dict[str, Action]
    aliases: tuple[str, ...] = ()


def key(names: str, what: str, dest: str = "", required: bool = False) -> Flag:
    return Flag(names, f"{what}, or @FILE that holds it", dest, type=values.key, required=required, metavar="KEY")


def setting(names: str, help: str, dest: str = "") -> Flag:
    return Flag(names, help, dest, type=values.boolean, required=True, metavar="{yes,no}")


def limit(name: str, what: str) -> Flag:
    return Flag(f"--{name}-per-second", f"{what} per second; 0 for no limit",
                f"{name.replace('-', '_').replace('megabytes', 'mbytes')}_per_second", type=values.rate, metavar="N")


def host_added(out: Output, args: Namespace, reply: Any) -> None:
    done = "Allowing open host access" if args.host_nqn == ANY else f"Adding host {args.host_nqn}"
    out.line(f"{done} to {args.subsystem}: Successful")


def host_removed(out: Output, args: Namespace, reply: Any) -> None:
    done = "Disabling open host access to" if args.host_nqn == ANY else f"Removing host {args.host_nqn} access from"
    out.line(f"{done} {args.subsystem}: Successful")


def deletion(template: str) -> Callable[[Output, Namespace, Any], None]:
    """The records are gone once the status is 0, but a warning means that something of the job is left."""

    def show(out: Output, args: Namespace, reply: Any) -> None:
        out.line(f"{template.format(**vars(args))}: {'Incomplete' if reply.error_message else 'Successful'}")

    return show


SUBSYSTEM = Flag("--subsystem -n", "the subsystem's NQN", required=True, metavar="NQN")
SUBSYSTEM_FILTER = Flag("--subsystem -n", "only this subsystem", metavar="NQN")
SUBSYSTEM_OR_ALL = Flag("--subsystem -n", "only this subsystem", metavar="NQN", default=ANY, type=lambda n: n or ANY)
HOST = [SUBSYSTEM, Flag("--host-nqn -t", "the host's NQN", required=True)]
HOSTS = Flag("--host-nqn -t", "the hosts' NQNs", required=True, nargs="+")
NAMESPACE = [SUBSYSTEM, Flag("--nsid", "the namespace's ID", type=values.nsid, required=True)]
NAMESPACE_FILTER = [SUBSYSTEM_OR_ALL, Flag("--nsid", "only this ID", type=values.nsid),
                    Flag("--uuid -u", "only this UUID")]
IMAGE_FILTER = [Flag("--rbd-image -i", "only this image, as IMAGE or POOL/IMAGE, and its snapshots"),
                Flag("--rbd-pool -p", "only images in this pool")]
LIMITS = [limit("rw-ios", "reads and writes"), limit("rw-megabytes", "MiB read and written"),
          limit("r-megabytes", "MiB read"), limit("w-megabytes", "MiB written")]
I_AM_SURE = switch("--i-am-sure", "also remove the images that are marked for removal on delete")
NETWORK = [SUBSYSTEM, Flag("--network-mask", "a subnet, such as 192.0.2.0/24", required=True)]
KMIP_ENDPOINT = [SUBSYSTEM, Flag("--server-name -s", "the key server's name", type=values.name, required=True),
                 Flag("--address -a", "its host name or address", type=values.host_name, required=True),
                 Flag("--port -p", "its port (default 5696)", type=values.port)]
LISTENER = [SUBSYSTEM, Flag("--traddr -a", "the IP address to listen on", type=values.ip_address, required=True),
            choice("--adrfam -f", "the address family (default: that of the address)", "ipv4 ipv6"),
            # Not --transport, which would make upstream's abbreviation --tra ambiguous.
            Flag("--rdma", "NVMe/RDMA instead of NVMe/TCP", "transport", action="store_const", const="RDMA")]
SPDK_LEVELS = "ERROR WARNING NOTICE INFO DEBUG"
SPDK_FLAGS = Flag("--extra-log-flags -e", "log flags beyond those of NVMe-oF", nargs="+")
PEER = Flag("--gateway -g", "a gateway's name or host name (default: the one called)")
LOCAL = switch("--local", "only the gateway that is called, not the whole group")
IN_SUBSYSTEM = "namespace {nsid} in {subsystem}"

GATEWAY = {
    "version": Action("Show the gateway's version", custom=special.gateway_version),
    "info": Action("Show the gateway's identity and limits", "get_gateway_info", [], views.gateway_info,
                   {"cli_version": special.CLI_VERSION}),
    "get_log_level": Action("Show the log level", "get_gateway_log_level", [], views.gateway_log_level),
    "set_log_level": Action("Set the log level", "set_gateway_log_level",
                            [choice("--level -l", "the new level", " ".join(LEVELS), "gateway_level", required=True)],
                            'Set gateway log level to "{log_level}"',
                            prepare=lambda args: setattr(args, "log_level", args.gateway_level)),
    "listener_info": Action("Show this gateway's listeners and their ANA states", "show_gateway_listeners_info",
                            [SUBSYSTEM], views.gateway_listeners),
    "get_stats": Action("Show the counters of each poll group", "get_gateway_stats", [], views.poll_groups),
    "get_thread_stats": Action("Show each thread's busy and idle ticks", "get_thread_stats", [], views.threads),
    "set_io_stats_mode": Action("Turn the statistics of connections on or off", "set_gateway_io_stats_mode",
                                [switch("--enable -e", "on", "enabled"), switch("--disable -d", "off", "disabled")],
                                'Set gateway IO statistics mode to "{mode}"', prepare=checks.io_stats_mode),
    "refresh_network": Action("Match this gateway's addresses to the network masks again", "gw_refresh_network",
                              [SUBSYSTEM], views.refreshed_network),
    "drain": Action("Hand a gateway's namespaces to its peers, for maintenance", "drain_gateway", [PEER],
                    "Draining {which}", {"drain": True}, checks.drain),
    "undrain": Action("Let a drained gateway serve again", "drain_gateway", [PEER],
                      "Undraining {which}", {"drain": False}, checks.drain),
    "ok-to-stop": Action("Exit with 0 if every connected host would keep a path without this gateway", flags=[
        PEER,
        Flag("--wait -w", "keep checking for this long", type=values.natural, default=0, metavar="SECONDS"),
    ], custom=special.lazy("maintenance", "ok_to_stop")),
    "del": Action("Retire a stopped gateway for good, with its listeners", "delete_gateway",
                  [Flag("--gateway -g", "its name or host name", required=True)], "Deleting gateway {gateway}"),
    "rotate_key": Action("Check that the whole group uses the first key of its key file, and needs no other",
                         "rotate_encryption_key", [],
                         "Storing {reply.secrets} secrets under key {reply.key_id} alone"),
}

SPDK_LOG_LEVEL = {
    "get": Action("Show the levels and flags", "get_spdk_nvmf_log_flags_and_level",
                  [switch("--all-log-flags -a", "every flag, not only those of NVMe-oF")], views.spdk_log_level),
    "set": Action("Set the levels and turn flags on", "set_spdk_nvmf_logs",
                  [choice("--level -l", "the level to log", SPDK_LEVELS, "log_level"),
                   choice("--print -p", "the level to print", SPDK_LEVELS, "print_level"), SPDK_FLAGS],
                  "Set SPDK log levels and nvmf log flags"),
    "disable": Action("Turn flags off", "disable_spdk_nvmf_logs", [SPDK_FLAGS], "Disable SPDK log flags"),
}

SUBSYSTEMS = {
    "add": Action("Create a subsystem", "create_subsystem", [
        SUBSYSTEM,
        Flag("--serial-number -s", "the serial number that hosts see (default: random)"),
        Flag("--model-name", "the model that hosts see"),
        Flag("--max-namespaces -m --m", "the highest NSID", type=values.positive, metavar="N"),
        switch("--no-group-append", "take the NQN as it is, without the group's name"),
        key("--dhchap-key -k", "the DH-HMAC-CHAP key that the subsystem proves to all hosts"),
        Flag("--network-mask", "each gateway listens on its addresses in these subnets", nargs="+"),
        switch("--use-group-config-network-masks", "the same, by each gateway's listener_network_masks"),
        Flag("--port -p", "the port of those listeners", type=values.port),
        switch("--secure-listeners", "those listeners need TLS"),
    ], "Adding subsystem {reply.nqn}", {"enable_ha": True}, checks.new_subsystem),
    "del": Action("Delete a subsystem", "delete_subsystem",
                  [SUBSYSTEM, switch("--force", "delete its namespaces too"), I_AM_SURE],
                  deletion("Deleting subsystem {subsystem}"), prepare=checks.ordinary_subsystem,
                  timeout_sec=LONG_TIMEOUT_SEC),
    "list": Action("List subsystems", "list_subsystems",
                   [SUBSYSTEM_FILTER, Flag("--serial-number -s", "only this serial number")], views.subsystems),
    "change_key": Action("Set the subsystem's DH-HMAC-CHAP key", "change_subsystem_key",
                         [SUBSYSTEM, key("--dhchap-key -k", "the new key", required=True)],
                         "Changing DH-HMAC-CHAP key for subsystem {subsystem}"),
    "del_key": Action("Remove the subsystem's DH-HMAC-CHAP key", "change_subsystem_key", [SUBSYSTEM],
                      "Deleting DH-HMAC-CHAP key for subsystem {subsystem}"),
    "set_qos": Action("Limit the IOPS or bandwidth of all its namespaces together", "set_subsystem_qos",
                      [SUBSYSTEM, *LIMITS], "Setting QOS limits of subsystem {subsystem}", prepare=checks.any_limit),
    "list_qos": Action("Show those limits", "list_subsystem_qos", [SUBSYSTEM_FILTER], volumes.subsystem_limits),
    "add_network": Action("Listen in a subnet", "add_subsystem_network", NETWORK,
                          "Adding network mask {network_mask} to subsystem {subsystem}"),
    "del_network": Action("Stop listening in a subnet", "del_subsystem_network", NETWORK,
                          "Deleting network mask {network_mask} from subsystem {subsystem}"),
    "set_use_group_config_network_masks": Action(
        "Choose whether to listen by each gateway's listener_network_masks",
        "set_subsystem_use_group_config_network_masks",
        [SUBSYSTEM, setting("--use-group-config-network-masks", "whether to")],
        "Setting the use of the group's network masks for subsystem {subsystem}"),
    "add_kmip_server_endpoint": Action(
        "Add an address of a key server", "add_kmip_server_endpoints", KMIP_ENDPOINT,
        "Adding an endpoint, with address {endpoint}, to KMIP server {server_name} on subsystem {subsystem}",
        prepare=checks.kmip_endpoint),
    "del_kmip_server_endpoint": Action(
        "Remove an address of a key server", "del_kmip_server_endpoints",
        [*KMIP_ENDPOINT, switch("--force", "even the last one that encrypted namespaces have")],
        "Deleting endpoint, with address {endpoint}, from KMIP server {server_name} on subsystem {subsystem}",
        prepare=checks.kmip_endpoint),
    "list_kmip_server_endpoints": Action(
        "List the addresses of key servers", "list_kmip_server_endpoints",
        [SUBSYSTEM_OR_ALL, Flag("--server-name -s", "only this server")], views.kmip_endpoints),
}

LISTENERS = {
    "add": Action("Listen on one gateway's address", "create_listener", [
        *LISTENER,
        Flag("--host-name -t", "the gateway's host name", type=values.host_name, required=True),
        Flag("--trsvcid -s", "the port (default 4420, or 4421 with --secure)", type=values.port),
        switch("--secure", "need TLS"),
        switch("--verify-host-name -y", "fail unless that is the gateway being called"),
        switch("--force", "allow secure and plain listeners side by side"),
    ], "Adding {subsystem} listener at {endpoint}", prepare=checks.listener,
        hints={errno.EADDRNOTAVAIL: "give an address of that gateway's host, or 0.0.0.0 for all of them."}),
    "del": Action("Stop listening", "delete_listener", [
        *LISTENER,
        Flag("--host-name -t", "the gateway's host name, or * for all", required=True),
        Flag("--trsvcid -s", "the port", type=values.port, required=True),
        switch("--force", "even with hosts connected, or for another gateway"),
    ], "Deleting listener {endpoint} from {subsystem} for {whose}", prepare=checks.listener,
        hints={errno.ENOENT: "`listener list` shows each host name, address and port."}),
    "list": Action("List the listeners of all gateways", "list_listeners", [SUBSYSTEM], views.listeners),
}

HOST_KEY = "DH-HMAC-CHAP key for host {host_nqn} on subsystem {subsystem}"
CONTROLLER_KEY = "DH-HMAC-CHAP key for controller of host {host_nqn} on subsystem {subsystem}"
HOST_ACCESS = {
    "add": Action("Admit hosts; * admits any", "add_host", [
        SUBSYSTEM, HOSTS,
        key("--psk -p", "the host's TLS key"),
        key("--dhchap-key -k", "the DH-HMAC-CHAP key that the host proves"),
        key("--dhchap-controller-key -c", "the key that the gateway proves to this host", "dhchap_ctrlr_key"),
    ], host_added, prepare=checks.new_hosts),
    "del": Action("Stop admitting hosts", "remove_host", [
        SUBSYSTEM, HOSTS,
        switch("--force", "even if a namespace names the host"),
        switch("--keep-connections -k", "leave its present connections open"),
    ], host_removed, prepare=checks.removed_hosts, hints={errno.ENOENT: "`host list` shows who is admitted."}),
    "list": Action("List the admitted hosts", "list_hosts", [SUBSYSTEM], views.hosts),
    "change_key": Action("Set the key that a host proves", "change_host_key",
                         [*HOST, key("--dhchap-key -k", "the new key", required=True)],
                         f"Changing {HOST_KEY}", {"dhchap_ctrlr_key": KEEP_KEY}, checks.one_host),
    "del_key": Action("Remove the key that a host proves", "change_host_key", HOST,
                      f"Deleting {HOST_KEY}", {"dhchap_ctrlr_key": KEEP_KEY}, checks.one_host),
    "change_controller_key": Action("Set the key that the gateway proves to a host", "change_host_key",
                                    [*HOST, key("--dhchap-controller-key -c", "the new key", "dhchap_ctrlr_key", True)],
                                    f"Changing {CONTROLLER_KEY}", {"dhchap_key": KEEP_KEY}, checks.one_host),
    "del_controller_key": Action("Remove the key that the gateway proves to a host", "change_host_key", HOST,
                                 f"Deleting {CONTROLLER_KEY}", {"dhchap_key": KEEP_KEY}, checks.one_host),
}

CONNECTIONS = {
    "list": Action("List the group's connections", "list_connections", [SUBSYSTEM_OR_ALL, LOCAL], views.connections,
                   gather=whole_group(merging.connections)),
    "list_refused": Action("List the hosts that were refused lately, and why", "list_refused_hosts", [LOCAL],
                           views.refused_hosts, gather=whole_group(merging.refused_hosts)),
    "get_io_statistics": Action("Show a host's latency by I/O size", "get_connection_io_statistics", [*HOST, LOCAL],
                                views.connection_statistics, {"reset": False}, checks.one_host,
                                gather=whole_group(merging.connection_statistics)),
    "reset_io_statistics": Action("Start a host's statistics afresh", "get_connection_io_statistics", [*HOST, LOCAL],
                                  "Resetting host's {host_nqn} in {subsystem} IO statistics", {"reset": True},
                                  checks.one_host, gather=whole_group(merging.connection_statistics)),
}

NAMESPACES = {
    "add": Action("Export an RBD image", "namespace_add", [
        SUBSYSTEM,
        Flag("--rbd-pool -p", "the image's pool", "rbd_pool_name", required=True),
        Flag("--rbd-image -i", "the image's name, or IMAGE@SNAPSHOT with --read-only", "rbd_image_name", required=True),
        Flag("--rados-namespace -r", "the image's RADOS namespace", "rados_namespace_name"),
        switch("--rbd-create-image -c", "create the image; needs --size", "create_image"),
        Flag("--size", "the new image's size, such as 20G; a bare number is MiB", type=values.size),
        Flag("--rbd-data-pool -d", "an erasure-coded pool for the new image's data", "rbd_data_pool_name"),
        Flag("--nsid", "the namespace's ID (default: the lowest free)", type=values.nsid),
        Flag("--uuid -u", "the UUID that hosts see (default: random)"),
        Flag("--block-size -s", "bytes to a block (default 512)", type=values.positive, default=512),
        Flag("--load-balancing-group -l", "default: the least loaded", "anagrpid", type=values.natural, default=0),
        Flag("--location", "the site whose gateways should serve it"),
        switch("--force", "even if the image is exported already"),
        switch("--no-auto-visible", "show it only to the hosts given to `namespace add_host`"),
        switch("--rbd-trash-image-on-delete", "remove the new image when the namespace is deleted", "trash_image"),
        switch("--disable-auto-resize", "do not follow the image's growth"),
        switch("--read-only", "refuse writes"),
        choice("--encryption-format -f", "the image's format, then its parents'", "luks1 luks2", nargs="+"),
        choice("--encryption-algorithm -g", "the new image's cipher", "aes128 aes256"),
        Flag("--key-id", "the KMIP ID of each format's passphrase", nargs="+"),
    ], "Adding namespace {reply.nsid} to {subsystem}", prepare=checks.new_namespace, timeout_sec=LONG_TIMEOUT_SEC,
        hints=dict.fromkeys((errno.ENOENT, errno.ENODEV),
                            "`subsystem list` shows each NQN; --rbd-create-image with --size makes a new image.")),
    "del": Action("Stop exporting an image", "namespace_delete", [*NAMESPACE, I_AM_SURE],
                  deletion("Deleting namespace {nsid} from {subsystem}"), timeout_sec=LONG_TIMEOUT_SEC),
    "list": Action("List namespaces", "list_namespaces", [*NAMESPACE_FILTER, *IMAGE_FILTER], views.namespaces,
                   narrow=volumes.by_image),
    "list_usage": Action("Show how much of each image is allocated", "list_usage",
                         [SUBSYSTEM_FILTER, Flag("--nsid", "only this ID", type=values.nsid), *IMAGE_FILTER],
                         volumes.usage, narrow=volumes.by_image),
    "list_hosts": Action("Show who sees each namespace", "list_namespaces", NAMESPACE_FILTER, views.namespace_hosts),
    "list_locations": Action("Count namespaces by group and location", "list_namespaces", NAMESPACE_FILTER,
                             views.namespace_locations),
    "list_data_paths": Action("Show which namespaces take the direct path, and why others do not", "list_data_paths",
                              [SUBSYSTEM_FILTER], views.data_paths),
    "get_io_stats": Action("Show the I/O counters, summed over the group", "list_namespaces_io_stats",
                           [SUBSYSTEM_FILTER, Flag("--nsid", "only this ID", type=values.natural), LOCAL],
                           views.namespace_statistics, gather=whole_group(merging.namespace_statistics)),
    "resize": Action("Grow a namespace and its image", "namespace_resize",
                     [*NAMESPACE, Flag("--size", "the new size, such as 20G", type=values.size, required=True)],
                     f"Resizing {IN_SUBSYSTEM} to {{shown_size}}", prepare=checks.resize,
                     timeout_sec=LONG_TIMEOUT_SEC),
    "rollback": Action("Put a namespace's data back as it was at a snapshot; hosts keep the disk", flags=[
        *NAMESPACE, Flag("--snapshot", "the snapshot's name", type=values.name, required=True, metavar="NAME"),
        switch("--force", "even while hosts are writing"),
    ], custom=special.lazy("procedures", "rollback")),
    "migrate": Action("Move a namespace's image to another pool while hosts use it", flags=[
        *NAMESPACE, Flag("--rbd-pool -p", "the new pool", required=True),
        Flag("--rbd-data-pool -d", "an erasure-coded pool for its data"),
        Flag("--rbd-image -i", "a new name for the image; needed within one pool"),
    ], custom=special.lazy("procedures", "migrate")),
    "refresh_size": Action("Adopt the image's present size", "namespace_resize", NAMESPACE,
                           f"Refreshing size for {IN_SUBSYSTEM} "),
    "set_qos": Action("Limit IOPS or bandwidth", "namespace_set_qos_limits", [
        *NAMESPACE, *LIMITS, switch("--force", "even if the image has RBD's own limits"),
    ], f"Setting QOS limits of {IN_SUBSYSTEM}", prepare=checks.qos),
    "add_host": Action("Show a masked namespace to hosts", "namespace_add_host",
                       [*NAMESPACE, HOSTS, switch("--force", "even if the subsystem does not admit them")],
                       "Adding host {host_nqn} to namespace {nsid} on {subsystem}"),
    "del_host": Action("Hide a masked namespace from hosts", "namespace_delete_host", [*NAMESPACE, HOSTS],
                       "Deleting host {host_nqn} from namespace {nsid} on {subsystem}"),
    "change_visibility": Action("Mask or unmask a namespace", "namespace_change_visibility", [
        *NAMESPACE, setting("--auto-visible", "whether every admitted host sees it"),
        switch("--force", "even with hosts connected or added to it"),
    ], f'Changing visibility of {IN_SUBSYSTEM} to "visible to {{audience}} hosts"', prepare=checks.visibility),
    "change_load_balancing_group": Action(
        "Move a namespace to another gateway's group", "namespace_change_load_balancing_group",
        [*NAMESPACE, Flag("--load-balancing-group -l", "as `status` shows", "anagrpid", type=values.positive,
                          required=True)],
        f"Changing load balancing group of {IN_SUBSYSTEM} to {{anagrpid}}"),
    "unpin": Action("Let the balancer move a namespace again", "namespace_unpin", NAMESPACE,
                    f"Unpinning {IN_SUBSYSTEM}"),
    "change_location": Action("Move a namespace to another site", "namespace_change_location",
                              [*NAMESPACE, Flag("--location", "the site (default: none)", default="")],
                              f'Setting location for {IN_SUBSYSTEM} to "{{location}}"'),
    "set_rbd_trash_image": Action(
        "Choose whether deleting a namespace removes its image", "namespace_set_rbd_trash_image",
        [*NAMESPACE, setting("--rbd-trash-image-on-delete", "whether it does", "trash_image")],
        f'Setting RBD trash image flag for {IN_SUBSYSTEM} to "{{negation}}trash on namespace deletion"',
        prepare=checks.trash_image),
    "set_auto_resize": Action(
        "Choose whether a namespace follows its image's growth", "namespace_set_auto_resize",
        [*NAMESPACE, setting("--auto-resize-enabled", "whether it does", "auto_resize")],
        f'Setting auto resize flag for {IN_SUBSYSTEM} to "{{negation}}auto resize namespace"',
        prepare=checks.auto_resize),
}

COMMANDS: dict[str, Command | Action] = {
    "status": Action("Show the group, and everything that is unhealthy", "get_status", [], health.status),
    "health": Action("Exit with 0 if all is well, 1 after a warning, and 2 if hosts' I/O suffers", flags=[
        Flag("--ignore", "kinds of problem to leave out, such as throttled", nargs="+", default=[], metavar="KIND"),
    ], custom=health.run),
    "doctor": Action("Say what limits the gateway under its present load", "diagnose", [], health.doctor),
    "top": Action("Watch IOPS, throughput, latency and commands in flight", flags=[
        SUBSYSTEM_OR_ALL,
        Flag("--interval -i", "seconds between samples (default 1)", type=values.integer(1, 3600), default=1),
        Flag("--count -c", "stop after this many samples (default: 1 in a pipe, else never)", type=values.positive),
        choice("--sort -s", "the order (default iops)", "iops throughput latency age", default="iops"),
        choice("--by -b", "what to group commands in flight by", "namespace host osd", default="namespace"),
    ], custom=special.lazy("top", "run")),
    "events": Action("Show the group's history: changes, failovers, fences and target exits", flags=[
        Flag("--count -c", "how many of the latest (default 50)", type=values.integer(1, 10_000)),
        switch("--follow -f", "go on to show new ones"),
    ], custom=special.lazy("history", "run")),
    "support-bundle": Action("Gather what a bug report needs from every gateway, without secrets",
                             flags=[Flag("--file -f", "the archive to make (default: one named by the time)")],
                             custom=special.lazy("bundle", "run"), timeout_sec=10),
    "export": Action("Print the configuration as YAML", custom=special.lazy("document", "export")),
    "apply": Action("Bring the configuration in line with a YAML file", flags=[
        Flag("--file -f", "the file, or - for standard input", required=True),
        switch("--dry-run", "only show what would change"),
        switch("--prune", "also delete everything that the file does not name"),
        switch("--rekey", "send the file's DH-HMAC-CHAP keys even where a key is set"),
        switch("--take-over", "export images that a former gateway group has marked, under the same UUIDs"),
        switch("--create-blank-images", "create a missing image even where the file gives the namespace's UUID"),
        switch("--allow-unadmitted-hosts", "let a namespace's mask name hosts that its subsystem does not admit"),
        I_AM_SURE,
    ], custom=special.lazy("apply", "run"), timeout_sec=LONG_TIMEOUT_SEC),
    "subsystem": Command("Subsystems, their networks and key servers", SUBSYSTEMS),
    "namespace": Command("The images that subsystems export", NAMESPACES, ("ns",)),
    "listener": Command("The addresses that hosts connect to", LISTENERS),
    "host": Command("Who may connect, and with which keys", HOST_ACCESS),
    "connection": Command("Who is connected", CONNECTIONS),
    "gateway": Command("The gateway that is called", GATEWAY, ("gw",)),
    "spdk_log_level": Command("The target's logging", SPDK_LOG_LEVEL),
    "nic": Command("A SmartNIC's disks; call its agent, not a gateway", nic.ACTIONS),
    "get_subsystems": Action("Print what the gateway reports to Ceph's monitor", custom=special.get_subsystems),
    "version": Action("Show this program's version", custom=special.version),
    "completion": Action("Print a completion script", custom=special.completion,
                         flags=[choice("--shell -s", "default bash", "bash zsh tcsh", default="bash")]),
}
