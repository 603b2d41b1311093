"""Recognises ImageNet in the layouts in which people have it, on a disk or in a bucket.

`detect` tries each layout in turn, and words the refusals. The layouts are of three kinds:

- `folders`: a train split in class folders, beside a validation split that may be flat.
- `trees`: any other tree of images, which their names or a file of `label_files` label.
- `shards`: files that each hold many images. `data/prepare/imagenet_readers.py` reads those.

Whatever the layout, `classes` decides which class each image's label stands for.
"""
