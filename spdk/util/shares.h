/*
 * Shares out one reactor's part of a scarce resource, so that holders who are stuck leave some for the others.
 *
 * The first quarter goes to whoever asks. Beyond it, what a request takes is charged to its accounts, and it is let in
 * only while more is free than those hold. So the more an account holds, the sooner it must wait, and all of one kind
 * never get everything. Requests with the same accounts wait in one line, and lines take turns.
 */
#pragma once

#include "spdk/stdinc.h"
#include "spdk/queue.h"

#define SHARE_BUCKETS 256

enum account_kind {
    ACCOUNT_NAMESPACE,
    ACCOUNT_HOST,
    ACCOUNT_OSD,
    ACCOUNT_POOL,
    ACCOUNT_KINDS
};

struct share_user {
    uint64_t accounts[ACCOUNT_KINDS]; /* any number that names each; 0 if it is not known */
    bool changes_data;                /* writes have accounts of their own, since they can be stuck alone */
    uint64_t namespace_limit;         /* it also waits while its namespace holds this much; 0 for no limit */
};

/* Starts zeroed, and is so again after share_return(). */
struct share {
    struct shares *shares;
    struct line *line; /* NULL if nobody is charged */
    uint32_t units, era;
    bool waits;
    void (*granted)(struct share *share);
    TAILQ_ENTRY(share) entry;
};

struct shares {
    uint64_t budget, largest, used;
    uint32_t era; /* what is taken and returned within one cannot help anybody who waits */
    bool review_due;
    TAILQ_HEAD(, line) waiting;
    TAILQ_HEAD(, share) granted; /* and not yet told */
    LIST_HEAD(, record) records[SHARE_BUCKETS];
};

/* No request counts for more than `largest`. */
void shares_init(struct shares *shares, uint64_t budget, uint64_t largest);

/* If this fails, the caller has to find out who is asking. */
static inline bool share_take_if_plenty(struct shares *shares, struct share *share, uint32_t units)
{
    if (shares->used + units > shares->budget / 4)
        return false;
    shares->used += units;
    share->shares = shares;
    share->units = units;
    share->era = shares->era;
    return true;
}

/* If it returns false, `granted` is called later, from a message to the calling SPDK thread. */
bool share_take(struct shares *shares, struct share *share, uint32_t units, const struct share_user *user,
                void (*granted)(struct share *share));

/* Gives back what was taken, or stops waiting for it. */
void share_return(struct share *share);

/* The requests that wait for a share of anything on the calling reactor. */
uint64_t shares_waiting_here(void);
