#include "nvmf/copy.h"

#include "bdev/copy.h"
#include "nvmf/copy_descriptors.h"
#include "nvmf/path.h"
#include "nvmf/reservation.h"

#define ONCS_COPY_SINGLE_ATOMICITY (1 << 9)
/* In Host Behavior Support: CDFE, whose two lowest bits are ignored. */
#define ENABLED_FORMATS_AT 4
#define IGNORED_FORMATS 0x3

static atomic_bool g_enabled;

struct host_copy {
    struct copy copy;
    struct spdk_nvmf_request *req;
    struct spdk_uuid host;
    uint32_t block_size;
    enum copy_status refusal; /* of a source, after the copy has begun */
    struct copy_range ranges[];
};

static struct host_copy *host_copy_of(struct copy *copy)
{
    return SPDK_CONTAINEROF(copy, struct host_copy, copy);
}

static int answer(struct spdk_nvmf_request *req, enum copy_status status)
{
    req->rsp->nvme_cpl.status =
        (struct spdk_nvme_status){.sct = status >> 8, .sc = status & 0xff, .dnr = status != COPY_ANA_TRANSITION};
    return SPDK_NVMF_REQUEST_EXEC_STATUS_COMPLETE;
}

/* A namespace that is masked from the host is as good as absent. */
static enum copy_status find_bdev(const struct spdk_nvmf_request *req, uint32_t nsid, struct spdk_bdev **bdev)
{
    struct spdk_nvmf_ctrlr *ctrlr = req->qpair->ctrlr;

    if (nsid == 0 || nsid > ctrlr->subsys->max_nsid)
        return COPY_INVALID_NAMESPACE;
    if (!nvmf_ctrlr_get_ns(ctrlr, nsid))
        return COPY_INVALID_FIELD;
    *bdev = active_bdev(req->qpair, nsid);
    return *bdev ? COPY_SUCCESS : COPY_ANA_TRANSITION;
}

static enum copy_status describe(void *req, uint32_t nsid, struct namespace_shape *shape)
{
    struct spdk_bdev *bdev;
    enum copy_status status = find_bdev(req, nsid, &bdev);

    if (!status)
        *shape = (struct namespace_shape){bdev->blockcnt, bdev->blocklen};
    return status;
}

static struct rbd_bdev *find_source(struct copy *copy, uint32_t nsid)
{
    struct host_copy *own = host_copy_of(copy);
    struct spdk_bdev *bdev = NULL;

    /* Its host has gone, and the reads of others may be waiting for it. */
    if (!spdk_nvmf_qpair_is_active(own->req->qpair))
        return NULL;
    own->refusal = find_bdev(own->req, nsid, &bdev);
    if (bdev && bdev->blocklen != own->block_size)
        own->refusal = COPY_INCOMPATIBLE_NAMESPACE;
    return own->refusal ? NULL : rbd_bdev_of(bdev);
}

/* By the stored record, which has each change before any host learns of it, whichever gateway made it. */
static int check_reader(struct copy *copy, struct rbd_bdev *source)
{
    struct reservation_record record;
    int rc = reservations_load(source, &record, &(struct job){0});

    if (rc < 0 || reservations_let_read(&record, &host_copy_of(copy)->host))
        return rc;
    host_copy_of(copy)->refusal = COPY_RESERVATION_CONFLICT;
    return -ESOURCE;
}

/* Dword 0 stays 0, which promises the host none of the ranges. */
static void copy_done(struct copy *copy, struct spdk_bdev_io *bdev_io)
{
    struct host_copy *own = host_copy_of(copy);
    struct spdk_nvme_cpl *completion = &own->req->rsp->nvme_cpl;
    int type, code;

    spdk_bdev_io_get_nvme_status(bdev_io, &(uint32_t){0}, &type, &code);
    completion->status = (struct spdk_nvme_status){.sct = type, .sc = code};
    if (own->refusal)
        answer(own->req, own->refusal);
    spdk_nvmf_request_complete(own->req);
    spdk_bdev_free_io(bdev_io);
    free(own);
}

static enum copy_status parse(struct spdk_nvmf_request *req, const struct spdk_bdev *bdev, struct copy_plan *plan)
{
    const struct spdk_nvme_cmd *cmd = &req->cmd->nvme_cmd;
    uint8_t descriptors[COPY_MOST_RANGES * COPY_DESCRIPTOR_BYTES];
    struct copy_command command = {
        .nsid = cmd->nsid,
        .format = cmd->cdw12_bits.copy.df,
        .count = cmd->cdw12_bits.copy.nr + 1,
        .lba = (uint64_t)cmd->cdw11 << 32 | cmd->cdw10,
        .destination = {bdev->blockcnt, bdev->blocklen},
        .descriptors = descriptors,
        .length = req->length,
        .describe = describe,
        .context = req,
    };

    spdk_nvmf_request_copy_to_buf(req, descriptors, sizeof(descriptors));
    return copy_parse(&command, plan);
}

/* One piece is read whole before it is written, so it may overlap its source. */
static bool is_one_piece(struct spdk_nvmf_request *req, const struct spdk_bdev *bdev)
{
    const union spdk_nvme_cmd_cdw12 *dword = &req->cmd->nvme_cmd.cdw12_bits;
    struct spdk_nvme_scc_source_range range = {0};

    spdk_nvmf_request_copy_to_buf(req, &range, sizeof(range));
    return dword->copy.df == COPY_FORMAT_PLAIN && dword->copy.nr == 0 && range.nlb < bdev->max_copy;
}

/* The linker puts ours in the place of SPDK's, which is called once the destination's reservations have been checked.
 */
typeof(nvmf_bdev_ctrlr_copy_cmd) __real_nvmf_bdev_ctrlr_copy_cmd, __wrap_nvmf_bdev_ctrlr_copy_cmd;

int __wrap_nvmf_bdev_ctrlr_copy_cmd(struct spdk_bdev *bdev, struct spdk_bdev_desc *desc,
                                    struct spdk_io_channel *channel, struct spdk_nvmf_request *req)
{
    if (!g_enabled || is_one_piece(req, bdev))
        return __real_nvmf_bdev_ctrlr_copy_cmd(bdev, desc, channel, req);
    size_t ranges = req->cmd->nvme_cmd.cdw12_bits.copy.nr + 1;
    struct host_copy *own = malloc(sizeof(*own) + ranges * sizeof(own->ranges[0]));
    if (!own)
        return answer(req, COPY_ANA_TRANSITION);
    *own = (struct host_copy){
        .copy = {{.ranges = own->ranges}, find_source, check_reader, copy_done},
        .req = req,
        .host = req->qpair->ctrlr->hostid,
        .block_size = bdev->blocklen,
    };
    enum copy_status status = parse(req, bdev, &own->copy.plan);
    int rc = status ? 0 : copy_submit(desc, channel, &own->copy);
    if (!status && rc == 0)
        return SPDK_NVMF_REQUEST_EXEC_STATUS_ASYNCHRONOUS;
    free(own);
    return answer(req, status ?: rc == -ENOMEM ? COPY_ANA_TRANSITION : COPY_INVALID_FIELD);
}

void copy_describe_controller(struct spdk_nvme_ctrlr_data *data)
{
    uint16_t formats = 1 << COPY_FORMAT_PLAIN | 1 << COPY_FORMAT_WITH_NSID;

    if (g_enabled && data->oncs.nvmcpys) {
        data->oncs.raw |= ONCS_COPY_SINGLE_ATOMICITY;
        memcpy(&data->ocfs, &formats, sizeof(formats));
    }
}

void copy_describe_namespace(struct spdk_nvme_ns_data *data, uint32_t block_size)
{
    if (g_enabled) {
        data->mcl = copy_longest_blocks(block_size);
        data->mssrl = copy_longest_range_blocks(block_size);
        data->msrc = COPY_MOST_RANGES - 1;
    }
}

static bool is_about_formats(const struct spdk_nvmf_request *req)
{
    return g_enabled && path_of(req->qpair->ctrlr) && req->iovcnt == 1 &&
           req->iov[0].iov_len == sizeof(struct spdk_nvme_host_behavior);
}

int copy_get_host_behavior(struct spdk_nvmf_request *req)
{
    struct spdk_nvmf_ctrlr *ctrlr = req->qpair->ctrlr;
    struct spdk_nvme_host_behavior behavior = {.acre = ctrlr->acre_enabled, .lbafee = ctrlr->lbafee_enabled};

    if (!is_about_formats(req) || !path_of(ctrlr)->copy_formats)
        return LEAVE_TO_SPDK;
    ((uint8_t *)&behavior)[ENABLED_FORMATS_AT] = path_of(ctrlr)->copy_formats;
    return answer_with_data(req, &behavior, sizeof(behavior));
}

/* SPDK takes the field for a reserved one. Format 2 works without it too, as upstream's does. */
int copy_set_host_behavior(struct spdk_nvmf_request *req)
{
    if (!is_about_formats(req))
        return LEAVE_TO_SPDK;
    uint8_t *formats = (uint8_t *)req->iov[0].iov_base + ENABLED_FORMATS_AT;
    if (*formats & ~(IGNORED_FORMATS | 1 << COPY_FORMAT_WITH_NSID))
        return answer_invalid_field(req);
    path_of(req->qpair->ctrlr)->copy_formats = *formats & ~IGNORED_FORMATS;
    *formats = 0;
    return LEAVE_TO_SPDK;
}

static void rpc_enable_copy(struct spdk_jsonrpc_request *request, const struct spdk_json_val *params)
{
    g_enabled = true;
    spdk_jsonrpc_send_bool_response(request, true);
}
SPDK_RPC_REGISTER("gateway_enable_copy", rpc_enable_copy, SPDK_RPC_RUNTIME)
