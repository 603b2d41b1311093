"""Compares what a run would read from two folders."""

import numpy as np

from algoperf.data.datasets.imagenet import find_stores
from algoperf.data.options import DataOptions, InputOptions


def stored(place, num_classes=1000):
    """Returns each split's labels and encoded images, in the order in which they are stored."""
    stores = find_stores(DataOptions(data_dir=InputOptions().locate(place)), num_classes)
    splits = {"train": stores.train, "validation": stores.validation, "test": stores.test}
    return {
        name: [image.read()[::-1] for image in store.request(np.arange(len(store))).result()]
        for name, store in splits.items()
        if store
    }


def labelled_images(place, num_classes=1000):
    return {split: sorted(images) for split, images in stored(place, num_classes).items()}
