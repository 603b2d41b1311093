/* Chooses the crop, and has libjpeg-turbo decode only the columns and rows that it needs. */
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>

#include "scan.h"

/* Upsampling the chroma reads the neighbours, and changes its method on a very narrow strip. */
enum { MARGIN = 2, MIN_COLUMNS = 16, ROWS_AT_ONCE = 8 };
/* On x86, libjpeg-turbo writes an aligned row past the cache, and the resize would then have to
 * fetch it from memory. So each row starts this many bytes after an aligned address. */
enum { MISALIGNMENT = 4 };

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    jmp_buf escape;
    Filter across, down;
    uint8_t *scanlines, *narrowed;
} Work;

/* libjpeg's own handler would exit the process. */
static void on_error(j_common_ptr jpeg) { longjmp(((Work *)jpeg)->escape, 1); }

static void on_message(j_common_ptr jpeg, int level) {
    if (level < 0) on_error(jpeg); /* A warning means damage, which is Pillow's to judge. */
}

/* ImageTransform.random_box. Like Python's round, rint takes a tie to the even number. */
static void train_crop(const Transform *t, const double *u, int width, int height, Span *x,
                       Span *y) {
    const int size = t->size;
    *x = *y = (Span){.scaled = size, .size = size};
    x->flip = u[CROP_DRAWS] < 0.5;
    for (int i = 1; i <= CROP_TRIES; i++) {
        double share = t->min_scale + u[2 * i] * (t->max_scale - t->min_scale);
        double area = (double)width * height * share;
        double aspect = t->min_aspect * pow(t->max_aspect / t->min_aspect, u[2 * i + 1]);
        double w = rint(sqrt(area * aspect)), h = rint(sqrt(area / aspect));
        if (0 < w && w <= width && 0 < h && h <= height) {
            x->count = w, x->start = u[0] * (width - w + 1);
            y->count = h, y->start = u[1] * (height - h + 1);
            return;
        }
    }
    x->count = MIN(width, rint(height * t->max_aspect)), x->start = (width - x->count) / 2;
    y->count = MIN(height, rint(width / t->min_aspect)), y->start = (height - y->count) / 2;
}

/* ImageTransform.for_eval. */
static Span eval_crop(const Transform *t, int side, int short_side) {
    int scaled = t->resize_size * side / short_side;
    int first = rint((scaled - t->size) / 2.0);
    return (Span){.count = side, .scaled = scaled, .first = first, .size = t->size};
}

/* Decoding stops below the crop, and so would not notice a file that was cut short. */
static bool has_end_marker(const uint8_t *scan, size_t size) {
    for (size_t at = size; at >= 2; at--)
        if (scan[at - 2] == 0xFF && scan[at - 1] == JPEG_EOI) return true;
    return false;
}

/* Each version of libjpeg has its own way to guess the bits that a progressive file leaves out. */
static bool is_fully_refined(j_decompress_ptr jpeg) {
    for (int c = 0; jpeg->coef_bits && c < jpeg->num_components; c++)
        for (int k = 0; k < DCTSIZE2; k++)
            if (jpeg->coef_bits[c][k]) return false;
    return true;
}

/* Old versions of libjpeg-turbo get some crops of 4:4:0, grey and progressive images wrong. With
 * those versions, only sequential 4:4:4, 4:2:2, 4:2:0 and plain grey images are taken. */
static bool is_exact_in_this_version(j_decompress_ptr jpeg) {
    if (LIBJPEG_TURBO_VERSION_NUMBER >= OLDEST_EXACT_VERSION) return true;
    for (int c = 0; c < jpeg->num_components; c++) {
        const int across = jpeg->comp_info[c].h_samp_factor,
                  down = jpeg->comp_info[c].v_samp_factor;
        const int most = c == 0 && jpeg->num_components == 3 ? 2 : 1;
        if (down > across || across > most) return false;
    }
    return !jpeg_has_multiple_scans(jpeg);
}

/* Reads a file's header, and tells whether it is an image that the kernel takes. */
static bool open_jpeg(j_decompress_ptr jpeg, Bytes file, const Transform *t) {
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, file.data, file.size);
    jpeg_read_header(jpeg, TRUE);
    jpeg->out_color_space = JCS_EXT_RGBX;
    const int64_t width = jpeg->image_width, height = jpeg->image_height;
    return (jpeg->num_components == 1 || jpeg->num_components == 3) &&
           width * height <= t->max_pixels &&
           MAX(width, height) <= t->max_aspect_ratio * MIN(width, height) &&
           is_exact_in_this_version(jpeg) &&
           has_end_marker(jpeg->src->next_input_byte, jpeg->src->bytes_in_buffer);
}

static bool run(Work *w, Image image, const Transform *t, const double *uniforms, uint8_t *out) {
    j_decompress_ptr jpeg = &w->jpeg;
    if (!open_jpeg(jpeg, image.file, t)) return false;
    const int width = jpeg->image_width, height = jpeg->image_height, shorter = MIN(width, height);
    Span x = eval_crop(t, width, shorter), y = eval_crop(t, height, shorter);
    if (uniforms) train_crop(t, uniforms, width, height, &x, &y);
    if (!x.count || !y.count) return false;
    if (!make_filter(&w->across, x, true) || !make_filter(&w->down, y, false)) return false;

    jpeg_start_decompress(jpeg);
    if (!is_fully_refined(jpeg)) return false;
    JDIMENSION left = MAX(0, MIN(w->across.low - MARGIN, width - MIN_COLUMNS));
    JDIMENSION columns = MIN(width, MAX(w->across.high + MARGIN, (int)left + MIN_COLUMNS)) - left;
    jpeg_crop_scanline(jpeg, &left, &columns); /* Moves the left edge out to a block's edge. */
    skip_inputs(&w->across, left);
    Scan *scan = read_scan(jpeg, left, columns);
    if (scan && !decode_by_seeking(jpeg, scan, image.file, image.seek_points))
        decode_by_skipping(jpeg, scan);

    const int top = w->down.low, bottom = w->down.high;
    const size_t wide = (4 * (columns + w->across.taps) + 2 * ROW_PADDING - 1) & -ROW_PADDING;
    const size_t narrow = 3 * t->size;
    w->scanlines = calloc(ROWS_AT_ONCE * wide + MISALIGNMENT, 1);
    w->narrowed = malloc((bottom - top) * narrow + ROW_PADDING);
    if (!w->scanlines || !w->narrowed) return false;
    JSAMPROW rows[ROWS_AT_ONCE];
    for (int i = 0; i < ROWS_AT_ONCE; i++) rows[i] = w->scanlines + MISALIGNMENT + i * wide;

    if (jpeg_skip_scanlines(jpeg, top) != (JDIMENSION)top) return false;
    for (int row = top; row < bottom;) {
        int count = jpeg_read_scanlines(jpeg, rows, MIN(ROWS_AT_ONCE, bottom - row));
        if (!count) return false;
        for (int i = 0; i < count; i++, row++)
            resize_row(&w->across, rows[i], w->narrowed + (row - top) * narrow);
    }
    resize_columns(&w->down, w->narrowed, out);
    return true;
}

static Work *new_work(void) {
    Work *w = calloc(1, sizeof(Work));
    if (!w) return NULL;
    w->jpeg.err = jpeg_std_error(&w->errors);
    w->errors.error_exit = on_error;
    w->errors.emit_message = on_message;
    return w;
}

static void free_work(Work *w) {
    jpeg_destroy_decompress(&w->jpeg);
    free_filter(&w->across);
    free_filter(&w->down);
    free(w->scanlines);
    free(w->narrowed);
    free(w);
}

bool decode(Image image, const Transform *transform, const double *uniforms, uint8_t *out) {
    Work *volatile w = new_work();
    if (!w) return false;
    volatile bool done = false;
    if (!setjmp(w->escape)) done = run(w, image, transform, uniforms, out);
    free_work(w);
    return done;
}

/* Writes a file's seek points, and returns their size. It is 0 for a file that cannot have any. */
size_t seek_points(const uint8_t *data, size_t size, const Transform *limits, uint8_t *out,
                   size_t room) {
    Work *volatile w = new_work();
    if (!w) return 0;
    volatile size_t written = 0;
    if (!setjmp(w->escape)) {
        const Bytes file = {data, size};
        if (open_jpeg(&w->jpeg, file, limits) && !jpeg_has_multiple_scans(&w->jpeg)) {
            jpeg_start_decompress(&w->jpeg);
            written = write_seek_points(&w->jpeg, file, out, room);
        }
    }
    free_work(w);
    return written;
}

int libjpeg_version(void) { return LIBJPEG_TURBO_VERSION_NUMBER; }
