/* The usual case of tfrecord.py, so that reading shards does not need the GIL. */
#include <string.h>

#include "kernel.h"
#ifdef X86
#include <nmmintrin.h>
#endif

/* Table n has the CRC of each byte with n zeros after it, so eight bytes can be taken at once. */
static uint32_t crc_tables[8][256];

__attribute__((constructor)) static void make_crc_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++)
        for (uint32_t n = 0, crc = byte; n < 8; n++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
            crc_tables[n][byte] = crc;
        }
}

#ifdef X86
__attribute__((target("sse4.2"))) static uint32_t crc_of_words(const uint8_t *data, size_t size) {
    uint64_t crc = UINT32_MAX, word;
    for (size_t at = 0; at < size; at += 8)
        memcpy(&word, data + at, 8), crc = _mm_crc32_u64(crc, word);
    return crc;
}
#endif

static uint64_t little_endian(const uint8_t *data, int size) {
    uint64_t value = 0;
    while (size--) value = value << 8 | data[size];
    return value;
}

/* Whether the four bytes that follow the data are its masked CRC32C. */
static bool is_intact(const uint8_t *data, size_t size) {
    uint32_t crc = UINT32_MAX;
    size_t at = 0;
#ifdef X86
    if (__builtin_cpu_supports("sse4.2")) crc = crc_of_words(data, at = size / 8 * 8);
#endif
    for (; at + 8 <= size; at += 8) {
        const uint64_t word = little_endian(data + at, 8) ^ crc;
        crc = 0;
        for (int n = 0; n < 8; n++) crc ^= crc_tables[7 - n][word >> 8 * n & 0xFF];
    }
    for (; at < size; at++) crc = crc >> 8 ^ crc_tables[0][(crc ^ data[at]) & 0xFF];
    crc = ~crc;
    return (uint32_t)((crc >> 15 | crc << 17) + 0xA282EAD8) == little_endian(data + size, 4);
}

static bool take_varint(Bytes *from, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 63 && from->size; shift += 7) {
        uint8_t byte = *from->data++;
        from->size--;
        *value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) return true;
    }
    return false;
}

/* Takes the next protobuf field, which must have this number and a length. */
static bool take_field(Bytes *from, int number, Bytes *body) {
    uint64_t tag, size;
    if (!take_varint(from, &tag) || tag != (uint64_t)(number << 3 | 2)) return false;
    if (!take_varint(from, &size) || size > from->size) return false;
    *body = (Bytes){from->data, size};
    *from = (Bytes){from->data + size, from->size - size};
    return true;
}

static bool only_field(Bytes from, int number, Bytes *body) {
    return take_field(&from, number, body) && !from.size;
}

static bool is_named(Bytes key, const char *name) {
    return key.size == strlen(name) && !memcmp(key.data, name, key.size);
}

bool parse_record(Bytes record, Image *image, int64_t *label) {
    if (record.size < 16 || little_endian(record.data, 8) != record.size - 16) return false;
    Bytes example = {record.data + 12, record.size - 16}, features, entry, key, value, list;
    if (!is_intact(record.data, 8) || !is_intact(example.data, example.size)) return false;
    if (!only_field(example, 1, &features)) return false;
    bool has_image = false, has_label = false;
    while (features.size) {
        if (!take_field(&features, 1, &entry) || !take_field(&entry, 1, &key)) return false;
        if (!only_field(entry, 2, &value)) return false;
        if (is_named(key, "image"))
            has_image = only_field(value, 1, &list) && only_field(list, 1, &image->file);
        if (is_named(key, "seek_points") && only_field(value, 1, &list))
            only_field(list, 1, &image->seek_points);
        if (is_named(key, "label"))
            has_label = only_field(value, 3, &list) && only_field(list, 1, &list) &&
                        take_varint(&list, (uint64_t *)label) && !list.size;
    }
    return has_image && has_label;
}
