/*
 * Zero-copy sends. The kernel borrows the data's pages, and reports on the socket's error queue when it has done with
 * them, which can be after the OSD's answer or the connection's end. Until then they must not change.
 * See Linux's Documentation/networking/msg_zerocopy.rst.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* One socket's. It is counted, and the last reference closes the socket. */
struct loans;

/* Takes the socket over, unless it returns NULL: then the socket cannot lend. */
struct loans *loans_create(int fd);
struct loans *loans_get(struct loans *loans);
void loans_put(struct loans *loans);

/* False while there are too many, and for good once the kernel has copied one, which costs more than a plain send. */
bool loans_are_welcome(const struct loans *loans);

/* After each send with MSG_ZEROCOPY that took some of the message with this sequence number. */
void loans_note(struct loans *loans, uint64_t sequence);

/* Reads the kernel's reports. While there are any, the socket has EPOLLERR. */
void loans_collect(struct loans *loans);

/* Whether the kernel may still read the data of this message, by the reports that were collected. */
bool loans_cover(const struct loans *loans, uint64_t sequence);

/* Resets the connection, so that the kernel drops what it has not yet handed to the network card. */
void loans_call_in(struct loans *loans);
