/* Notes the hosts whose TLS handshake fails. That happens inside OpenSSL, and SPDK sees only a closed socket. */
#include "nvmf/refused.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

/* The linker sends SPDK's call here. It makes one for each connection that it accepts. */
void __wrap_SSL_set_psk_find_session_callback(SSL *ssl, SSL_psk_find_session_cb_func find);
void __real_SSL_set_psk_find_session_callback(SSL *ssl, SSL_psk_find_session_cb_func find);

struct handshake {
    SSL_psk_find_session_cb_func find;
    bool found;
    struct attempt attempt;
};

static int g_handshake_index;

/* An identity is a version, the host's NQN and the subsystem's, with spaces between them. */
static void note_identity(struct attempt *attempt, const unsigned char *identity, size_t length)
{
    char text[3 * sizeof(attempt->host_nqn)], *rest = text;

    snprintf(text, sizeof(text), "%.*s", (int)length, identity);
    strsep(&rest, " ");
    /* strncpy also wipes what an earlier identity has left. */
    strncpy(attempt->host_nqn, strsep(&rest, " ") ?: "", sizeof(attempt->host_nqn) - 1);
    strncpy(attempt->subsystem_nqn, strsep(&rest, " ") ?: "", sizeof(attempt->subsystem_nqn) - 1);
}

static int find_key(SSL *ssl, const unsigned char *identity, size_t length, SSL_SESSION **session)
{
    struct handshake *handshake = SSL_get_ex_data(ssl, g_handshake_index);

    note_identity(&handshake->attempt, identity, length);
    handshake->found = handshake->find(ssl, identity, length, session);
    return handshake->found;
}

static const char *reason_of(const struct handshake *handshake)
{
    unsigned long error = ERR_peek_last_error();

    /* It only waits for more, or has left, like a probe of the port. */
    if (!error || ERR_SYSTEM_ERROR(error) || ERR_GET_REASON(error) == SSL_R_UNEXPECTED_EOF_WHILE_READING)
        return NULL;
    if (handshake->found)
        return "wrong_psk";
    return handshake->attempt.host_nqn[0] ? "unknown_psk" : "no_tls";
}

static void on_progress(const SSL *ssl, int where, int result)
{
    struct handshake *handshake = SSL_get_ex_data(ssl, g_handshake_index);

    if (where != SSL_CB_ACCEPT_EXIT || result > 0 || handshake->attempt.reason[0])
        return;
    const char *reason = reason_of(handshake);
    if (reason) {
        attempt_set(handshake->attempt.reason, reason);
        refused_note(&handshake->attempt);
    }
}

/* Now, since a socket that has been reset no longer tells its peer. */
static void note_addresses(struct attempt *attempt, int fd)
{
    struct sockaddr_storage peer, local;

    if (getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof(peer)}) == 0)
        getnameinfo((struct sockaddr *)&peer, sizeof(peer), attempt->host_address, sizeof(attempt->host_address), NULL,
                    0, NI_NUMERICHOST);
    if (getsockname(fd, (struct sockaddr *)&local, &(socklen_t){sizeof(local)}) == 0)
        getnameinfo((struct sockaddr *)&local, sizeof(local), attempt->address, sizeof(attempt->address), attempt->port,
                    sizeof(attempt->port), NI_NUMERICHOST | NI_NUMERICSERV);
}

void __wrap_SSL_set_psk_find_session_callback(SSL *ssl, SSL_psk_find_session_cb_func find)
{
    struct handshake *handshake = calloc(1, sizeof(*handshake));

    if (!handshake || !SSL_set_ex_data(ssl, g_handshake_index, handshake)) {
        free(handshake);
        __real_SSL_set_psk_find_session_callback(ssl, find);
        return;
    }
    handshake->find = find;
    note_addresses(&handshake->attempt, SSL_get_fd(ssl));
    __real_SSL_set_psk_find_session_callback(ssl, find_key);
    SSL_set_info_callback(ssl, on_progress);
}

static void free_handshake(void *ssl, void *handshake, CRYPTO_EX_DATA *data, int index, long number, void *unused)
{
    free(handshake);
}

static __attribute__((constructor)) void install(void)
{
    g_handshake_index = SSL_get_ex_new_index(0, NULL, NULL, NULL, free_handshake);
}
