/* The main entry point. One call reads and decodes a chunk of a batch, with the GIL released. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "kernel.h"

typedef struct {
    const char *path;       /* Where to read it, */
    const uint8_t *content; /* unless it is in memory. */
    int64_t offset, size;   /* A size of -1 is the whole file. */
    int64_t label;          /* -1 for a record, which holds its own. */
    const char *copy_of;    /* For Python's messages. */
} Encoded;

static uint8_t *read_file(const Encoded *from, int64_t max_bytes, size_t *size) {
    int file = open(from->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return NULL;
    struct stat status;
    int64_t wanted = from->size >= 0 || fstat(file, &status) ? from->size : status.st_size;
    uint8_t *content = 0 < wanted && wanted <= max_bytes ? malloc(wanted) : NULL;
    if (content && pread(file, content, wanted, from->offset) != wanted)
        free(content), content = NULL;
    close(file);
    *size = wanted;
    return content;
}

static int64_t load_one(const Encoded *from, const Transform *t, const double *u, uint8_t *out) {
    Bytes bytes = {NULL, from->size};
    uint8_t *own = from->content ? NULL : read_file(from, t->max_bytes, &bytes.size);
    bytes.data = from->content ? from->content + from->offset : own;
    int64_t label = from->label;
    Image image = {.file = bytes};
    bool done = bytes.data && (label >= 0 || parse_record(bytes, &image, &label)) &&
                decode(image, t, u, out) && (!u || !t->ops || augment(t, u + CROP_DRAWS + 1, out));
    free(own);
    return done ? label : -1;
}

/* Without `uniforms` it makes eval crops. An image that it declines gets the label -1. */
void load(const Encoded *examples, int64_t count, const Transform *t, const double *uniforms,
          uint8_t *images, int64_t *labels) {
    for (int64_t i = 0; i < count; i++) {
        const double *u = uniforms ? uniforms + i * t->draws : NULL;
        labels[i] = load_one(&examples[i], t, u, images + i * 3 * t->size * t->size);
    }
}

int abi_version(void) { return ABI_VERSION; }
