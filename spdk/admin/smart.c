#include "admin/smart.h"

#define NOMINAL_KELVIN 298
#define WARNING_KELVIN 343 /* as SPDK's WCTEMP says */
#define FREEZING_KELVIN 273
#define SPARE_THRESHOLD_PERCENT 10
#define DATA_UNIT_BYTES (1000 * 512)

/* Adds up the namespaces that the host sees. None can go meanwhile, since a pause waits for admin commands. */
struct tally {
    struct spdk_nvmf_request *req;
    uint32_t nsid;
    struct spdk_bdev_io_stat one;
    uint64_t bytes_read, bytes_written, reads, writes;
};

static int answer(const struct tally *tally)
{
    struct spdk_nvme_health_information_page page = {
        .temperature = NOMINAL_KELVIN,
        .available_spare = 100,
        .available_spare_threshold = SPARE_THRESHOLD_PERCENT,
        .data_units_read = {spdk_divide_round_up(tally->bytes_read, DATA_UNIT_BYTES)},
        .data_units_written = {spdk_divide_round_up(tally->bytes_written, DATA_UNIT_BYTES)},
        .host_read_commands = {tally->reads},
        .host_write_commands = {tally->writes},
    };
    uint64_t offset = log_offset(tally->req);

    return answer_with_data(tally->req, (char *)&page + offset, spdk_min(sizeof(page) - offset, log_bytes(tally->req)));
}

static void counted(struct spdk_bdev *bdev, struct spdk_bdev_io_stat *stat, void *arg, int rc);

static bool count_next(struct tally *tally)
{
    struct spdk_nvmf_ctrlr *ctrlr = tally->req->qpair->ctrlr;

    while (++tally->nsid <= ctrlr->subsys->max_nsid) {
        struct spdk_nvmf_ns *ns = nvmf_ctrlr_get_ns(ctrlr, tally->nsid);

        if (ns) {
            spdk_bdev_get_device_stat(ns->bdev, &tally->one, SPDK_BDEV_RESET_STAT_NONE, counted, tally);
            return true;
        }
    }
    return false;
}

static void counted(struct spdk_bdev *bdev, struct spdk_bdev_io_stat *stat, void *arg, int rc)
{
    struct tally *tally = arg;

    if (rc == 0) {
        tally->bytes_read += stat->bytes_read;
        tally->bytes_written += stat->bytes_written;
        tally->reads += stat->num_read_ops;
        tally->writes += stat->num_write_ops;
    }
    if (count_next(tally))
        return;
    answer(tally);
    spdk_nvmf_request_complete(tally->req);
    free(tally);
}

int smart_get_log_page(struct spdk_nvmf_request *req)
{
    uint64_t offset = log_offset(req);

    if (req->cmd->nvme_cmd.cdw10_bits.get_log_page.lid != SPDK_NVME_LOG_HEALTH_INFORMATION ||
        spdk_nvmf_subsystem_is_discovery(req->qpair->ctrlr->subsys))
        return LEAVE_TO_SPDK;
    if (offset >= sizeof(struct spdk_nvme_health_information_page) || offset % 4 != 0 || log_bytes(req) > req->length)
        return answer_invalid_field(req);
    struct tally *tally = calloc(1, sizeof(*tally));
    if (tally) {
        tally->req = req;
        if (count_next(tally))
            return SPDK_NVMF_REQUEST_EXEC_STATUS_ASYNCHRONOUS;
    }
    free(tally);
    return answer(&(struct tally){.req = req});
}

int smart_get_features(struct spdk_nvmf_request *req)
{
    const struct spdk_nvme_cmd *cmd = &req->cmd->nvme_cmd;
    union spdk_nvme_feat_temperature_threshold asked = cmd->cdw11_bits.feat_temp_threshold;

    if (cmd->cdw10_bits.get_features.fid != SPDK_NVME_FEAT_TEMPERATURE_THRESHOLD || asked.bits.tmpsel != 0 ||
        asked.bits.thsel > 1 || spdk_nvmf_subsystem_is_discovery(req->qpair->ctrlr->subsys))
        return LEAVE_TO_SPDK;
    req->rsp->nvme_cpl.cdw0 = asked.bits.thsel == 0 ? WARNING_KELVIN : FREEZING_KELVIN;
    return SPDK_NVMF_REQUEST_EXEC_STATUS_COMPLETE;
}
