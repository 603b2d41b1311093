/* The least that any decoder of a crop must do: undo the entropy coding down to its last row. */
#include <stdio.h>

#include <jpeglib.h>

void entropy_decode(const unsigned char *file, unsigned long size, unsigned rows) {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    jpeg.err = jpeg_std_error(&errors);
    jpeg_create_decompress(&jpeg);
    jpeg_mem_src(&jpeg, file, size);
    jpeg_read_header(&jpeg, TRUE);
    jpeg_start_decompress(&jpeg);
    /* A skip to the very end would decode nothing. */
    jpeg_skip_scanlines(&jpeg, rows < jpeg.output_height ? rows : jpeg.output_height - 1);
    jpeg_destroy_decompress(&jpeg);
}
