/*
 * Under deep queues, a reactor that wakes for every packet spends most of its time on wake-ups and system calls.
 * It then leaves a gap between its rounds, a small fraction of the time that commands are taking anyway.
 */
#pragma once

struct spdk_nvmf_request;

/* On its reactor, for each command. */
void pacing_note_command(const struct spdk_nvmf_request *request);

/* Likewise, when a read is answered. There are no gaps while a host gets nearly all of its answers without Ceph. */
void pacing_note_read_done(const struct spdk_nvmf_request *request);
