/* Stands in for cephx in the programs that test this folder with no cluster: accepts anything, signs with zeros. */
#include "direct/handshake.h"

#include <stdlib.h>

struct ceph_authorizer *ceph_authorizer_create(struct ceph_session *session)
{
    return malloc(1);
}

void ceph_authorizer_destroy(struct ceph_authorizer *authorizer)
{
    free(authorizer);
}

uint32_t ceph_authorizer_method(const struct ceph_authorizer *authorizer)
{
    return 2;
}

const void *ceph_authorizer_payload(struct ceph_authorizer *authorizer, uint32_t *length)
{
    static const uint8_t PAYLOAD[300];

    *length = sizeof(PAYLOAD);
    return PAYLOAD;
}

bool ceph_authorizer_answer_challenge(struct ceph_authorizer *authorizer, const void *challenge, uint32_t length)
{
    return ceph_authorizer_verify_reply(authorizer, challenge, length);
}

bool ceph_authorizer_verify_reply(struct ceph_authorizer *authorizer, const void *reply, uint32_t length)
{
    if (length > FRAME_MAX_FIRST_BYTES || (length && !reply))
        abort();
    return true;
}

void ceph_authorizer_sign(struct ceph_authorizer *authorizer, const void *bytes, uint32_t length, uint8_t signature[32])
{
    memset(signature, 0, CEPH_SIGNATURE_BYTES);
}
