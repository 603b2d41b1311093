/* Writes an image's seek points, and uses them to decode little more than the crop's own blocks.
 *
 * A Huffman code's place is known only once the code before it is decoded, so one stream leaves
 * most of a core idle. Seek points make the rows of MCUs independent, and LANES of them are decoded
 * side by side, with no branch that depends on the data but for rare long codes. All lanes run for
 * as long as the longest row takes, so more than two of them are slower on Zen 3.
 *
 * The stored form is little-endian. It has a Header, and then a SeekPoint for every SPACING MCUs of
 * every row, cut to the image's components. The record's checksum guards it against damage.
 */
#include "scan.h"

enum { FORMAT_VERSION = 1, SPACING = 8, LANES = 2 };

typedef struct {
    uint32_t version, image_size;
    uint64_t image_sum; /* The sum of the image's whole 64-bit words. */
} Header;

/* A slot is a coefficient of an MCU that a symbol can land on. This says what follows from each. */
enum { SLOTS_PER_BLOCK = DCTSIZE2 + END, SLOTS = D_MAX_BLOCKS_IN_MCU * SLOTS_PER_BLOCK };
typedef struct {
    uint8_t place[SLOTS];      /* The coefficient's place in its block. */
    uint8_t step[SLOTS];       /* The bytes in a block if this completes one, or else 0. */
    const Table *table[SLOTS]; /* The table of the next symbol, */
    uint16_t from[SLOTS];      /* and the slot from which that symbol advances. */
} Slots;

/* The state of decoding one row. */
typedef struct {
    size_t bit, slot;
    JCOEF *block, *end;
} Lane;

typedef struct {
    const Scan *scan;
    const uint8_t *points;
    unsigned row, column;        /* The MCU that libjpeg asks for next. */
    unsigned first_row, end_row; /* The rows that are in `rows`, */
    unsigned first_column;       /* from this MCU on. Their DC values are still differences. */
    JCOEF *rows;
    size_t row_length;
    int16_t last_dc[MAX_COMPS_IN_SCAN];
    Slots slots;
} Decoder;

/* The header ties the points to their image, which another program may have replaced. */
static Header header_of(Bytes file) {
    uint64_t sum = 0, word;
    for (size_t at = 0; at + 8 <= file.size; at += 8) memcpy(&word, file.data + at, 8), sum += word;
    return (Header){FORMAT_VERSION, file.size, sum};
}

static size_t point_size(j_decompress_ptr jpeg) { return 4 + 2 * jpeg->comps_in_scan; }

static size_t points_per_row(j_decompress_ptr jpeg) {
    return (jpeg->MCUs_per_row + SPACING - 1) / SPACING;
}

static size_t stored_size(j_decompress_ptr jpeg) {
    return sizeof(Header) + jpeg->MCU_rows_in_scan * points_per_row(jpeg) * point_size(jpeg);
}

/* Returns how many bytes it wrote, which is 0 if the image cannot have seek points. */
size_t write_seek_points(j_decompress_ptr jpeg, Bytes file, uint8_t *out, size_t room) {
    /* A lane cannot pass a restart marker, so those must be at the ends of rows. */
    if (jpeg->restart_interval % jpeg->MCUs_per_row || stored_size(jpeg) > room) return 0;
    Scan *scan = read_scan(jpeg, 0, jpeg->image_width);
    if (!scan) return 0;
    decode_by_skipping(jpeg, scan);
    const Header header = header_of(file);
    memcpy(out, &header, sizeof(Header));
    out += sizeof(Header);
    for (unsigned row = 0; row < jpeg->MCU_rows_in_scan; row++)
        for (unsigned column = 0; column < jpeg->MCUs_per_row; column++) {
            const SeekPoint point = skip_mcu(jpeg);
            if (column % SPACING) continue;
            memcpy(out, &point, point_size(jpeg));
            out += point_size(jpeg);
        }
    return stored_size(jpeg);
}

/* Returns the last seek point of a row that is not past the crop's left edge. */
static SeekPoint point_of(j_decompress_ptr jpeg, const Decoder *d, unsigned row) {
    const size_t index = row * points_per_row(jpeg) + d->first_column / SPACING;
    SeekPoint point = {0};
    memcpy(&point, d->points + index * point_size(jpeg), point_size(jpeg));
    return point;
}

static void fill_slots(j_decompress_ptr jpeg, Decoder *d) {
    for (int b = 0; b < jpeg->blocks_in_MCU; b++) {
        const int next = (b + 1) % jpeg->blocks_in_MCU;
        const Table *ac = d->scan->ac[jpeg->MCU_membership[b]];
        const Table *next_dc = d->scan->dc[jpeg->MCU_membership[next]];
        for (int k = 0, slot = b * SLOTS_PER_BLOCK; k < SLOTS_PER_BLOCK; k++, slot++) {
            const bool is_complete = k >= DCTSIZE2 - 1;
            d->slots.place[slot] = unzigzag[k];
            d->slots.step[slot] = is_complete ? sizeof(JBLOCK) : 0;
            d->slots.table[slot] = is_complete ? next_dc : ac;
            d->slots.from[slot] = is_complete ? next * SLOTS_PER_BLOCK : slot;
        }
    }
}

/* Decodes the symbol at the top of `bits`, and returns the bits that follow it. */
static inline uint64_t take_symbol(const Slots *slots, Lane *lane, uint64_t bits) {
    const Table *table = slots->table[lane->slot];
    /* The fields are loaded one by one, which takes fewer instructions than unpacking them. */
    const Symbol *symbol = &table->symbols[bits >> (64 - PEEK)];
    size_t length = symbol->bits, advance = symbol->advance;
    int offset = symbol->offset;
    if (RARELY(!length)) {
        const Symbol found = long_symbol(table, bits);
        length = found.bits, advance = found.advance, offset = found.offset;
    }
    lane->slot = slots->from[lane->slot] + advance;
    lane->block[slots->place[lane->slot]] = value_of(bits, length, offset);
    lane->block = (JCOEF *)((char *)lane->block + slots->step[lane->slot]);
    lane->bit += length;
    return bits << length;
}

/* Decodes until a lane reaches its end. It may overshoot by one symbol, into the next block. */
WITH_BMI2 static void run_lanes(j_decompress_ptr jpeg, const Decoder *d, Lane *state) {
    const uint8_t *data = d->scan->data;
    const size_t last_bit = 8 * d->scan->size;
    Lane lanes[LANES]; /* A copy of its own lets the compiler keep them in registers. */
#pragma GCC unroll 2
    for (int i = 0; i < LANES; i++) lanes[i] = state[i];
    for (;;) {
        uint64_t bits[LANES];
#pragma GCC unroll 2
        for (int i = 0; i < LANES; i++) {
            if (RARELY(lanes[i].block >= lanes[i].end)) goto done;
            if (RARELY(lanes[i].bit > last_bit)) decline(jpeg);
            /* One load gives at least 57 bits, and a symbol has at most 27. */
            bits[i] = big_endian_word(data + lanes[i].bit / 8) << lanes[i].bit % 8;
        }
#pragma GCC unroll 2
        for (int i = 0; i < LANES; i++)
            take_symbol(&d->slots, &lanes[i], take_symbol(&d->slots, &lanes[i], bits[i]));
    }
done:
#pragma GCC unroll 2
    for (int i = 0; i < LANES; i++) state[i] = lanes[i];
}

/* Decodes the crop's part of the next LANES rows, or of as many as are left. */
static void decode_rows(j_decompress_ptr jpeg, Decoder *d) {
    d->first_row = d->row, d->end_row = MIN(d->row + LANES, jpeg->MCU_rows_in_scan);
    memset(d->rows, 0, LANES * d->row_length * sizeof(JCOEF));
    const size_t end_of_mcu = jpeg->blocks_in_MCU * SLOTS_PER_BLOCK - 1;
    Lane lanes[LANES];
    for (unsigned i = 0; i < LANES; i++) {
        const unsigned row = MIN(d->row + i, d->end_row - 1);
        JCOEF *start = d->rows + (row - d->row) * d->row_length;
        JCOEF *end = start + d->row_length - DCTSIZE2;
        lanes[i] = (Lane){point_of(jpeg, d, row).bit, end_of_mcu, start, end};
    }
    for (;;) {
        run_lanes(jpeg, d, lanes);
        /* A lane that is done repeats another's work, which changes nothing and needs no branch. */
        int busy = 0;
        while (busy < LANES && lanes[busy].block >= lanes[busy].end) busy++;
        if (busy == LANES) return;
        for (int i = 0; i < LANES; i++)
            if (lanes[i].block >= lanes[i].end) lanes[i] = lanes[busy];
    }
}

/* libjpeg calls this for each MCU in turn, with no `blocks` for one that is above the crop. */
WITH_AVX2 static boolean hand_over_mcu(j_decompress_ptr jpeg, JBLOCKROW *blocks) {
    Decoder *d = jpeg->client_data;
    if (blocks && d->first_column <= d->column && d->column <= d->scan->last_wanted) {
        if (d->row >= jpeg->MCU_rows_in_scan) decline(jpeg);
        if (d->row >= d->end_row) decode_rows(jpeg, d);
        if (d->column == d->first_column)
            memcpy(d->last_dc, point_of(jpeg, d, d->row).last_dc, sizeof d->last_dc);
        const JCOEF *block = d->rows + (d->row - d->first_row) * d->row_length +
                             (d->column - d->first_column) * jpeg->blocks_in_MCU * DCTSIZE2;
        for (int b = 0; b < jpeg->blocks_in_MCU; b++, block += DCTSIZE2) {
            memcpy(blocks[b], block, sizeof(JBLOCK));
            blocks[b][0][0] = d->last_dc[jpeg->MCU_membership[b]] += block[0];
        }
    }
    if (++d->column == jpeg->MCUs_per_row) d->column = 0, d->row++;
    return TRUE;
}

/* Returns false, and changes nothing, unless the points are this image's and of a known version. */
bool decode_by_seeking(j_decompress_ptr jpeg, const Scan *scan, Bytes file, Bytes seek_points) {
    if (seek_points.size != stored_size(jpeg)) return false;
    const Header header = header_of(file);
    if (memcmp(seek_points.data, &header, sizeof(Header))) return false;
    Decoder *d = allocate(jpeg, sizeof(Decoder));
    d->scan = scan, d->points = seek_points.data + sizeof(Header);
    d->row = d->column = d->first_row = d->end_row = 0;
    d->first_column = scan->first_wanted / SPACING * SPACING;
    /* Each row has one more block, for a lane to overshoot into. */
    const size_t mcus = scan->last_wanted + 1 - d->first_column;
    d->row_length = (mcus * jpeg->blocks_in_MCU + 1) * DCTSIZE2;
    d->rows = allocate(jpeg, LANES * d->row_length * sizeof(JCOEF));
    fill_slots(jpeg, d);
    replace_decoder(jpeg, hand_over_mcu, d);
    return true;
}
