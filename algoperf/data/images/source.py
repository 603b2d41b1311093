"""A source of images, which the C kernel or Pillow decodes. Both give the same bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from absl import logging

from algoperf.data.images import encoded, kernel
from algoperf.data.images.encoded import EncodedImage
from algoperf.data.images.kernel import Kernel
from algoperf.data.images.stores import ImageStore
from algoperf.data.images.transforms import ImageTransform
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.request import Request
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Arrays, Load, Source, allocate
from algoperf.errors import UsageError

# A rare image that the kernel declines, such as a CMYK JPEG, is not worth starting a process for.
_MAX_DECLINED_IN_THREAD = 2


def choose_kernel(decoder: str) -> Kernel | None:
    """Returns the C kernel, or None if Pillow is to decode, as the flag --decoder asks."""
    kernel_or_reason = None if decoder == "pillow" else kernel.find()
    if not isinstance(kernel_or_reason, str):
        return kernel_or_reason
    if decoder == "kernel":
        raise UsageError(
            f"--decoder=kernel cannot be used, as {kernel_or_reason}. {kernel.HOW_TO_BUILD}."
        )
    message = "Pillow decodes the images. The C kernel is faster, but %s. %s."
    logging.warning(message, kernel_or_reason, kernel.HOW_TO_BUILD)
    return None


class ImageSource(Source):
    """The images of a store, decoded and transformed into square uint8 crops, with their labels."""

    needs_decoding = overwrites_rows = True

    def __init__(
        self,
        store: ImageStore,
        transform: ImageTransform,
        num_classes: int,
        c_kernel: Kernel | None,
    ) -> None:
        self._store = store
        self._transform = transform
        self._num_classes = num_classes
        self._kernel = c_kernel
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
        return _ImageLoad(self, self._store.request(indices), seeds)

    def decode(
        self, examples: list[EncodedImage], seeds: np.ndarray | None, out: Arrays, pool: WorkerPool
    ) -> None:
        """Decodes and transforms images into `out`. Pillow takes those that the kernel declines."""
        uniforms = None if seeds is None else rng.uniforms(seeds, self._transform.DRAWS)
        labels = np.full(len(examples), -1)
        if self._kernel is not None:
            labels = self._kernel.load(examples, self._transform, uniforms, out["inputs"])
        if len(rows := np.flatnonzero(labels < 0)):
            decoded = allocate({**self.fields, "targets": ((), np.dtype(np.int64))}, len(rows))
            job = _PillowJob(
                [_cut_out(examples[row]) for row in rows],
                self._transform,
                None if uniforms is None else uniforms[rows],
            )
            if self._kernel is not None and len(rows) <= _MAX_DECLINED_IN_THREAD:
                job(decoded)
            else:
                pool.offload(job, decoded)
            out["inputs"][rows], labels[rows] = decoded["inputs"], decoded["targets"]
        if len(bad_rows := np.flatnonzero((labels < 0) | (labels >= self._num_classes))):
            row = bad_rows[0]
            raise examples[row].error(
                f"its label, {labels[row]}, is not in 0..{self._num_classes - 1}"
            )
        out["targets"][:] = labels


@dataclass
class _ImageLoad(Load):
    """Waits for the encoded images that a plan requested, and has their source decode them."""

    source: ImageSource
    request: Request[list[EncodedImage]]
    seeds: np.ndarray | None

    def __call__(self, out: Arrays, pool: WorkerPool) -> None:
        self.source.decode(self.request.wait(pool), self.seeds, out, pool)


def _cut_out(example: EncodedImage) -> tuple[EncodedImage, EncodedImage]:
    """Returns an image with only its own bytes, and a copy without bytes to name it in errors.

    Without this, a downloaded shard would be sent whole to a worker process.
    """
    if example.content is None:
        return example, example
    content = example.content[example.offset : example.offset + example.size]
    return example._replace(content=content, offset=0), example._replace(content=None)


@dataclass
class _PillowJob:
    """Decodes and transforms images with Pillow. It can be pickled for a worker process."""

    examples: Sequence[tuple[EncodedImage, EncodedImage]]  # The results of `_cut_out`.
    transform: ImageTransform
    uniforms: np.ndarray | None  # A row of random numbers for each image, or None for an eval.

    def __call__(self, out: Arrays) -> None:
        for row, (example, origin) in enumerate(self.examples):
            try:
                data, out["targets"][row] = example.read()
                image = encoded.open_image(data)
                if self.uniforms is None:
                    out["inputs"][row] = self.transform.for_eval(image)
                else:
                    uniforms = self.uniforms[row].tolist()
                    out["inputs"][row] = self.transform.for_training(image, uniforms)
            except encoded.READ_ERRORS as error:
                raise origin.error(error) from None
