/* Carries work from any thread to one SPDK thread, with no lock, no allocation and one wake-up per batch. */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/thread.h"

/* Embedded in whatever it is about. It may be posted again once its delivery has begun. */
struct letter {
    struct letter *next;
    void (*deliver)(struct letter *letter);
};

struct mailbox;

/* Both run on the thread that receives the letters. Close only when no letter is on its way. */
struct mailbox *mailbox_open(void);
void mailbox_close(struct mailbox *mailbox);

/* Letters from one thread are delivered in the order of posting. */
void mailbox_post(struct mailbox *mailbox, struct letter *letter);
