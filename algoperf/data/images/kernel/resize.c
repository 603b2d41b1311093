/* Pillow's antialiased bilinear resize: the width first, rounded to bytes, and then the height. */
#include <math.h>
#include <stdlib.h>

#include "kernel.h"
#ifdef X86
#include <immintrin.h>
#endif

enum { BITS = 22, HALF = 1 << (BITS - 1), SPLIT = BITS / 2 };
#define IN_FOURS(count) (((count) + 3) / 4 * 4)

/* AVX2 multiplies 16-bit pairs, so each weight is split into two halves of 11 bits. A vector has
 * outputs i and i + 2 in its lanes: two taps of each, repeated for the four channels. */
static void pack_weights(Filter *f) {
    int16_t *to = f->packed;
    for (int i = 0; i < IN_FOURS(f->size); i += i % 2 ? 3 : 1)
        for (int t = 0; t < f->taps; t += 2, to += 32)
            for (int at = 0; at < 16; at++) {
                int32_t weight = f->weights[(i + at / 8 * 2) * f->taps + t + at % 2];
                to[at] = weight >> SPLIT;
                to[16 + at] = weight & ((1 << SPLIT) - 1);
            }
}

bool make_filter(Filter *f, Span span, bool for_rows) {
    double scale = (double)span.count / span.scaled, support = MAX(scale, 1.0);
    int taps = (int)ceil(2 * support), outputs = IN_FOURS(span.size);
    taps += for_rows ? taps % 2 : 0;
    *f = (Filter){.size = span.size, .taps = taps, .low = INT32_MAX};
    f->starts = calloc(outputs, sizeof(int32_t));
    f->weights = calloc((size_t)outputs * taps, sizeof(int32_t));
    f->packed = for_rows ? aligned_alloc(64, (size_t)(outputs / 2) * taps * 32) : NULL;
    if (!f->starts || !f->weights || (for_rows && !f->packed)) return false;

    for (int i = 0; i < span.size; i++) {
        double centre = (span.first + i + 0.5) * scale, inverse = 1 / support, total = 0;
        int low = MAX(0, (int)(centre - support + 0.5));
        int high = MIN(span.count, (int)(centre + support + 0.5));
        int at = span.flip ? span.size - 1 - i : i;
#define WEIGHT(j) MAX(0.0, 1 - fabs(((j)-centre + 0.5) * inverse))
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
    if (for_rows) pack_weights(f);
    return true;
}

void free_filter(Filter *f) {
    free(f->starts);
    free(f->weights);
    free(f->packed);
}

#ifdef X86
#define INLINE_AVX2 __attribute__((target("avx2"), always_inline)) static inline

/* Two output pixels, as four 32-bit channels in each lane. */
INLINE_AVX2 __m256i two_pixels(const uint8_t *a, const uint8_t *b, const __m256i *weights,
                               int taps) {
    const __m128i first_two = _mm_setr_epi8(0, -9, 4, -9, 1, -9, 5, -9, 2, -9, 6, -9, 3, -9, 7, -9);
    __m256i high = _mm256_setzero_si256(), low = _mm256_set1_epi32(HALF);
    for (int t = 0; t < taps; t += 2, weights += 2) {
        const int at = t / 4 * 16; /* One load serves four taps. */
        __m256i pixels = _mm256_loadu2_m128i((const void *)(b + at), (const void *)(a + at));
        __m128i order = _mm_add_epi8(first_two, _mm_set1_epi8(t % 4 * 4));
        pixels = _mm256_shuffle_epi8(pixels, _mm256_broadcastsi128_si256(order));
        high = _mm256_add_epi32(high, _mm256_madd_epi16(pixels, weights[0]));
        low = _mm256_add_epi32(low, _mm256_madd_epi16(pixels, weights[1]));
    }
    return _mm256_srli_epi32(_mm256_add_epi32(_mm256_slli_epi32(high, SPLIT), low), BITS);
}

INLINE_AVX2 void row_avx2(const Filter *f, int taps, const uint8_t *rgbx, uint8_t *rgb) {
    const __m256i without_x = _mm256_set1_epi64x(0x060504020100),
                  *weights = (const void *)f->packed;
    const int32_t *at = f->starts, *end = at + f->size;
    for (; at < end; at += 4, rgb += 12, weights += 2 * taps) {
        __m256i even = two_pixels(rgbx + 4L * at[0], rgbx + 4L * at[2], weights, taps);
        __m256i odd = two_pixels(rgbx + 4L * at[1], rgbx + 4L * at[3], weights + taps, taps);
        __m256i four = _mm256_packus_epi32(even, odd);
        four = _mm256_shuffle_epi8(_mm256_packus_epi16(four, four), without_x);
        _mm_storeu_si128((__m128i *)rgb, _mm256_castsi256_si128(four));
        _mm_storeu_si128((__m128i *)(rgb + 6), _mm256_extracti128_si256(four, 1));
    }
}

__attribute__((target("avx2"))) static void resize_row_avx2(const Filter *f, const uint8_t *rgbx,
                                                            uint8_t *rgb) {
    /* Most crops of a photograph have 2 or 4 taps, and a constant lets the loop be unrolled. */
    if (f->taps == 2) row_avx2(f, 2, rgbx, rgb);
    else if (f->taps == 4) row_avx2(f, 4, rgbx, rgb);
    else row_avx2(f, f->taps, rgbx, rgb);
}
#endif

void skip_inputs(Filter *f, int count) {
    for (int i = 0; i < f->size; i++) f->starts[i] -= count;
}

/* `rgbx` has room for `taps` more pixels past its end. */
void resize_row(const Filter *f, const uint8_t *rgbx, uint8_t *rgb) {
#ifdef X86
    if (__builtin_cpu_supports("avx2")) {
        resize_row_avx2(f, rgbx, rgb);
        return;
    }
#endif
    for (int i = 0; i < f->size; i++) {
        const uint8_t *in = rgbx + 4 * f->starts[i];
        int32_t sums[3] = {HALF, HALF, HALF};
        for (int t = 0; t < f->taps; t++)
            for (int c = 0; c < 3; c++) sums[c] += f->weights[i * f->taps + t] * in[4 * t + c];
        for (int c = 0; c < 3; c++) rgb[3 * i + c] = MIN(sums[c] >> BITS, 255);
    }
}

/* Inlined with a constant `taps`, this becomes one pass over the row. */
static inline void mix_rows(int taps, const int32_t *weights, const uint8_t *restrict rows,
                            int length, uint8_t *restrict out) {
    for (int x = 0; x < length; x++) {
        int32_t sum = HALF;
        for (int t = 0; t < taps; t++) sum += weights[t] * rows[(size_t)t * length + x];
        out[x] = sum >> BITS;
    }
}

WITH_AVX2 static void mix_all_rows(const Filter *f, const uint8_t *rows, uint8_t *out) {
    enum { BLOCK = 1024 };
    const int length = 3 * f->size;
    for (int i = 0; i < f->size; i++, out += length) {
        const uint8_t *in = rows + (size_t)(f->starts[i] - f->low) * length;
        const int32_t *weights = f->weights + i * f->taps;
        int taps = f->taps;
        while (!weights[taps - 1]) taps--;
        if (taps == 2) mix_rows(2, weights, in, length, out);
        else if (taps == 3) mix_rows(3, weights, in, length, out);
        else if (taps == 4) mix_rows(4, weights, in, length, out);
        else
            for (int left = 0; left < length; left += BLOCK) {
                const int count = MIN(BLOCK, length - left);
                int32_t sums[BLOCK];
                for (int x = 0; x < count; x++) sums[x] = HALF;
                for (size_t t = 0; t < (size_t)taps; t++)
                    for (int x = 0; x < count; x++)
                        sums[x] += weights[t] * in[t * length + left + x];
                for (int x = 0; x < count; x++) out[left + x] = MIN(sums[x] >> BITS, 255);
            }
    }
}

/* `rows` starts at row `low`, and each is as long as the square output's. This only passes the call
 * on, because Clang 14 cannot export a function that has a version for AVX2. */
void resize_columns(const Filter *f, const uint8_t *rows, uint8_t *out) {
    mix_all_rows(f, rows, out);
}
