// Sends the Ceph monitor the beacons that arrive on standard input, which librados has no call for.
// usage: nvmeof-beacon CEPH_CONF USER_ID GATEWAY POOL GROUP
//
// A beacon is a run of NUL-terminated fields: "created" or "available", the group's epoch, a count, and that many
// entries of four fields each, sorted by subsystem: a listener (subsystem, family, address, port), or namespaces
// (subsystem, "namespaces", ANA group, count). It names no Ceph client, so the monitor never blocklists anything
// because of it.
#include <iostream>
#include <limits>

#include <rados/librados.h>

#include "common/async/context_pool.h"
#include "common/common_init.h"
#include "global/global_context.h"
#include "messages/MNVMeofGwBeacon.h"
#include "mon/MonClient.h"
#include "msg/Messenger.h"

namespace
{

constexpr double AUTHENTICATION_TIMEOUT_SEC = 30;

// The monitor answers with its own plan for the ANA groups, which the gateways do not follow.
struct Discarder final : Dispatcher {
    using Dispatcher::Dispatcher;

    bool ms_dispatch(Message *message) override
    {
        message->put();
        return true;
    }

    bool ms_handle_reset(Connection *) override
    {
        return false;
    }

    void ms_handle_remote_reset(Connection *) override
    {
    }

    bool ms_handle_refused(Connection *) override
    {
        return false;
    }
};

// Ceph's threads are still running, so no destructor may.
[[noreturn]] void leave(int status)
{
    _exit(status);
}

void check(int rc, const char *action)
{
    if (rc < 0) {
        std::cerr << "nvmeof-beacon: cannot " << action << ": " << strerror(-rc) << std::endl;
        leave(1);
    }
}

std::string read_field()
{
    std::string field;

    if (!std::getline(std::cin, field, '\0') || std::cin.eof())
        leave(0);
    return field;
}

BeaconSubsystems read_subsystems()
{
    BeaconSubsystems subsystems;

    for (auto left = std::stoul(read_field()); left; left--) {
        std::string nqn = read_field();

        if (subsystems.empty() || subsystems.back().nqn != nqn)
            subsystems.emplace_back().nqn = nqn;
        BeaconSubsystem &subsystem = subsystems.back();
        std::string kind = read_field();

        if (kind == "namespaces") {
            BeaconNamespace each = {static_cast<NvmeAnaGrpId>(std::stoul(read_field())), ""};

            subsystem.namespaces.insert(subsystem.namespaces.end(), std::stoul(read_field()), each);
        } else {
            subsystem.listeners.push_back({kind, read_field(), read_field()});
        }
    }
    return subsystems;
}

CephContext *configure(const char *config_file, const char *user_id)
{
    rados_t rados;

    check(rados_create(&rados, user_id), "create a Ceph client");
    check(rados_conf_read_file(rados, config_file), "read Ceph's configuration");
    rados_conf_set(rados, "admin_socket", "");
    rados_conf_set(rados, "ms_async_op_threads", "1");
    auto *context = static_cast<CephContext *>(rados_cct(rados));

    g_ceph_context = context; // the beacon's encoder logs through it
    common_init_finish(context);
    return context;
}

} // namespace

int main(int argc, char **argv)
{
    if (argc != 6) {
        std::cerr << "usage: nvmeof-beacon CEPH_CONF USER_ID GATEWAY POOL GROUP" << std::endl;
        return 2;
    }
    CephContext *context = configure(argv[1], argv[2]);
    ceph::async::io_context_pool callbacks(1);
    MonClient monitors(context, callbacks);
    Discarder discarder(context);

    check(monitors.build_initial_monmap(), "find the monitors");
    Messenger *messenger = Messenger::create_client_messenger(context, "beacon");

    check(messenger ? 0 : -EINVAL, "create a messenger");
    messenger->set_default_policy(Messenger::Policy::lossy_client(0));
    monitors.set_messenger(messenger);
    messenger->add_dispatcher_tail(&discarder);
    messenger->start();
    monitors.set_want_keys(CEPH_ENTITY_TYPE_MON);
    check(monitors.init(), "start the monitor client");
    check(monitors.authenticate(AUTHENTICATION_TIMEOUT_SEC), "authenticate");
    messenger->set_myname(entity_name_t::CLIENT(monitors.get_global_id()));

    // The monitor would wait for this epoch before it showed a group as taken over.
    constexpr epoch_t any_osd_epoch = std::numeric_limits<epoch_t>::max();

    for (;;) {
        auto state = read_field() == "created" ? gw_availability_t::GW_CREATED : gw_availability_t::GW_AVAILABLE;
        epoch_t epoch = std::stoul(read_field());
        BeaconSubsystems subsystems = read_subsystems();

        // A beacon that waited for a monitor would say nothing of the present.
        if (monitors.is_connected())
            monitors.send_mon_message(ceph::make_message<MNVMeofGwBeacon>(argv[3], argv[4], argv[5], subsystems, state,
                                                                          any_osd_epoch, epoch));
    }
}
