/* Decodes a scan from its start, and steps over blocks outside the crop several symbols at a time.
 */
#include "scan.h"

typedef struct {
    const uint8_t *next;
    uint64_t bits; /* The next `count` bits are at the top. */
    unsigned count;
} Reader;

typedef struct {
    const Scan *scan;
    Reader reader;
    const uint32_t *interval_end; /* That of the restart interval which is being read. */
    unsigned column, mcus_in_interval;
    int16_t last_dc[MAX_COMPS_IN_SCAN];
} Decoder;

static void fill_leaps(Table *table) {
    for (int view = 0; view < 1 << PEEK; view++) {
        Leap leap = {0, 0};
        while (leap.bits < PEEK && leap.advance < END - 16) { /* Only END takes it to END. */
            const int rest = view << leap.bits & ((1 << PEEK) - 1);
            const Symbol next = table->symbols[rest];
            if (!next.bits || leap.bits + table->known_after[rest] > PEEK) break;
            leap = (Leap){leap.bits + next.bits, leap.advance + next.advance};
        }
        table->leaps[view] = leap;
    }
}

/* Drops some bits and tops the rest up to 56, so that the 27 of any symbol are always there. */
static inline unsigned drop_and_peek(Reader *r, unsigned count) {
    r->bits <<= count, r->count -= count;
    const unsigned view = r->bits >> (64 - PEEK); /* Taken first, so as not to wait for the load. */
    r->bits |= big_endian_word(r->next) >> r->count;
    r->next += (63 - r->count) / 8, r->count |= 56;
    return view;
}

static inline Symbol symbol_at(j_decompress_ptr jpeg, const Table *table, unsigned view,
                               uint64_t bits) {
    Symbol symbol = table->symbols[view];
    if (RARELY(!symbol.bits) && !(symbol = long_symbol(table, bits)).bits) decline(jpeg);
    return symbol;
}

static size_t bits_read(const Decoder *d) {
    return 8 * (d->reader.next - d->scan->data) - d->reader.count;
}

static void start_interval(Decoder *d, size_t byte, const uint32_t *end) {
    d->reader = (Reader){.next = d->scan->data + byte};
    drop_and_peek(&d->reader, 0);
    d->interval_end = end, d->mcus_in_interval = 0;
    memset(d->last_dc, 0, sizeof d->last_dc);
}

/* Checks that an MCU has stayed within its restart interval, and moves on if it was the last. */
static void finish_mcu(j_decompress_ptr jpeg, Decoder *d) {
    const size_t bytes = (bits_read(d) + 7) / 8, end = *d->interval_end;
    const bool is_last = ++d->mcus_in_interval == jpeg->restart_interval && end < d->scan->size;
    if (is_last ? bytes != end : bytes > end) decline(jpeg);
    if (is_last) start_interval(d, end, d->interval_end + 1);
    d->column = d->column + 1 == jpeg->MCUs_per_row ? 0 : d->column + 1;
}

/* libjpeg calls this for each MCU in turn, with no `blocks` for one that is above the crop. */
WITH_BMI2 static boolean decode_or_skip_mcu(j_decompress_ptr jpeg, JBLOCKROW *blocks) {
    Decoder *d = jpeg->client_data;
    const Scan *scan = d->scan;
    Reader r = d->reader;
    const bool wanted = blocks && scan->first_wanted <= d->column && d->column <= scan->last_wanted;
    unsigned view = r.bits >> (64 - PEEK);
    for (int b = 0; b < jpeg->blocks_in_MCU; b++) {
        const int component = jpeg->MCU_membership[b];
        const Table *ac = scan->ac[component];
        Symbol symbol = symbol_at(jpeg, scan->dc[component], view, r.bits);
        d->last_dc[component] += value_of(r.bits, symbol.bits, symbol.offset);
        view = drop_and_peek(&r, symbol.bits);
        unsigned k = 0; /* The last coefficient that is done. */
        if (wanted) {
            JCOEF *block = blocks[b][0];
            block[0] = d->last_dc[component];
            do {
                symbol = symbol_at(jpeg, ac, view, r.bits);
                k += symbol.advance;
                block[unzigzag[k]] = value_of(r.bits, symbol.bits, symbol.offset);
                view = drop_and_peek(&r, symbol.bits);
            } while (k < DCTSIZE2 - 1);
            continue;
        }
        do {
            Leap leap = ac->leaps[view];
            /* A full block has no END, and a leap could run on into the next block. */
            if (RARELY(!leap.bits || k + leap.advance % END >= DCTSIZE2 - 1)) {
                symbol = symbol_at(jpeg, ac, view, r.bits);
                leap = (Leap){symbol.bits, symbol.advance};
            }
            view = drop_and_peek(&r, leap.bits);
            k += leap.advance;
        } while (k < DCTSIZE2 - 1);
    }
    d->reader = r;
    finish_mcu(jpeg, d);
    return TRUE;
}

void decode_by_skipping(j_decompress_ptr jpeg, Scan *scan) {
    for (int i = 0; i < scan->table_count; i++)
        if (!scan->tables[i].is_dc) fill_leaps(&scan->tables[i]);
    Decoder *d = allocate(jpeg, sizeof(Decoder));
    *d = (Decoder){.scan = scan};
    start_interval(d, 0, scan->interval_ends);
    replace_decoder(jpeg, decode_or_skip_mcu, d);
}

/* Steps over the next MCU, and returns where it began. `decode_by_skipping` must come first. */
SeekPoint skip_mcu(j_decompress_ptr jpeg) {
    const Decoder *d = jpeg->client_data;
    SeekPoint point = {.bit = bits_read(d)};
    memcpy(point.last_dc, d->last_dc, sizeof point.last_dc);
    decode_or_skip_mcu(jpeg, NULL);
    return point;
}
