/* Prepares a scan for the kernel's own decoders, and puts one of them in the place of libjpeg's. */
#include "scan.h"

/* This struct is private to libjpeg, and not every system installs its header. It begins like this
 * in every version up to NEWEST_KNOWN_VERSION, and `read_scan` keeps it from any other. */
struct jpeg_entropy_decoder {
    void (*start_pass)(j_decompress_ptr);
    DecodeMcu *decode_mcu;
};

void replace_decoder(j_decompress_ptr jpeg, DecodeMcu *decode_mcu, void *state) {
    jpeg->entropy->decode_mcu = decode_mcu;
    jpeg->client_data = state;
}

bool has_own_decoder(void) {
    return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ &&
           OLDEST_EXACT_VERSION <= LIBJPEG_TURBO_VERSION_NUMBER &&
           LIBJPEG_TURBO_VERSION_NUMBER <= NEWEST_KNOWN_VERSION;
}

uint8_t unzigzag[DCTSIZE2 + END];

__attribute__((constructor)) static void make_unzigzag(void) {
    memset(unzigzag, DCTSIZE2 - 1, sizeof unzigzag);
    for (int diagonal = 0, k = 0; diagonal < 15; diagonal++)
        for (int i = MAX(0, diagonal - 7); i <= MIN(diagonal, 7); i++)
            unzigzag[k++] = diagonal % 2 ? 8 * i + diagonal - i : 8 * (diagonal - i) + i;
}

/* Returns the symbol of a table's code number `index`. A value whose first bit is 0 is negative. */
static Symbol symbol_of(const Table *table, int index, int code, int length, bool is_positive) {
    const int byte = table->source->huffval[index], size = byte & 15, run = byte >> 4;
    const int advance = table->is_dc ? 0 : size || run == 15 ? run + 1 : END;
    const int offset = -(code << size) - (is_positive ? 0 : (1 << size) - 1);
    return (Symbol){length + size, advance, (int16_t)offset};
}

/* libjpeg has already checked that the lengths make a Huffman code. */
static bool fill_table(Table *table) {
    memset(table->symbols, 0, sizeof table->symbols);
    for (int length = 1, index = 0, code = 0; length <= 16; length++, code *= 2)
        for (int n = 0; n < table->source->bits[length]; n++, index++, code++) {
            if ((table->source->huffval[index] & 15) > MAX_SIZE) return false;
            if (length >= PEEK) continue;
            const int half = 1 << (PEEK - length - 1), first = 2 * half * code;
            for (int sign = 0; sign < 2; sign++) {
                const Symbol symbol = symbol_of(table, index, code, length, sign);
                for (int i = 0; i < half; i++) table->symbols[first + sign * half + i] = symbol;
            }
            memset(table->known_after + first, length, 2 * half);
        }
    return true;
}

/* Finds a symbol that is too long for the table. If there is none, it has no bits. */
Symbol long_symbol(const Table *table, uint64_t bits) {
    for (unsigned length = 1, first = 0, index = 0; length <= 16; length++) {
        const unsigned code = bits >> (64 - length), count = table->source->bits[length];
        if (code - first < count)
            return symbol_of(table, index + code - first, code, length, bits >> (63 - length) & 1);
        index += count, first = 2 * (first + count);
    }
    return (Symbol){.advance = END};
}

static Table *table_for(Scan *scan, const JHUFF_TBL *source, bool is_dc) {
    for (int i = 0; i < scan->table_count; i++)
        if (scan->tables[i].source == source) return &scan->tables[i];
    Table *table = &scan->tables[scan->table_count++];
    table->source = source, table->is_dc = is_dc;
    return fill_table(table) ? table : NULL;
}

/* Fills in the scan's data. It fails unless the restart markers are all there, in their order, and
 * the image ends with the scan. */
static bool unstuff(Scan *scan, const uint8_t *from, const uint8_t *end, size_t intervals) {
    uint8_t *to = scan->data;
    for (size_t interval = 0; interval < intervals;) {
        const uint8_t *mark = from < end ? memchr(from, 0xFF, end - from - 1) : NULL;
        if (!mark) return false;
        memcpy(to, from, mark + 1 - from);
        to += mark + 1 - from, from = mark + 2;
        if (!mark[1]) continue;
        if (mark[1] != (interval + 1 == intervals ? JPEG_EOI : JPEG_RST0 + interval % 8))
            return false;
        scan->size = scan->interval_ends[interval++] = --to - scan->data;
    }
    memset(to, 0, MAX_MCU_BYTES);
    return true;
}

/* Returns NULL for a file that is left to libjpeg's decoder, such as a progressive one. */
Scan *read_scan(j_decompress_ptr jpeg, unsigned left, unsigned columns) {
    if (!has_own_decoder() || jpeg->arith_code || jpeg_has_multiple_scans(jpeg) || jpeg->Ss ||
        jpeg->Se != DCTSIZE2 - 1)
        return NULL;
    const uint8_t *from = jpeg->src->next_input_byte;
    const size_t size = jpeg->src->bytes_in_buffer;
    const size_t mcus = (size_t)jpeg->MCUs_per_row * jpeg->MCU_rows_in_scan;
    const size_t intervals = jpeg->restart_interval ? 1 + (mcus - 1) / jpeg->restart_interval : 1;
    Scan *scan = allocate(jpeg, sizeof(Scan));
    scan->data = allocate(jpeg, size + MAX_MCU_BYTES);
    scan->interval_ends = allocate(jpeg, intervals * sizeof(uint32_t));
    if (!unstuff(scan, from, from + size, intervals)) return NULL;
    scan->table_count = 0;
    for (int c = 0; c < jpeg->comps_in_scan; c++) {
        const jpeg_component_info *component = jpeg->cur_comp_info[c];
        scan->dc[c] = table_for(scan, jpeg->dc_huff_tbl_ptrs[component->dc_tbl_no], true);
        scan->ac[c] = table_for(scan, jpeg->ac_huff_tbl_ptrs[component->ac_tbl_no], false);
        if (!scan->dc[c] || !scan->ac[c]) return NULL;
    }
    const unsigned mcu_width = DCTSIZE * (jpeg->comps_in_scan > 1 ? jpeg->max_h_samp_factor : 1);
    scan->first_wanted = left / mcu_width;
    scan->last_wanted = (left + columns - 1) / mcu_width;
    return scan;
}
