/* Shares, with SPDK's messages delivered by hand. */
#include "util/shares.h"

#include "spdk/thread.h"

#include "tests/test.h"

#define BUDGET 1000
#define LARGEST 8
#define REQUESTS 3000

struct request {
    struct share share;
    bool held;
};

static struct shares g_shares;
static struct request g_requests[REQUESTS];
static spdk_msg_fn g_message;
static unsigned g_messages;

struct spdk_thread *spdk_get_thread(void)
{
    return NULL;
}

int spdk_thread_send_msg(const struct spdk_thread *thread, spdk_msg_fn function, void *arg)
{
    assert_null(g_message);
    g_message = function;
    g_messages++;
    return 0;
}

static void deliver(void)
{
    spdk_msg_fn message = g_message;

    g_message = NULL;
    if (message)
        message(&g_shares);
}

static void granted(struct share *share)
{
    struct request *request = (struct request *)share;

    assert_false(request->held);
    request->held = true;
}

static bool take(struct request *request, uint32_t units, struct share_user user)
{
    request->held = share_take_if_plenty(&g_shares, &request->share, units) ||
                    share_take(&g_shares, &request->share, units, &user, granted);
    return request->held;
}

static void give_back(struct request *request)
{
    share_return(&request->share);
    request->held = false;
}

static int set_up(void **state)
{
    shares_init(&g_shares, BUDGET, LARGEST);
    g_messages = 0;
    return 0;
}

static int tear_down(void **state)
{
    for (int i = 0; i < REQUESTS; i++)
        give_back(&g_requests[i]);
    deliver();
    for (int i = 0; i < SHARE_BUCKETS; i++)
        assert_true(LIST_EMPTY(&g_shares.records[i]));
    return g_shares.used || shares_waiting_here();
}

static unsigned units_for_bystander(struct share_user user)
{
    unsigned units = 0;

    for (int i = REQUESTS - 1; take(&g_requests[i], LARGEST, user); i--)
        units += LARGEST;
    return units;
}

/* However many others they are divided among. */
TEST(stuck_requests_with_one_account_in_common_leave_room)
{
    for (int kind = 0; kind < ACCOUNT_KINDS; kind++) {
        for (uint64_t i = 0; i < REQUESTS / 2; i++) {
            struct share_user user = {{i + 10, i + 10, i + 10, i + 10}};

            user.accounts[kind] = 2;
            take(&g_requests[i], LARGEST, user);
        }
        assert_uint_in_range(units_for_bystander((struct share_user){{1, 1, 1, 1}}), BUDGET / 25, BUDGET);
        assert_int_equal(tear_down(state), 0);
    }
}

TEST(stuck_writes_leave_room_for_reads_of_the_same_namespace)
{
    for (int i = 0; i < REQUESTS / 2; i++)
        take(&g_requests[i], LARGEST, (struct share_user){{1, 1, 1, 1}, .changes_data = true});
    assert_uint_in_range(units_for_bystander((struct share_user){{1, 1, 1, 1}}), BUDGET / 8, BUDGET);
}

TEST(a_limited_namespace_holds_no_more_than_its_limit)
{
    struct share_user user = {{1, 1, 1, 1}, .namespace_limit = 3};

    for (int i = 0; i < 10; i++)
        g_requests[i].held = share_take(&g_shares, &g_requests[i].share, 1, &user, granted);
    assert_int_equal(g_shares.used, 3);
    give_back(&g_requests[0]);
    deliver();
    assert_true(g_requests[3].held && !g_requests[4].held);
}

TEST(a_bystander_does_not_make_the_stuck_lines_be_looked_at)
{
    for (int i = 1; i < REQUESTS; i++)
        take(&g_requests[i], LARGEST, (struct share_user){{2, 2, 2, 2}});
    for (int i = 0; i < 100; i++) {
        assert_true(take(&g_requests[0], 1, (struct share_user){{1, 1, 1, 1}}));
        give_back(&g_requests[0]);
        deliver();
    }
    assert_int_equal(g_messages, 0);
}

TEST(the_budget_holds_and_every_request_gets_its_turn)
{
    for (unsigned seed = 1; seed <= 20; seed++) {
        srandom(seed);
        for (int step = 0; step < 20000; step++) {
            struct request *request = &g_requests[below(50 * seed)];
            struct share_user user = {{1 + below(seed), below(3), below(4), 1 + below(2)}, below(2)};

            if (!request->share.shares)
                take(request, 1 + below(LARGEST), user);
            else if (request->held || below(20) == 0)
                give_back(request);
            if (below(10) == 0)
                deliver();
            assert_uint_in_range(g_shares.used, 0, BUDGET);
        }
        for (deliver(); g_shares.used; deliver()) {
            for (int i = 0; i < REQUESTS; i++) {
                if (g_requests[i].held)
                    give_back(&g_requests[i]);
            }
        }
        assert_int_equal(shares_waiting_here(), 0);
    }
}

#define WITH_SHARES(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_SHARES(stuck_requests_with_one_account_in_common_leave_room),
        WITH_SHARES(stuck_writes_leave_room_for_reads_of_the_same_namespace),
        WITH_SHARES(a_limited_namespace_holds_no_more_than_its_limit),
        WITH_SHARES(a_bystander_does_not_make_the_stuck_lines_be_looked_at),
        WITH_SHARES(the_budget_holds_and_every_request_gets_its_turn),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
