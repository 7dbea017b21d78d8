#include "util/mailbox.h"

#include "spdk/util.h"

#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

struct mailbox {
    _Atomic(struct letter *) newest;
    atomic_uint posting; /* threads inside mailbox_post(), whose letter may already be delivered */
    int event_fd;        /* -1 when the thread polls */
    struct spdk_thread *owner;
    bool message_due, closed; /* only the owner uses these */
    struct spdk_interrupt *interrupt;
    struct spdk_poller *poller;
};

static int deliver_all(void *arg)
{
    struct mailbox *mailbox = arg;
    struct letter *oldest = NULL, *next;

    if (!atomic_load(&mailbox->newest))
        return SPDK_POLLER_IDLE;
    for (struct letter *letter = atomic_exchange(&mailbox->newest, NULL); letter; letter = next) {
        next = letter->next;
        letter->next = oldest;
        oldest = letter;
    }
    for (struct letter *letter = oldest; letter; letter = next) {
        next = letter->next;
        letter->deliver(letter);
    }
    return SPDK_POLLER_BUSY;
}

static void on_message(void *arg)
{
    struct mailbox *mailbox = arg;

    mailbox->message_due = false;
    if (mailbox->closed)
        free(mailbox);
    else
        deliver_all(mailbox);
}

/* A thread's message to itself takes no system call, and arrives before the reactor sleeps or leaves a gap. */
static void wake_owner(struct mailbox *mailbox)
{
    if (spdk_get_thread() != mailbox->owner) {
        eventfd_write(mailbox->event_fd, 1);
    } else if (!mailbox->message_due) {
        mailbox->message_due = true;
        spdk_thread_send_msg(mailbox->owner, on_message, mailbox);
    }
}

struct mailbox *mailbox_open(void)
{
    struct mailbox *mailbox = calloc(1, sizeof(*mailbox));

    if (!mailbox)
        return NULL;
    mailbox->owner = spdk_get_thread();
    mailbox->event_fd = -1;
    if (!spdk_interrupt_mode_is_enabled()) {
        mailbox->poller = SPDK_POLLER_REGISTER(deliver_all, mailbox, 0);
    } else if ((mailbox->event_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) >= 0) {
        /* Every write is an edge, so the counter never has to be read. */
        mailbox->interrupt =
            SPDK_INTERRUPT_REGISTER_FOR_EVENTS(mailbox->event_fd, EPOLLIN | EPOLLET, deliver_all, mailbox);
    }
    if (!mailbox->poller && !mailbox->interrupt) {
        mailbox_close(mailbox);
        return NULL;
    }
    return mailbox;
}

void mailbox_close(struct mailbox *mailbox)
{
    while (atomic_load(&mailbox->posting))
        sched_yield();
    spdk_poller_unregister(&mailbox->poller);
    spdk_interrupt_unregister(&mailbox->interrupt);
    if (mailbox->event_fd >= 0)
        close(mailbox->event_fd);
    mailbox->closed = true;
    if (!mailbox->message_due)
        free(mailbox);
}

void mailbox_post(struct mailbox *mailbox, struct letter *letter)
{
    atomic_fetch_add(&mailbox->posting, 1);
    struct letter *newest = atomic_load_explicit(&mailbox->newest, memory_order_relaxed);
    do {
        letter->next = newest;
    } while (!atomic_compare_exchange_weak(&mailbox->newest, &newest, letter));
    if (!newest && mailbox->event_fd >= 0)
        wake_owner(mailbox);
    atomic_fetch_sub(&mailbox->posting, 1);
}
