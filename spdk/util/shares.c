#include "util/shares.h"

#include "spdk/thread.h"
#include "spdk/util.h"

/* In quarters. A pool or an OSD has many users, who together may have more than one of them. */
static const uint64_t WEIGHTS[ACCOUNT_KINDS] = {
    [ACCOUNT_NAMESPACE] = 4, [ACCOUNT_HOST] = 2, [ACCOUNT_OSD] = 2, [ACCOUNT_POOL] = 1};

/* An account or a line. Each lasts only while something refers to it. */
struct record {
    uint64_t key, references;
    LIST_ENTRY(record) entry;
};

struct account {
    struct record record;
    uint64_t held;
};

struct line {
    struct record record;
    struct account *accounts[ACCOUNT_KINDS];
    uint64_t namespace_limit;
    TAILQ_HEAD(, share) waiting;
    TAILQ_ENTRY(line) entry;
};

static __thread uint64_t t_waiting;

/* Two keys that collide, against all odds, only share an account. */
static uint64_t mix(uint64_t key, uint64_t more)
{
    key = (key ^ more) * UINT64_C(0x9e3779b97f4a7c15);
    return key ^ key >> 32;
}

static void *get_record(struct shares *shares, uint64_t key, size_t size)
{
    struct record *record;

    LIST_FOREACH (record, &shares->records[key % SHARE_BUCKETS], entry) {
        if (record->key == key)
            break;
    }
    if (!record && (record = calloc(1, size))) {
        record->key = key;
        LIST_INSERT_HEAD(&shares->records[key % SHARE_BUCKETS], record, entry);
    }
    if (record)
        record->references++;
    return record;
}

static void put_record(struct record *record)
{
    if (--record->references == 0) {
        LIST_REMOVE(record, entry);
        free(record);
    }
}

/* An account's key is even and a line's is odd, so that one is never taken for the other. */
static struct line *get_line(struct shares *shares, const struct share_user *user)
{
    uint64_t keys[ACCOUNT_KINDS], key = 0;

    for (int kind = 0; kind < ACCOUNT_KINDS; kind++) {
        keys[kind] = mix(mix(1 + 2 * kind + user->changes_data, 0), user->accounts[kind]);
        key = mix(key, keys[kind]);
    }
    struct line *line = get_record(shares, key | 1, sizeof(*line));
    if (!line)
        return NULL;
    line->namespace_limit = user->namespace_limit;
    if (line->record.references > 1)
        return line;
    TAILQ_INIT(&line->waiting);
    for (int kind = 0; kind < ACCOUNT_KINDS; kind++) {
        if (user->accounts[kind])
            line->accounts[kind] = get_record(shares, keys[kind] & ~UINT64_C(1), sizeof(struct account));
    }
    return line;
}

static void put_line(struct line *line)
{
    for (int kind = 0; line->record.references == 1 && kind < ACCOUNT_KINDS; kind++) {
        if (line->accounts[kind])
            put_record(&line->accounts[kind]->record);
    }
    put_record(&line->record);
}

/* The same for requests of any size, or small ones would keep large ones out. */
static bool has_room(const struct shares *shares, const struct line *line)
{
    const struct account *namespace = line->accounts[ACCOUNT_NAMESPACE];
    uint64_t quarters = 0;

    for (int kind = 0; kind < ACCOUNT_KINDS; kind++)
        quarters += line->accounts[kind] ? WEIGHTS[kind] * line->accounts[kind]->held : 0;
    if (line->namespace_limit && namespace && namespace->held >= line->namespace_limit)
        return false;
    return shares->used + quarters / 4 + shares->largest <= shares->budget;
}

static void charge(struct share *share, int64_t units)
{
    share->shares->used += units;
    share->era = share->shares->era;
    for (int kind = 0; share->line && kind < ACCOUNT_KINDS; kind++) {
        if (share->line->accounts[kind])
            share->line->accounts[kind]->held += units;
    }
}

static void join_line(struct share *share)
{
    if (TAILQ_EMPTY(&share->line->waiting)) {
        TAILQ_INSERT_TAIL(&share->shares->waiting, share->line, entry);
        share->shares->era++;
    }
    TAILQ_INSERT_TAIL(&share->line->waiting, share, entry);
    share->waits = true;
    t_waiting++;
}

static void leave_line(struct share *share)
{
    TAILQ_REMOVE(&share->line->waiting, share, entry);
    if (TAILQ_EMPTY(&share->line->waiting))
        TAILQ_REMOVE(&share->shares->waiting, share->line, entry);
    share->waits = false;
    t_waiting--;
}

/* A line that has been served goes to the back. A grant never makes room for a line that was passed over. */
static void review(void *arg)
{
    struct shares *shares = arg;
    struct line *line, *next;

    shares->review_due = false;
    for (line = TAILQ_FIRST(&shares->waiting); line; line = next) {
        struct share *share = TAILQ_FIRST(&line->waiting);

        next = TAILQ_NEXT(line, entry);
        if (!has_room(shares, line))
            continue;
        TAILQ_REMOVE(&shares->waiting, line, entry);
        TAILQ_INSERT_TAIL(&shares->waiting, line, entry);
        leave_line(share);
        charge(share, share->units);
        TAILQ_INSERT_TAIL(&shares->granted, share, entry);
        if (!next && !TAILQ_EMPTY(&line->waiting))
            next = line;
    }
    shares->era++;
    /* Afterwards, since a callback may take or return any share. */
    for (struct share *share; (share = TAILQ_FIRST(&shares->granted));) {
        TAILQ_REMOVE_CLEAR(&shares->granted, share, entry);
        share->granted(share);
    }
}

void shares_init(struct shares *shares, uint64_t budget, uint64_t largest)
{
    *shares = (struct shares){spdk_max(budget, largest), largest};
    TAILQ_INIT(&shares->waiting);
    TAILQ_INIT(&shares->granted);
}

bool share_take(struct shares *shares, struct share *share, uint32_t units, const struct share_user *user,
                void (*granted)(struct share *share))
{
    *share = (struct share){shares, get_line(shares, user), spdk_min(units, shares->largest), .granted = granted};
    if (share->line && (!TAILQ_EMPTY(&share->line->waiting) || !has_room(shares, share->line))) {
        join_line(share);
        return false;
    }
    charge(share, share->units);
    return true;
}

void share_return(struct share *share)
{
    struct shares *shares = share->shares;

    if (!shares)
        return;
    if (share->waits) {
        leave_line(share);
    } else {
        if (TAILQ_ENTRY_ENQUEUED(share, entry))
            TAILQ_REMOVE(&shares->granted, share, entry);
        if (!TAILQ_EMPTY(&shares->waiting) && share->era != shares->era && !shares->review_due) {
            shares->review_due = true;
            spdk_thread_send_msg(spdk_get_thread(), review, shares);
        }
        charge(share, -(int64_t)share->units);
    }
    if (share->line)
        put_line(share->line);
    *share = (struct share){0};
}

uint64_t shares_waiting_here(void)
{
    return t_waiting;
}
