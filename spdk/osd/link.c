#include "osd/link.h"

#include "spdk/stdinc.h"
#include "spdk/util.h"

#include "msgr/crc.h"

/* An OSD sends at most osd_map_message_max_bytes of maps at once, 10 MiB by default, unless one map is larger. */
#define MAX_MAPS_BYTES (256 * 1024 * 1024)

_Static_assert(OSD_MAX_FRONT_BYTES <= MSGR_SCRATCH_BYTES, "a front is encoded in the scratch buffer");

static struct osd_link *link_of(struct msgr_connection *connection)
{
    return SPDK_CONTAINEROF(connection, struct osd_link, connection);
}

static bool next_message(struct msgr_connection *connection, uint64_t sequence, struct msgr_message *message,
                         uint8_t *room)
{
    struct osd_link *link = link_of(connection);
    struct osd_request *request = TAILQ_FIRST(&link->unsealed);

    if (!request)
        return false;
    *message = osd_encode_call(room, connection->identity, &request->call, &request->envelope);
    message->may_lend = !request->loans;
    request->sequence = sequence;
    TAILQ_REMOVE(&link->unsealed, request, entry);
    TAILQ_INSERT_TAIL(&link->sealed, request, entry);
    LIST_INSERT_HEAD(&link->workspace->awaited[request->envelope.tid % REQUEST_BUCKETS], request, bucket_entry);
    return true;
}

static bool was_sent(const struct osd_request *request)
{
    return request->sequence <= request->link->connection.sent_sequence;
}

static void stop_awaiting(struct osd_request *request)
{
    LIST_REMOVE(request, bucket_entry);
    if (!request->loans) {
        request->loans = msgr_take_loans(&request->link->connection, request->sequence);
        request->lent_sequence = request->sequence;
    }
}

bool osd_request_reclaim_data(struct osd_request *request)
{
    if (!request->loans)
        return true;
    loans_collect(request->loans);
    if (loans_cover(request->loans, request->lent_sequence))
        return false;
    loans_put(request->loans);
    request->loans = NULL;
    return true;
}

static struct osd_request *find_request(struct osd_link *link, uint64_t tid)
{
    struct osd_request *request;

    LIST_FOREACH (request, &link->workspace->awaited[tid % REQUEST_BUCKETS], bucket_entry) {
        if (request->envelope.tid == tid && request->link == link && was_sent(request))
            break;
    }
    return request;
}

static enum reason begin_message(struct msgr_connection *connection, const struct msgr_header *header,
                                 const uint32_t lengths[SEGMENT_COUNT], struct span sinks[SEGMENT_COUNT])
{
    struct osd_link *link = link_of(connection);

    if (header->type == MESSAGE_OSD_OP_REPLY) {
        link->answering = find_request(link, header->tid);
        if (link->answering && link->answering->call.access == OSD_READS)
            sinks[SEGMENT_DATA] = link->answering->call.data;
    } else if (header->type == MESSAGE_OSD_MAP) {
        uint32_t length = lengths[SEGMENT_FRONT];

        if (length == 0 || length > MAX_MAPS_BYTES)
            return REASON_BAD_MESSAGE;
        /* An OSD sends each map once on a connection, so we cannot just drop it. */
        link->maps = (struct iovec){malloc(length), length};
        if (!link->maps.iov_base)
            return REASON_NO_BUFFER;
        sinks[SEGMENT_FRONT] = (struct span){&link->maps, 0, length};
    }
    return REASON_NONE;
}

static int conclude_read(const struct frame_stream *stream, struct osd_request *request)
{
    const struct frame_decoder *decoder = &stream->decoder;

    if (decoder->lengths[SEGMENT_DATA] > request->call.data.length)
        return -EPROTO;
    span_zero(decoder->sinks[SEGMENT_DATA]); /* an object ends at its last written byte */
    request->has_read_crc = stream->codec == &CRC_CODEC && decoder->lengths[SEGMENT_DATA] == request->call.data.length;
    request->read_crc = stream->crcs[SEGMENT_DATA];
    return 0;
}

static enum reason end_reply(struct osd_link *link, struct osd_request *request, struct reader front)
{
    struct osd_reply reply;

    if (!osd_decode_reply(front, &reply) || reply.attempt != request->envelope.attempt)
        return REASON_BAD_MESSAGE;
    if (reply.redirected)
        request->result = -EAGAIN;
    else if (reply.result < 0)
        request->result = reply.result;
    else if (request->call.access == OSD_READS)
        request->result = conclude_read(&link->connection.stream, request);
    else if (reply.committed)
        request->result = 0;
    else
        return REASON_BAD_MESSAGE;
    stop_awaiting(request);
    TAILQ_REMOVE(&link->sealed, request, entry);
    TAILQ_INSERT_TAIL(&link->workspace->answered, request, entry);
    return REASON_NONE;
}

/*
 * During a backoff the OSD drops the requests for one PG or object. Starting afresh when it is lifted sends them again,
 * and clears the backoff from the OSD's memory as an acknowledgement would.
 */
static enum reason end_backoff(struct reader front)
{
    bool lifted;

    if (!osd_decode_backoff(front, &lifted))
        return REASON_BAD_MESSAGE;
    return lifted ? REASON_BACKOFF : REASON_NONE;
}

static enum reason end_message(struct msgr_connection *connection, const struct msgr_header *header,
                               struct reader front)
{
    struct osd_link *link = link_of(connection);
    struct osd_request *request = link->answering;

    link->answering = NULL;
    if (request)
        return end_reply(link, request, front);
    if (header->type == MESSAGE_OSD_BACKOFF)
        return end_backoff(front);
    if (header->type == MESSAGE_OSD_MAP) {
        ceph_session_take_maps(connection->identity->session, link->maps.iov_base, link->maps.iov_len, header->version);
        link->maps.iov_base = NULL;
    }
    return REASON_NONE;
}

static size_t expected_data(struct msgr_connection *connection)
{
    const struct osd_request *oldest = TAILQ_FIRST(&link_of(connection)->sealed);

    return oldest && oldest->call.access == OSD_READS ? oldest->call.data.length : 0;
}

static void stirred(struct msgr_connection *connection, uint32_t events)
{
    link_of(connection)->workspace->stirred(link_of(connection), events);
}

void osd_link_init(struct osd_link *link, struct osd_workspace *workspace, const struct msgr_identity *identity)
{
    static const struct msgr_owner OWNER = {next_message, begin_message, end_message, expected_data, stirred};

    *link = (struct osd_link){{&workspace->msgr, identity, &OWNER}, workspace};
    TAILQ_INIT(&link->unsealed);
    TAILQ_INIT(&link->sealed);
}

void osd_link_enqueue(struct osd_link *link, struct osd_request *request)
{
    assert(link->connection.state == CONNECTION_READY);
    request->link = link;
    TAILQ_INSERT_TAIL(&link->unsealed, request, entry);
}

void osd_link_close(struct osd_link *link, struct osd_request_list *orphans)
{
    struct osd_request *request;

    free(link->maps.iov_base);
    link->maps.iov_base = NULL;
    link->answering = NULL;
    TAILQ_FOREACH (request, &link->sealed, entry) {
        stop_awaiting(request);
        if (was_sent(request)) {
            request->exposed.osd = request->osd;
            request->exposed.epoch = request->envelope.epoch;
        }
    }
    msgr_close(&link->connection);
    TAILQ_CONCAT(orphans, &link->sealed, entry);
    TAILQ_CONCAT(orphans, &link->unsealed, entry);
}
