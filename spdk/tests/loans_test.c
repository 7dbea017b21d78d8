/* The kernel's reports on zero-copy sends, in orders that loopback never gives. */
#include "msgr/loans.h"

#include "tests/test.h"

#include <linux/errqueue.h>

static const struct sock_extended_err *g_report;

ssize_t __wrap_recvmsg(int fd, struct msghdr *message, int flags);

ssize_t __wrap_recvmsg(int fd, struct msghdr *message, int flags)
{
    if (!g_report)
        return -1;
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(message)), g_report, sizeof(*g_report));
    g_report = NULL;
    return 0;
}

static void report(struct loans *loans, uint32_t first, uint32_t last)
{
    g_report = &(struct sock_extended_err){.ee_origin = SO_EE_ORIGIN_ZEROCOPY, .ee_info = first, .ee_data = last};
    loans_collect(loans);
}

TEST(a_message_is_lent_until_each_of_its_sends_is_reported)
{
    struct loans *loans = loans_create(socket(AF_INET, SOCK_STREAM, 0));

    loans_note(loans, 7);
    loans_note(loans, 7);
    loans_note(loans, 7);
    loans_note(loans, 9);
    assert_false(loans_cover(loans, 8));
    report(loans, 1, 2);
    assert_true(loans_cover(loans, 7));
    report(loans, 0, 0);
    assert_true(!loans_cover(loans, 7) && loans_cover(loans, 9));
    loans_put(loans);
}

TEST(no_more_is_lent_than_can_be_remembered)
{
    struct loans *loans = loans_create(socket(AF_INET, SOCK_STREAM, 0));
    uint32_t made = 0;

    for (; loans_are_welcome(loans); made++)
        loans_note(loans, made);
    assert_true(loans_cover(loans, 0) && loans_cover(loans, made - 1));
    report(loans, 0, 0);
    assert_true(loans_are_welcome(loans));
    loans_put(loans);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_message_is_lent_until_each_of_its_sends_is_reported),
        cmocka_unit_test(no_more_is_lent_than_can_be_remembered),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
