/* Pillow's antialiased bilinear resize: the width first, rounded to bytes, and then the height. */
#include <math.h>
#include <stdlib.h>

#include "kernel.h"
#ifdef X86
#include <immintrin.h>
#endif

enum { BITS = 22, HALF = 1 << (BITS - 1), SPLIT = BITS / 2 };

/* AVX2 multiplies 16-bit pairs, so each weight is split into two halves of 11 bits. A vector has
 * one output in each lane: two taps, repeated for each of the four channels. */
static void pack_weights(Filter *f) {
    int16_t *to = f->packed;
    for (int i = 0; i < f->size; i += 2)
        for (int t = 0; t < f->taps; t += 2, to += 32)
            for (int at = 0; at < 16; at++) {
                int32_t weight = f->weights[(i + at / 8) * f->taps + t + at % 2];
                to[at] = weight >> SPLIT;
                to[16 + at] = weight & ((1 << SPLIT) - 1);
            }
}

bool make_filter(Filter *f, Span span, bool for_rows) {
    double scale = (double)span.count / span.scaled, support = MAX(scale, 1.0);
    int taps = (int)ceil(2 * support), outputs = span.size + 1; /* Vectors do them in pairs. */
    taps += for_rows ? taps % 2 : 0;
    *f = (Filter){.size = span.size, .taps = taps, .low = INT32_MAX};
    f->starts = calloc(outputs, sizeof(int32_t));
    f->weights = calloc((size_t)outputs * taps, sizeof(int32_t));
    f->packed = for_rows ? malloc((size_t)outputs * taps * 8 * sizeof(int16_t)) : NULL;
    if (!f->starts || !f->weights || (for_rows && !f->packed)) return false;

    for (int i = 0; i < span.size; i++) {
        double centre = (span.first + i + 0.5) * scale, inverse = 1 / support, total = 0;
        int low = MAX(0, (int)(centre - support + 0.5));
        int high = MIN(span.count, (int)(centre + support + 0.5));
        int at = span.flip ? span.size - 1 - i : i;
#define WEIGHT(j) MAX(0.0, 1 - fabs(((j) - centre + 0.5) * inverse))
        for (int j = low; j < high; j++) total += WEIGHT(j);
        for (int j = low; j < high; j++) {
            int32_t weight = (int32_t)(0.5 + WEIGHT(j) / total * (1 << BITS));
            if (j - low < taps) f->weights[at * taps + j - low] = weight;
            else if (weight) return false;
        }
        f->starts[at] = span.start + low;
        f->low = MIN(f->low, span.start + low);
        f->high = MAX(f->high, span.start + high);
    }
    f->starts[span.size] = f->low;
    if (for_rows) pack_weights(f);
    return true;
}

void free_filter(Filter *f) {
    free(f->starts);
    free(f->weights);
    free(f->packed);
}

#ifdef X86
__attribute__((target("avx2"), always_inline)) static inline void
row_avx2(const Filter *f, const int taps, const uint8_t *rgbx, int first_input, uint8_t *rgb) {
    const __m256i in_pairs = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1));
    const __m256i *weights = (const __m256i *)f->packed;
    const int32_t *starts = f->starts, *end = starts + f->size;
    for (; starts < end; starts += 2, rgb += 6) {
        const uint8_t *a = rgbx + 4 * (starts[0] - first_input);
        const uint8_t *b = rgbx + 4 * (starts[1] - first_input);
        __m256i high = _mm256_setzero_si256(), low = _mm256_set1_epi32(HALF);
        for (int t = 0; t < taps; t += 2, weights += 2) {
            __m256i pixels = _mm256_loadu2_m128i((const void *)(b + 4 * t), (const void *)(a + 4 * t));
            pixels = _mm256_shuffle_epi8(pixels, in_pairs);
            high = _mm256_add_epi32(high, _mm256_madd_epi16(pixels, _mm256_loadu_si256(weights)));
            low = _mm256_add_epi32(low, _mm256_madd_epi16(pixels, _mm256_loadu_si256(weights + 1)));
        }
        __m256i sum = _mm256_srli_epi32(_mm256_add_epi32(_mm256_slli_epi32(high, SPLIT), low), BITS);
        __m128i both = _mm_packus_epi32(_mm256_castsi256_si128(sum), _mm256_extracti128_si256(sum, 1));
        both = _mm_shuffle_epi8(_mm_packus_epi16(both, both), _mm_set_epi64x(0, 0x060504020100));
        _mm_storel_epi64((__m128i *)rgb, both);
    }
}

__attribute__((target("avx2"))) static void
resize_row_avx2(const Filter *f, const uint8_t *rgbx, int first_input, uint8_t *rgb) {
    /* Most crops of a photograph have 2 or 4 taps, and a constant lets the loop be unrolled. */
    if (f->taps == 2) row_avx2(f, 2, rgbx, first_input, rgb);
    else if (f->taps == 4) row_avx2(f, 4, rgbx, first_input, rgb);
    else row_avx2(f, f->taps, rgbx, first_input, rgb);
}
#endif

/* `rgbx` starts at column `first_input`, and has room for `taps` more pixels past its end. */
void resize_row(const Filter *f, const uint8_t *rgbx, int first_input, uint8_t *rgb) {
#ifdef X86
    if (__builtin_cpu_supports("avx2")) {
        resize_row_avx2(f, rgbx, first_input, rgb);
        return;
    }
#endif
    for (int i = 0; i < f->size; i++) {
        const uint8_t *in = rgbx + 4 * (f->starts[i] - first_input);
        int32_t sums[3] = {HALF, HALF, HALF};
        for (int t = 0; t < f->taps; t++)
            for (int c = 0; c < 3; c++) sums[c] += f->weights[i * f->taps + t] * in[4 * t + c];
        for (int c = 0; c < 3; c++) rgb[3 * i + c] = MIN(sums[c] >> BITS, 255);
    }
}

/* `rows` starts at row `low`. The output is square. */
VECTORISED void resize_columns(const Filter *f, const uint8_t *rows, size_t stride, uint8_t *out) {
    enum { BLOCK = 1024 };
    const int length = 3 * f->size;
    for (int i = 0; i < f->size; i++)
        for (int left = 0; left < length; left += BLOCK) {
            const int count = MIN(BLOCK, length - left);
            int32_t sums[BLOCK];
            for (int x = 0; x < count; x++) sums[x] = HALF;
            for (int t = 0; t < f->taps; t++) {
                const int32_t weight = f->weights[i * f->taps + t];
                if (!weight) continue;
                const uint8_t *in = rows + (f->starts[i] - f->low + t) * stride + left;
                for (int x = 0; x < count; x++) sums[x] += weight * in[x];
            }
            uint8_t *to = out + (size_t)i * length + left;
            for (int x = 0; x < count; x++) to[x] = MIN(sums[x] >> BITS, 255);
        }
}
