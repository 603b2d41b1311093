"""A source of photographs, decoded by the kernel or by Pillow. Both give the same bytes."""

import functools
from collections.abc import Sequence

import numpy as np
from absl import logging

from algoperf.data.images import encoded, kernel
from algoperf.data.images.encoded import EncodedImage
from algoperf.data.images.kernel import Kernel
from algoperf.data.images.stores import Fetch, ImageStore
from algoperf.data.images.transforms import ImageTransform
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Arrays, Load, Source, allocate
from algoperf.errors import UsageError


def choose_kernel(decoder: str) -> Kernel | None:
    found = None if decoder == "pillow" else kernel.find()
    if not isinstance(found, str):
        return found
    if decoder == "kernel":
        raise UsageError(f"--decoder=kernel cannot be used, as {found}. {kernel.HOW_TO_BUILD}.")
    message = "Pillow decodes the images. The C kernel is faster, but %s. %s."
    logging.warning(message, found, kernel.HOW_TO_BUILD)
    return None


class ImageSource(Source):
    needs_decoding = True

    def __init__(
        self, store: ImageStore, transform: ImageTransform, classes: int, native: Kernel | None
    ) -> None:
        self._store = store
        self._transform = transform
        self._classes = classes
        self._kernel = native
        self.examples_ahead, self.shard_ends = store.examples_ahead, store.shard_ends
        self.fields = {
            "inputs": ((transform.crop_size, transform.crop_size, 3), np.dtype(np.uint8)),
            "targets": ((), np.dtype(np.int32)),
        }

    def __len__(self) -> int:
        return len(self._store)

    def checksum(self) -> int:
        return self._store.checksum()

    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        return functools.partial(self._load, self._store.request(indices), seeds)

    def _load(
        self, fetch: Fetch, seeds: np.ndarray | None, out: Arrays, loaders: WorkerPool
    ) -> None:
        examples, transform = fetch(loaders), self._transform
        uniforms = None if seeds is None else rng.uniforms(seeds, transform.DRAWS)
        labels = np.full(len(examples), -1)
        if self._kernel is not None:
            labels = self._kernel.load(examples, transform, uniforms, out["inputs"])
        if len(rows := np.flatnonzero(labels < 0)):
            rest = allocate({**self.fields, "targets": ((), np.dtype(np.int64))}, len(rows))
            its_draws = None if uniforms is None else uniforms[rows]
            job = functools.partial(
                _with_pillow, [_cut_out(examples[r]) for r in rows], transform, its_draws
            )
            if (
                self._kernel is not None and len(rows) <= 2
            ):  # A rare CMYK file is not worth a process.
                job(rest)
            else:
                loaders.offload(job, rest)
            out["inputs"][rows], labels[rows] = rest["inputs"], rest["targets"]
        for row in np.flatnonzero((labels < 0) | (labels >= self._classes)):
            raise examples[row].error(f"its label, {labels[row]}, is not in 0..{self._classes - 1}")
        out["targets"][:] = labels


def _cut_out(example: EncodedImage) -> tuple[EncodedImage, EncodedImage]:
    """To be read, and to be named in an error. A whole shard must not go to another process."""
    if example.content is None:
        return example, example
    content = example.content[example.offset : example.offset + example.size]
    return example._replace(content=content, offset=0), example._replace(content=None)


def _with_pillow(
    examples: Sequence[tuple[EncodedImage, EncodedImage]],
    transform: ImageTransform,
    uniforms: np.ndarray | None,
    out: Arrays,
) -> None:
    for row, (example, origin) in enumerate(examples):
        try:
            data, out["targets"][row] = example.read()
            image = encoded.open_image(data)
            if uniforms is None:
                out["inputs"][row] = transform.for_eval(image)
            else:
                out["inputs"][row] = transform.for_training(image, uniforms[row].tolist())
        except encoded.READ_ERRORS as error:
            raise origin.error(error) from None
