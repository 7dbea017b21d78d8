/* Refuses the features and the forms of Get Log Page that Identify does not offer, but that SPDK would answer. */
#include "admin/smart.h"
#include "nvmf/copy.h"
#include "nvmf/queues.h"

#define LOG_OFFSET_IS_INDEX (1u << 23) /* in dword 14 */
#define ERROR_LOG_ENTRIES 128          /* as SPDK's ELPE says */
#define MANAGEMENT_EFFECTS_LOG_BYTES 4096

/* There is no volatile cache, and a fabric has no interrupts. */
static const uint8_t ABSENT_FEATURES[] = {
    SPDK_NVME_FEAT_VOLATILE_WRITE_CACHE,
    SPDK_NVME_FEAT_INTERRUPT_COALESCING,
    SPDK_NVME_FEAT_INTERRUPT_VECTOR_CONFIGURATION,
};

static bool is_absent(uint8_t feature)
{
    return memchr(ABSENT_FEATURES, feature, sizeof(ABSENT_FEATURES)) != NULL;
}

static int get_features(struct spdk_nvmf_request *req)
{
    const union spdk_nvme_cmd_cdw10 *dword = &req->cmd->nvme_cmd.cdw10_bits;

    /* ONCS offers only the current value, which SPDK would also give as the default or as the capabilities. */
    if (dword->get_features.sel != 0 || is_absent(dword->get_features.fid))
        return answer_invalid_field(req);
    if (dword->get_features.fid == SPDK_NVME_FEAT_HOST_BEHAVIOR_SUPPORT)
        return copy_get_host_behavior(req);
    return smart_get_features(req);
}

static int set_features(struct spdk_nvmf_request *req)
{
    uint8_t feature = req->cmd->nvme_cmd.cdw10_bits.set_features.fid;
    struct spdk_nvmf_ctrlr *ctrlr = req->qpair->ctrlr;
    union spdk_nvme_feat_number_of_queues asked = req->cmd->nvme_cmd.cdw11_bits.feat_num_of_queues;

    /* SPDK then answers with what the controller has. The counts start from 0. */
    if (feature == SPDK_NVME_FEAT_NUMBER_OF_QUEUES && spdk_bit_array_count_set(ctrlr->qpair_mask) == 1)
        queues_negotiate(ctrlr, spdk_max(asked.bits.nsqr, asked.bits.ncqr) + 1);
    if (feature == SPDK_NVME_FEAT_HOST_BEHAVIOR_SUPPORT)
        return copy_set_host_behavior(req);
    return is_absent(feature) ? answer_invalid_field(req) : LEAVE_TO_SPDK;
}

static int list_features(struct spdk_nvmf_request *req, uint64_t offset, uint64_t length)
{
    struct spdk_nvme_feature_ids_effects_log_page page;

    if (offset >= sizeof(page) || offset % 4 != 0 || length > req->length)
        return answer_invalid_field(req);
    spdk_nvmf_get_feature_ids_effects_log_page(req->qpair->ctrlr, &page);
    for (size_t i = 0; i < sizeof(ABSENT_FEATURES); i++)
        memset(&page.fis[ABSENT_FEATURES[i]], 0, sizeof(page.fis[0]));
    return answer_with_data(req, (char *)&page + offset, spdk_min(sizeof(page) - offset, length));
}

/* SPDK answers these logs with zeros at any offset, and checks the offset in the others itself. */
static uint64_t blank_log_bytes(uint8_t log)
{
    switch (log) {
    case SPDK_NVME_LOG_ERROR:
        return ERROR_LOG_ENTRIES * sizeof(struct spdk_nvme_error_information_entry);
    case SPDK_NVME_LOG_NVME_MI_COMMANDS_EFFECTS:
        return MANAGEMENT_EFFECTS_LOG_BYTES;
    default:
        return UINT64_MAX;
    }
}

static int get_log_page(struct spdk_nvmf_request *req)
{
    const struct spdk_nvme_cmd *cmd = &req->cmd->nvme_cmd;
    uint8_t log = cmd->cdw10_bits.get_log_page.lid;
    uint64_t offset = log_offset(req);

    if (cmd->cdw14 & LOG_OFFSET_IS_INDEX || offset >= blank_log_bytes(log))
        return answer_invalid_field(req);
    return log == SPDK_NVME_LOG_FEATURE_IDS_EFFECTS ? list_features(req, offset, log_bytes(req))
                                                    : smart_get_log_page(req);
}

static __attribute__((constructor)) void install(void)
{
    spdk_nvmf_set_custom_admin_cmd_hdlr(SPDK_NVME_OPC_GET_FEATURES, get_features);
    spdk_nvmf_set_custom_admin_cmd_hdlr(SPDK_NVME_OPC_SET_FEATURES, set_features);
    spdk_nvmf_set_custom_admin_cmd_hdlr(SPDK_NVME_OPC_GET_LOG_PAGE, get_log_page);
}
