/* randaugment.py, on a square RGB image. Python gives the fixed ops as tables that Pillow made. */
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { GREY = 128 };

static inline uint8_t blend(int base, int value) {
    int result = (int)(base + 1.9f * (value - base));
    return MIN(MAX(result, 0), 255);
}

static inline int luma(const uint8_t *p) {
    return (19595 * p[0] + 38470 * p[1] + 7471 * p[2] + 32768) >> 16;
}

static void look_up(uint8_t *image, int pixels, const uint8_t *r, const uint8_t *g,
                    const uint8_t *b) {
    for (uint8_t *p = image; p < image + 3 * pixels; p += 3)
        p[0] = r[p[0]], p[1] = g[p[1]], p[2] = b[p[2]];
}

/* `before` has a grey pixel past its end. Copying four bytes is faster than three. */
static void gather(uint8_t *image, int pixels, const uint8_t *before, const int32_t *sources) {
    for (int i = 0; i < pixels - 1; i++) memcpy(image + 3 * i, before + 3 * sources[i], 4);
    memcpy(image + 3 * (pixels - 1), before + 3 * sources[pixels - 1], 3);
}

WITH_AVX2 static void color(uint8_t *image, int pixels) {
    for (uint8_t *p = image; p < image + 3 * pixels; p += 3) {
        int grey = luma(p);
        for (int c = 0; c < 3; c++) p[c] = blend(grey, p[c]);
    }
}

WITH_AVX2 static void contrast(uint8_t *image, int pixels) {
    int64_t total = 0;
    for (int i = 0; i < pixels; i++) total += luma(image + 3 * i);
    const int mean = (int)((double)total / pixels + 0.5);
    for (int i = 0; i < 3 * pixels; i++) image[i] = blend(mean, image[i]);
}

WITH_AVX2 static void sharpness(uint8_t *restrict image, int size, const uint8_t *restrict before) {
    const int row = 3 * size;
    for (int y = 1; y < size - 1; y++) {
        const uint8_t *mid = before + y * row, *up = mid - row, *down = mid + row;
        for (int x = 3; x < row - 3; x++) {
            uint16_t sum = up[x - 3] + up[x] + up[x + 3] + mid[x - 3] + 5 * mid[x] + mid[x + 3] +
                           down[x - 3] + down[x] + down[x + 3] + 6;
            image[y * row + x] = blend(sum / 13, mid[x]);
        }
    }
}

/* AutoContrast and Equalize each make a table from a channel's histogram. */
static void by_histogram(uint8_t *image, int pixels, bool equalize) {
    int counts[3][256] = {0};
    uint8_t tables[3][256];
    for (uint8_t *p = image; p < image + 3 * pixels; p += 3)
        for (int c = 0; c < 3; c++) counts[c][p[c]]++;
    for (int c = 0; c < 3; c++) {
        int low = 0, high = 255;
        while (!counts[c][low]) low++;
        while (!counts[c][high]) high--;
        const int step = (pixels - counts[c][high]) / 255;
        const double scale = 255.0 / MAX(high - low, 1);
        for (int value = 0, below = 0; value < 256; below += counts[c][value++]) {
            int result = value;
            if (equalize && step) result = (step / 2 + below) / step;
            if (!equalize && high > low) result = (int)(value * scale - low * scale);
            tables[c][value] = MIN(MAX(result, 0), 255);
        }
    }
    look_up(image, pixels, tables[0], tables[1], tables[2]);
}

static void cutout(uint8_t *image, int size, int half, double u_left, double u_top) {
    const int left = MAX(0, 1 + u_left * (size - 1) - half),
              top = MAX(0, 1 + u_top * (size - 1) - half);
    const int width = MIN(2 * half + 1, size - left), height = MIN(2 * half + 1, size - top);
    for (int y = top; y < top + height; y++) memset(image + 3 * (y * size + left), GREY, 3 * width);
}

bool augment(const Transform *t, const double *uniforms, uint8_t *image) {
    const int size = t->size, pixels = size * size;
    uint8_t *before = malloc(3 * pixels + 4);
    if (!before) return false;
    memset(before + 3 * pixels, GREY, 4);
    for (const double *u = uniforms; u < uniforms + 8; u += 4) {
        const Op *op = &t->ops[(int)(u[0] * OPS)];
        if (op->kind == GATHER || op->kind == SHARPNESS) memcpy(before, image, 3 * pixels);
        switch (op->kind) {
        case GATHER: gather(image, pixels, before, op->sources[u[1] >= 0.5]); break;
        case TABLE: look_up(image, pixels, op->table, op->table, op->table); break;
        case COLOR: color(image, pixels); break;
        case CONTRAST: contrast(image, pixels); break;
        case SHARPNESS: sharpness(image, size, before); break;
        case AUTOCONTRAST:
        case EQUALIZE: by_histogram(image, pixels, op->kind == EQUALIZE); break;
        case CUTOUT: cutout(image, size, t->cutout_half, u[2], u[3]); break;
        }
    }
    free(before);
    return true;
}
