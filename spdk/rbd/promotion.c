#include "rbd/promotion.h"

#include "msgr/wire.h"
#include "rbd/fenced.h"
#include "rbd/generation.h"

#define NOTICE_TIMEOUT_MS 5000

struct look {
    struct rbd_image *image;
    char features[2 * sizeof(uint64_t)]; /* all of them, and the incompatible ones */
};

_Static_assert(sizeof(struct look) <= ENGINE_STATE_BYTES, "it is kept in the request");

static void answer(struct rbd_request *request, int result)
{
    request->result = result;
    rbd_request_send_home(request);
}

/* It does not matter whether the other watchers have answered. */
static void notice_sent(rados_completion_t completion, void *request)
{
    rados_aio_release(completion);
    answer(request, 0);
}

static void features_read(rados_completion_t completion, void *arg)
{
    struct rbd_request *request = arg;
    struct look *look = (struct look *)request->engine_state;
    struct reader features = {(uint8_t *)look->features, sizeof(look->features)};
    int rc = exit_if_fenced(rados_aio_get_return_value(completion));

    rados_aio_release(completion);
    if (rc < 0 || get_u64(&features) & RBD_FEATURE_NON_PRIMARY)
        return answer(request, -EROFS);
    /* An empty notice says that the header has changed. */
    rados_aio_create_completion2(request, notice_sent, &completion);
    rados_aio_notify(look->image->pool, look->image->header_object, completion, NULL, 0, NOTICE_TIMEOUT_MS, NULL, NULL);
}

void promotion_look(struct rbd_image *image, struct rbd_request *request)
{
    static const uint64_t SNAPSHOT = HEAD_OF_IMAGE;
    struct look *look = (struct look *)request->engine_state;
    rados_completion_t completion;

    *look = (struct look){image};
    rados_aio_create_completion2(request, features_read, &completion);
    rados_aio_exec(image->pool, image->header_object, completion, "rbd", "get_features", (const char *)&SNAPSHOT,
                   sizeof(SNAPSHOT), look->features, sizeof(look->features));
}
