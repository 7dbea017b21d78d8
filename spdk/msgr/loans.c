#include "msgr/loans.h"

#include "spdk/stdinc.h"

#include <linux/errqueue.h>

#define MAX_LOANS 64

/* The kernel numbers a socket's loans from 0, and lets the number wrap. */
struct loans {
    int fd;
    unsigned references;
    bool copied;
    uint32_t made;
    uint32_t returned;               /* all below this are back */
    uint32_t reported, reported_end; /* how many are back, and one more than the highest of them */
    uint64_t sequences[MAX_LOANS];
};

struct loans *loans_create(int fd)
{
    struct loans *loans = NULL;

    if (setsockopt(fd, SOL_SOCKET, SO_ZEROCOPY, &(int){1}, sizeof(int)) == 0 && (loans = malloc(sizeof(*loans))))
        *loans = (struct loans){fd, 1};
    return loans;
}

struct loans *loans_get(struct loans *loans)
{
    loans->references++;
    return loans;
}

void loans_put(struct loans *loans)
{
    if (--loans->references == 0) {
        close(loans->fd);
        free(loans);
    }
}

bool loans_are_welcome(const struct loans *loans)
{
    return !loans->copied && loans->made - loans->returned < MAX_LOANS;
}

void loans_note(struct loans *loans, uint64_t sequence)
{
    loans->sequences[loans->made++ % MAX_LOANS] = sequence;
}

static void note_report(struct loans *loans, const struct sock_extended_err *report)
{
    uint32_t first = report->ee_info, end = report->ee_data + 1;

    loans->copied |= report->ee_code == SO_EE_CODE_ZEROCOPY_COPIED;
    loans->reported += end - first;
    if ((int32_t)(end - loans->reported_end) > 0)
        loans->reported_end = end;
    /* After a retransmission, reports can come out of order. */
    if (loans->reported == loans->reported_end)
        loans->returned = loans->reported;
}

void loans_collect(struct loans *loans)
{
    while (loans->returned != loans->made) {
        union {
            struct cmsghdr header;
            uint8_t bytes[CMSG_SPACE(sizeof(struct sock_extended_err) + sizeof(struct sockaddr_in6))];
        } control;
        struct msghdr message = {.msg_control = &control, .msg_controllen = sizeof(control)};
        const struct sock_extended_err *report = (void *)CMSG_DATA(&control.header);

        if (recvmsg(loans->fd, &message, MSG_ERRQUEUE) < 0)
            return;
        if (CMSG_FIRSTHDR(&message) && report->ee_origin == SO_EE_ORIGIN_ZEROCOPY)
            note_report(loans, report);
    }
}

bool loans_cover(const struct loans *loans, uint64_t sequence)
{
    for (uint32_t loan = loans->returned; loan != loans->made; loan++) {
        if (loans->sequences[loan % MAX_LOANS] == sequence)
            return true;
    }
    return false;
}

void loans_call_in(struct loans *loans)
{
    /* Unlike a close, this leaves us the descriptor on which the reports come. */
    connect(loans->fd, &(struct sockaddr){AF_UNSPEC}, sizeof(struct sockaddr));
    loans_collect(loans);
}
