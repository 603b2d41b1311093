/* From a JPEG to a training or eval crop, with exactly the bytes that transforms.py gives.
 *
 * Nothing here reports an error. What it cannot do for certain it declines, and Python then does
 * that image with Pillow, or says what is wrong with it. library.py mirrors these structs.
 */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__gnu_linux__) && !defined(PORTABLE)
#define X86 1
#define WITH_AVX2 __attribute__((target_clones("avx2", "default")))
#define WITH_BMI2 __attribute__((target_clones("bmi2", "default")))
#else
#define WITH_BMI2
#define WITH_AVX2
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define RARELY(condition) __builtin_expect(!!(condition), 0)

enum { ABI_VERSION = 2, CROP_TRIES = 10, CROP_DRAWS = 2 * CROP_TRIES + 2, OPS = 16 };
enum { GATHER, TABLE, COLOR, CONTRAST, SHARPNESS, AUTOCONTRAST, EQUALIZE, CUTOUT };

typedef struct {
    int64_t kind;
    const int32_t
        *sources[2];      /* GATHER, for each sign: the pixel that each pixel is copied from. */
    const uint8_t *table; /* TABLE: the new value of each value. */
} Op;

typedef struct {
    int64_t size, resize_size, cutout_half, max_pixels, max_aspect_ratio, max_bytes, draws;
    double min_scale, max_scale, min_aspect, max_aspect;
    const Op *ops; /* NULL without RandAugment. */
} Transform;

typedef struct {
    const uint8_t *data;
    size_t size;
} Bytes;

/* A JPEG file, and its seek points if its record has any. */
typedef struct {
    Bytes file, seek_points;
} Image;

/* One axis of a crop and resize: `count` inputs from `start` are scaled to `scaled`, of which the
 * `size` from `first` on are wanted. */
typedef struct {
    int start, count, scaled, first, size;
    bool flip;
} Span;

/* Output i is the sum of weights[i * taps + t] times input starts[i] + t, in 22-bit fixed point. */
typedef struct {
    int size, taps, low, high; /* Inputs outside low..high have no weight. */
    int32_t *starts, *weights;
    int16_t *packed;
} Filter;

enum { ROW_PADDING = 32 }; /* Bytes past the end of a row that vector code may touch. */

bool make_filter(Filter *filter, Span span, bool for_rows);
void free_filter(Filter *filter);
void skip_inputs(Filter *filter, int count);
void resize_row(const Filter *filter, const uint8_t *rgbx, uint8_t *rgb);
void resize_columns(const Filter *filter, const uint8_t *rows, uint8_t *out);

bool decode(Image image, const Transform *transform, const double *uniforms, uint8_t *out);
bool augment(const Transform *transform, const double *uniforms, uint8_t *image);
bool parse_record(Bytes record, Image *image, int64_t *label);
