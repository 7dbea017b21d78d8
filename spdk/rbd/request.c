#include "rbd/request.h"

#include "spdk/util.h"

static void arrive(struct letter *letter)
{
    struct rbd_request *request = SPDK_CONTAINEROF(letter, struct rbd_request, letter);

    request->done(request);
}

void rbd_request_send_home(struct rbd_request *request)
{
    request->letter.deliver = arrive;
    mailbox_post(request->home, &request->letter);
}
