/* A JPEG's scan, which is its Huffman-coded coefficients, and the tables that decode them.
 *
 * Entropy decoding is half of libjpeg's time, so for the usual kind of file the kernel does it
 * instead: skip.c steps over what lies outside the crop, and seek.c jumps over it. Both give
 * libjpeg the coefficients that it would have found itself. A block has 8 x 8 coefficients, of
 * which the first is called DC and the others AC. An MCU is the blocks that cover the same pixels.
 */
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include "kernel.h"

#ifndef LIBJPEG_TURBO_VERSION_NUMBER
#error "The kernel needs libjpeg-turbo 1.5 or later, not plain libjpeg."
#endif

/* The tests hold the kernel to Pillow across this range of versions. 2000005 means 2.0.5. */
#define OLDEST_EXACT_VERSION 2000005
#define NEWEST_KNOWN_VERSION 3002999

enum {
    PEEK = 11,     /* A table is indexed by this many bits. */
    MAX_SIZE = 11, /* The most bits that a coefficient's value can have. */
    END = DCTSIZE2,
    MAX_MCU_BYTES = D_MAX_BLOCKS_IN_MCU * DCTSIZE2 * 4,
};

/* A Huffman code together with the value that follows it. */
typedef struct {
    uint8_t bits;    /* Their joint length, or 0 if PEEK bits do not show the code and the sign. */
    uint8_t advance; /* How many coefficients further on the value belongs, or END of the block. */
    int16_t offset;  /* Adding this to those bits, read as a number, gives the value. */
} Symbol;

/* All the AC symbols whose codes are in view, for stepping over them at once. */
typedef struct {
    uint8_t bits, advance;
} Leap;

typedef struct {
    const JHUFF_TBL *source;
    bool is_dc;
    Symbol symbols[1 << PEEK];
    uint8_t known_after[1 << PEEK]; /* The length of each symbol's code alone. */
    Leap leaps[1 << PEEK];          /* Only skip.c fills these in. */
} Table;

typedef struct {
    /* The scan without its restart markers, and without the zero that follows each 0xFF byte.
     * MAX_MCU_BYTES of padding come after it. */
    uint8_t *data;
    size_t size;
    uint32_t *interval_ends; /* Where each restart marker was, and then the size. */
    Table *dc[MAX_COMPS_IN_SCAN], *ac[MAX_COMPS_IN_SCAN], tables[2 * MAX_COMPS_IN_SCAN];
    int table_count;
    unsigned first_wanted, last_wanted; /* The crop's columns, in MCUs. */
} Scan;

/* Where each coefficient goes in its block. As in libjpeg, a run past the end stays at the end. */
extern uint8_t unzigzag[DCTSIZE2 + END];

typedef boolean DecodeMcu(j_decompress_ptr, JBLOCKROW *);

Scan *read_scan(j_decompress_ptr jpeg, unsigned left, unsigned columns);
Symbol long_symbol(const Table *table, uint64_t bits);
void replace_decoder(j_decompress_ptr jpeg, DecodeMcu *decode_mcu, void *state);

/* A place in the scan from which decoding can start: a bit, and each component's last DC value. */
typedef struct {
    uint32_t bit;
    int16_t last_dc[MAX_COMPS_IN_SCAN];
} SeekPoint;

void decode_by_skipping(j_decompress_ptr jpeg, Scan *scan);
SeekPoint skip_mcu(j_decompress_ptr jpeg);
bool decode_by_seeking(j_decompress_ptr jpeg, const Scan *scan, Bytes file, Bytes seek_points);
size_t write_seek_points(j_decompress_ptr jpeg, Bytes file, uint8_t *out, size_t room);

/* libjpeg frees this memory with the image, and reports an error if there is none. */
static inline void *allocate(j_decompress_ptr jpeg, size_t size) {
    return jpeg->mem->alloc_large((j_common_ptr)jpeg, JPOOL_IMAGE, size);
}

/* Gives up on the image. */
static inline _Noreturn void decline(j_decompress_ptr jpeg) {
    jpeg->err->error_exit((j_common_ptr)jpeg);
    __builtin_unreachable();
}

static inline uint64_t big_endian_word(const uint8_t *data) {
    uint64_t word;
    memcpy(&word, data, 8);
    return __builtin_bswap64(word);
}

/* Returns the value of the symbol that is at the top of `bits`. */
static inline int16_t value_of(uint64_t bits, size_t length, int offset) {
    return (bits >> (-length & 63)) + offset;
}
