/* Takes over libjpeg's entropy decoding, which is half of all the time, for the usual kind of file.
 *
 * It gives the same coefficients sooner: the stuffed zeros are removed beforehand, one table entry
 * says all about a symbol, and a block outside the crop is stepped over several symbols at a time.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>

#include "kernel.h"

/* From jpegint.h, which not every system installs. It has been the same since libjpeg 6. */
struct jpeg_entropy_decoder {
    void (*start_pass)(j_decompress_ptr);
    boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW *);
};

enum { PEEK = 11, MAX_SIZE = 11, END = 128, MAX_MCU_BYTES = D_MAX_BLOCKS_IN_MCU * DCTSIZE2 * 4 };

typedef struct {
    uint8_t bits;    /* Of the code and the value that follows it. 0 if the code is over PEEK. */
    uint8_t size;    /* Of the value alone. */
    uint8_t advance; /* In coefficients, or END. */
    uint8_t unused;
} Symbol;

typedef struct {
    uint8_t bits, advance;
} Leap;

typedef struct {
    const JHUFF_TBL *source;
    bool is_dc;
    Symbol symbols[1 << PEEK];
    Leap leaps[1 << PEEK]; /* Over all the symbols whose codes are in view. */
} Table;

typedef struct {
    const uint8_t *next;
    uint64_t bits; /* The next `count` bits are at the top. */
    unsigned count;
} Reader;

typedef struct {
    Reader reader;
    const uint8_t *end;
    unsigned column, first_wanted, last_wanted; /* In MCUs. */
    int16_t last_dc[MAX_COMPS_IN_SCAN];
    Table *dc[MAX_COMPS_IN_SCAN], *ac[MAX_COMPS_IN_SCAN], tables[2 * MAX_COMPS_IN_SCAN];
    uint8_t data[];
} Scan;

/* Where each coefficient goes in its block. Like libjpeg, a run past the end stays at the end. */
static uint8_t unzigzag[DCTSIZE2 + 16];

__attribute__((constructor)) static void make_unzigzag(void) {
    memset(unzigzag, DCTSIZE2 - 1, sizeof unzigzag);
    for (int diagonal = 0, k = 0; diagonal < 15; diagonal++)
        for (int i = MAX(0, diagonal - 7); i <= MIN(diagonal, 7); i++)
            unzigzag[k++] = diagonal % 2 ? 8 * i + diagonal - i : 8 * (diagonal - i) + i;
}

static Symbol symbol_of(const Table *table, int index, int length) {
    int byte = table->source->huffval[index], size = byte & 15, run = byte >> 4;
    return (Symbol){length + size, size, size || run == 15 || table->is_dc ? run + 1 : END, 0};
}

/* libjpeg has already checked that the code lengths make a code. */
static bool fill_table(Table *table) {
    memset(table->symbols, 0, sizeof table->symbols);
    for (int length = 1, index = 0, at = 0; length <= 16; length++)
        for (int n = 0; n < table->source->bits[length]; n++) {
            Symbol symbol = symbol_of(table, index++, length);
            if (symbol.size > MAX_SIZE) return false;
            for (int i = 0; length <= PEEK && i < 1 << (PEEK - length); i++)
                table->symbols[at++] = symbol;
        }
    for (int view = 0; view < 1 << PEEK && !table->is_dc; view++) {
        Leap leap = {0, 0};
        while (leap.bits < PEEK && leap.advance < DCTSIZE2) {
            Symbol next = table->symbols[view << leap.bits & ((1 << PEEK) - 1)];
            if (!next.bits || leap.bits + next.bits - next.size > PEEK) break;
            leap = (Leap){leap.bits + next.bits, leap.advance + next.advance};
        }
        table->leaps[view] = leap;
    }
    return true;
}

static Symbol long_symbol(j_decompress_ptr jpeg, const Table *table, uint64_t bits) {
    for (unsigned length = 1, first = 0, index = 0; length <= 16; length++) {
        unsigned offset = (bits >> (64 - length)) - first, count = table->source->bits[length];
        if (offset < count) return symbol_of(table, index + offset, length);
        index += count, first = 2 * (first + count);
    }
    jpeg->err->error_exit((j_common_ptr)jpeg);
    __builtin_unreachable();
}

/* Drops some bits and tops the rest up to 56, so that the 27 of any symbol are always there. */
static inline unsigned drop_and_peek(Reader *r, unsigned count) {
    uint64_t word;
    memcpy(&word, r->next, 8);
    r->bits <<= count, r->count -= count;
    const unsigned view = r->bits >> (64 - PEEK); /* Taken first, so as not to wait for the load. */
    r->bits |= __builtin_bswap64(word) >> r->count;
    r->next += (63 - r->count) / 8, r->count |= 56;
    return view;
}

static inline Symbol symbol_at(j_decompress_ptr jpeg, const Table *table, unsigned view,
                               uint64_t bits) {
    Symbol symbol = table->symbols[view];
    return __builtin_expect(symbol.bits, 1) ? symbol : long_symbol(jpeg, table, bits);
}

/* A value that starts with a 0 bit is negative. */
static inline int value_of(Symbol symbol, uint64_t bits) {
    const int mask = (1 << symbol.size) - 1, raw = bits >> (64 - symbol.bits) & mask;
    return raw - (2 * raw <= mask ? mask : 0);
}

WITH_BMI2 static boolean decode_mcu(j_decompress_ptr jpeg, JBLOCKROW *blocks) {
    Scan *scan = jpeg->client_data;
    Reader r = scan->reader;
    const bool wanted =
        blocks && scan->first_wanted <= scan->column && scan->column <= scan->last_wanted;
    scan->column = scan->column + 1 == jpeg->MCUs_per_row ? 0 : scan->column + 1;
    unsigned view = r.bits >> (64 - PEEK);
    for (int b = 0; b < jpeg->blocks_in_MCU; b++) {
        const int component = jpeg->MCU_membership[b];
        const Table *ac = scan->ac[component];
        Symbol symbol = symbol_at(jpeg, scan->dc[component], view, r.bits);
        scan->last_dc[component] += value_of(symbol, r.bits);
        view = drop_and_peek(&r, symbol.bits);
        unsigned k = 0; /* The last coefficient that is done. */
        if (wanted) {
            JCOEF *block = blocks[b][0];
            block[0] = scan->last_dc[component];
            do {
                symbol = symbol_at(jpeg, ac, view, r.bits);
                const int value = value_of(symbol, r.bits);
                view = drop_and_peek(&r, symbol.bits);
                if ((k += symbol.advance) >= END) break;
                block[unzigzag[k]] = value;
            } while (k < DCTSIZE2 - 1);
            continue;
        }
        do {
            Leap leap = ac->leaps[view];
            /* A full block has no END, and a leap could run on into the next block. */
            if (__builtin_expect(!leap.bits || k + leap.advance % END >= DCTSIZE2 - 1, 0)) {
                symbol = symbol_at(jpeg, ac, view, r.bits);
                leap = (Leap){symbol.bits, symbol.advance};
            }
            view = drop_and_peek(&r, leap.bits);
            k += leap.advance;
        } while (k < DCTSIZE2 - 1);
    }
    if (r.next - r.count / 8 > scan->end) jpeg->err->error_exit((j_common_ptr)jpeg);
    scan->reader = r;
    return TRUE;
}

/* Copies the scan without the zero after each 0xFF. Gives its end, if the image ends there too. */
static uint8_t *unstuff(const uint8_t *from, const uint8_t *end, uint8_t *to) {
    for (const uint8_t *mark; from < end && (mark = memchr(from, 0xFF, end - from - 1));
         from = mark + 2) {
        memcpy(to, from, mark + 1 - from);
        to += mark + 1 - from;
        if (mark[1]) return mark[1] == JPEG_EOI ? to - 1 : NULL;
    }
    return NULL;
}

static Table *table_for(Scan *scan, int *count, const JHUFF_TBL *source, bool is_dc) {
    for (int i = 0; i < *count; i++)
        if (scan->tables[i].source == source) return &scan->tables[i];
    Table *table = &scan->tables[(*count)++];
    table->source = source, table->is_dc = is_dc;
    return fill_table(table) ? table : NULL;
}

/* Leaves any other kind of file to libjpeg. The caller frees `client_data`. */
void speed_up_huffman(j_decompress_ptr jpeg, unsigned left, unsigned columns) {
    if (__BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || jpeg->arith_code || jpeg->restart_interval ||
        jpeg_has_multiple_scans(jpeg) || jpeg->Ss || jpeg->Se != DCTSIZE2 - 1)
        return;
    const uint8_t *from = jpeg->src->next_input_byte;
    const size_t size = jpeg->src->bytes_in_buffer;
    Scan *scan = jpeg->client_data = malloc(sizeof(Scan) + size + MAX_MCU_BYTES);
    uint8_t *end = scan ? unstuff(from, from + size, scan->data) : NULL;
    if (!end) return;
    memset(end, 0, MAX_MCU_BYTES);
    for (int c = 0, count = 0; c < jpeg->comps_in_scan; c++) {
        const jpeg_component_info *its = jpeg->cur_comp_info[c];
        scan->dc[c] = table_for(scan, &count, jpeg->dc_huff_tbl_ptrs[its->dc_tbl_no], true);
        scan->ac[c] = table_for(scan, &count, jpeg->ac_huff_tbl_ptrs[its->ac_tbl_no], false);
        scan->last_dc[c] = 0;
        if (!scan->dc[c] || !scan->ac[c]) return;
    }
    const unsigned mcu_width = DCTSIZE * (jpeg->comps_in_scan > 1 ? jpeg->max_h_samp_factor : 1);
    scan->column = 0, scan->first_wanted = left / mcu_width;
    scan->last_wanted = (left + columns - 1) / mcu_width;
    scan->reader = (Reader){.next = scan->data}, scan->end = end;
    drop_and_peek(&scan->reader, 0);
    jpeg->entropy->decode_mcu = decode_mcu;
}
