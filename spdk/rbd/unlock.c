/*
 * librbd derives a key from its passphrase on the one thread that completes all of the client's requests, which takes
 * seconds. It does so by calling libcryptsetup's crypt_volume_key_get(), so we define that function ourselves. Ours
 * only gives answers that it has. Asked anything new, it keeps the question and makes librbd's attempt fail. The job
 * that opens the image then derives the key on its own thread, and has librbd try again.
 */
#include "rbd/unlock.h"

#include <dlfcn.h>
#include <sys/file.h>

/* Names a file that the control plane locks too while it derives a key. */
#define TURN_FILE_VARIABLE "NVMEOF_DERIVATION_LOCK"
#define MAX_KEY_BYTES 64
/* Holds the digest of the key in LUKS1, and a checksum of all metadata in LUKS2. */
#define HEADER_START_BYTES 4096
#define ANY_KEY_SLOT (-1)

/* From libcryptsetup.h, which librbd's packages do not bring. */
struct crypt_device;
int crypt_init(struct crypt_device **device, const char *path);
int crypt_load(struct crypt_device *device, const char *type, void *parameters);
void crypt_free(struct crypt_device *device);
const char *crypt_get_device_name(struct crypt_device *device);
int crypt_volume_key_get(struct crypt_device *device, int slot, char *key, size_t *key_bytes, const char *passphrase,
                         size_t passphrase_bytes);

void mi_collect(bool force) __attribute__((weak)); /* mimalloc's, which a sanitized target lacks */

struct derivation {
    /* The question. librbd asks with the start of the header first, and with all of it if that fails. */
    const char *passphrase;
    uint8_t header_start[HEADER_START_BYTES];
    off_t header_bytes;
    int header_fd; /* until it is answered */

    int result;
    char key[MAX_KEY_BYTES];
    size_t key_bytes;
    SLIST_ENTRY(derivation) entry;
};

/* librbd's thread uses it only while its job waits in librbd. */
struct unlocking {
    const struct rbd_encryption *encryption;
    SLIST_HEAD(, derivation) answered;
    struct derivation *asked;
    int error; /* why the question could not be kept */
    LIST_ENTRY(unlocking) entry;
};

static LIST_HEAD(, unlocking) g_unlockings;
static pthread_mutex_t g_unlockings_lock = PTHREAD_MUTEX_INITIALIZER;
/* Argon2 takes up to 1 GiB. An image's first derivation passes both; its later ones, which hold more, only the turn. */
static pthread_mutex_t g_line = PTHREAD_MUTEX_INITIALIZER, g_turn = PTHREAD_MUTEX_INITIALIZER;

static typeof(crypt_volume_key_get) *real_key_get(void)
{
    return dlsym(RTLD_NEXT, "crypt_volume_key_get");
}

/* librbd passes on the very pointer that it was given. */
static struct unlocking *find_unlocking(const char *passphrase)
{
    struct unlocking *unlocking, *found = NULL;

    pthread_mutex_lock(&g_unlockings_lock);
    LIST_FOREACH (unlocking, &g_unlockings, entry) {
        for (size_t i = 0; i < unlocking->encryption->count; i++) {
            if (unlocking->encryption->layers[i].passphrase == passphrase)
                found = unlocking;
        }
    }
    pthread_mutex_unlock(&g_unlockings_lock);
    return found;
}

static void free_derivation(struct derivation *derivation)
{
    if (derivation->header_fd >= 0)
        close(derivation->header_fd);
    explicit_bzero(derivation, sizeof(*derivation));
    free(derivation);
}

/* The device is a sparse file in memory, with as much of the header as librbd has read. */
static int read_question(struct derivation *question, struct crypt_device *device, const char *passphrase)
{
    question->passphrase = passphrase;
    if ((question->header_fd = open(crypt_get_device_name(device), O_RDONLY | O_CLOEXEC)) < 0 ||
        pread(question->header_fd, question->header_start, HEADER_START_BYTES, 0) < 0 ||
        (question->header_bytes = lseek(question->header_fd, 0, SEEK_HOLE)) < 0)
        return -errno;
    return 0;
}

static const struct derivation *find_answer(const struct unlocking *unlocking, const struct derivation *question)
{
    const struct derivation *known;

    SLIST_FOREACH(known, &unlocking->answered, entry)
    {
        if (known->passphrase == question->passphrase && known->header_bytes == question->header_bytes &&
            memcmp(known->header_start, question->header_start, HEADER_START_BYTES) == 0)
            break;
    }
    return known;
}

/* librbd gives up at once on an empty key. After an error it would first read megabytes more of the header. */
static int end_attempt(size_t *key_bytes)
{
    *key_bytes = 0;
    return 0;
}

int crypt_volume_key_get(struct crypt_device *device, int slot, char *key, size_t *key_bytes, const char *passphrase,
                         size_t passphrase_bytes)
{
    struct unlocking *unlocking = find_unlocking(passphrase);

    if (!unlocking)
        return real_key_get()(device, slot, key, key_bytes, passphrase, passphrase_bytes);
    struct derivation *question = calloc(1, sizeof(*question));
    unlocking->error = question ? read_question(question, device, passphrase) : -ENOMEM;
    const struct derivation *answer = unlocking->error ? NULL : find_answer(unlocking, question);
    if (!answer) {
        unlocking->asked = question;
        return end_attempt(key_bytes);
    }
    free_derivation(question);
    if (answer->result < 0)
        return answer->result;
    if (answer->key_bytes > *key_bytes)
        return -ENOMEM;
    *key_bytes = answer->key_bytes;
    memcpy(key, answer->key, answer->key_bytes);
    return 0;
}

static int derive(struct derivation *derivation)
{
    struct crypt_device *device;
    char path[32];

    snprintf(path, sizeof(path), "/proc/self/fd/%d", derivation->header_fd);
    int rc = crypt_init(&device, path);
    if (rc < 0)
        return rc;
    derivation->key_bytes = sizeof(derivation->key);
    if ((rc = crypt_load(device, NULL, NULL)) == 0)
        rc = real_key_get()(device, ANY_KEY_SLOT, derivation->key, &derivation->key_bytes, derivation->passphrase,
                            strlen(derivation->passphrase));
    crypt_free(device);
    /* The next turn may be another process's, so the memory has to go back to the system now. */
    if (mi_collect)
        mi_collect(true);
    return rc;
}

static int derive_in_turn(struct derivation *derivation, bool is_first)
{
    const char *path = getenv(TURN_FILE_VARIABLE);

    if (is_first)
        pthread_mutex_lock(&g_line);
    pthread_mutex_lock(&g_turn);
    int fd = path ? open(path, O_RDONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600) : -1;
    int rc = path && (fd < 0 || flock(fd, LOCK_EX) < 0) ? -errno : derive(derivation);
    if (fd >= 0)
        close(fd);
    pthread_mutex_unlock(&g_turn);
    if (is_first)
        pthread_mutex_unlock(&g_line);
    return rc;
}

static void answer_question(struct unlocking *unlocking)
{
    struct derivation *derivation = unlocking->asked;

    derivation->result = derive_in_turn(derivation, SLIST_EMPTY(&unlocking->answered));
    close(derivation->header_fd);
    derivation->header_fd = -1;
    SLIST_INSERT_HEAD(&unlocking->answered, derivation, entry);
    unlocking->asked = NULL;
}

static int load_encryption(struct rbd_image *image)
{
    const struct rbd_encryption *encryption = &image->spec.encryption;
    rbd_encryption_spec_t specs[MAX_ENCRYPTION_LAYERS];
    rbd_encryption_luks1_format_options_t luks1[MAX_ENCRYPTION_LAYERS];
    rbd_encryption_luks2_format_options_t luks2[MAX_ENCRYPTION_LAYERS];

    for (size_t i = 0; i < encryption->count; i++) {
        const struct rbd_encryption_layer *layer = &encryption->layers[i];
        size_t length = strlen(layer->passphrase);

        if (layer->format == RBD_ENCRYPTION_FORMAT_LUKS1) {
            luks1[i] = (typeof(luks1[i])){.passphrase = layer->passphrase, .passphrase_size = length};
            specs[i] = (rbd_encryption_spec_t){layer->format, &luks1[i], sizeof(luks1[i])};
        } else {
            luks2[i] = (typeof(luks2[i])){.passphrase = layer->passphrase, .passphrase_size = length};
            specs[i] = (rbd_encryption_spec_t){layer->format, &luks2[i], sizeof(luks2[i])};
        }
    }
    return rbd_encryption_load2(image->handle, specs, encryption->count);
}

int rbd_image_unlock(struct rbd_image *image)
{
    struct unlocking unlocking = {&image->spec.encryption};
    struct derivation *derivation;
    int rc;

    if (!image->spec.encryption.count)
        return 0;
    pthread_mutex_lock(&g_unlockings_lock);
    LIST_INSERT_HEAD(&g_unlockings, &unlocking, entry);
    pthread_mutex_unlock(&g_unlockings_lock);
    while ((rc = load_encryption(image)) < 0 && unlocking.asked && !unlocking.error)
        answer_question(&unlocking);
    pthread_mutex_lock(&g_unlockings_lock);
    LIST_REMOVE(&unlocking, entry);
    pthread_mutex_unlock(&g_unlockings_lock);
    if (unlocking.asked)
        free_derivation(unlocking.asked);
    while ((derivation = SLIST_FIRST(&unlocking.answered))) {
        SLIST_REMOVE_HEAD(&unlocking.answered, entry);
        free_derivation(derivation);
    }
    return unlocking.error ?: rc;
}
