"""Evaluates `wmt` in any framework: it crops each batch, scores its tokens and translates it.

In the names of arrays, B is the sentences, K the beams, C the candidates for the next token, and M
the keys of attention: the source's tokens, or the slots of the decoder's cache.
"""

import abc
import functools
from typing import Any

import numpy as np

from algoperf import spec
from algoperf.backends.base import Backend
from algoperf.data.datasets.wmt import SIDES
from algoperf.data.formats.tokenizer import END
from algoperf.workloads.base import Workload
from algoperf.workloads.wmt_transformer import beams, buckets
from algoperf.workloads.wmt_transformer.task import NOT_FINITE, WmtTask


class Translator(Workload):
    """Serves as the base class of the translation workloads, and runs their evals.

    Each framework implements the four abstract methods, which run on the device. The decoding
    `state` that they pass along has a row for each sentence.
    """

    task: WmtTask

    @abc.abstractmethod
    def token_metrics(self, params: Any, batch: spec.Batch) -> dict[str, spec.Tensor]:
        """Returns each target token's loss and accuracy, given the true tokens before it."""

    @abc.abstractmethod
    def start_decoding(self, params: Any, inputs_BM: spec.Tensor, slots: int) -> Any:
        """Encodes the source sentences, and returns a state whose cache has `slots` free slots."""

    @abc.abstractmethod
    def decode_step(
        self,
        params: Any,
        state: Any,
        tokens_BK: spec.Tensor,
        positions_BK: spec.Tensor,
        visible_BKM: spec.Tensor,
    ) -> tuple[Any, spec.Tensor, spec.Tensor]:
        """Decodes a token, and returns the new state and the results of `beams.Decoder.step`."""

    @abc.abstractmethod
    def resized(self, state: Any, rows: spec.Tensor, slots: int) -> Any:
        """Returns the state of only the sentences in `rows`, with its cache grown to `slots`."""

    @functools.cached_property
    def buckets(self) -> buckets.Buckets:
        backend = self._backend
        return buckets.for_compilers(backend.device_count) if backend.is_spmd else buckets.EAGER

    def model_inputs(self, batch: spec.Batch) -> spec.Batch:
        return {name: array for name, array in batch.items() if name.startswith(SIDES)}

    def translate(
        self, params: Any, inputs_BM: np.ndarray, end: int = END
    ) -> dict[int, beams.Translation]:
        """Returns the translation of each row that is not all padding, by row number."""
        if not (is_sentence_B := np.count_nonzero(inputs_BM, axis=1) > 0).any():
            return {}
        decoder = _Decoder(self, self._backend, params, inputs_BM)
        return beams.search(decoder, is_sentence_B, self.task.max_length, end, self.buckets)

    def example_metrics(
        self,
        params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        batch: spec.Batch,
        rng: spec.RandomState,
    ) -> dict[str, np.ndarray]:
        """Returns the metrics of each token, and the translations and references for BLEU.

        The work is done on a cropped batch, and the results are padded back to the full length.
        """
        backend, (rows, full_length) = self._backend, batch["targets"].shape
        inputs, targets = (backend.to_host(batch[side]) for side in SIDES)
        used_length = np.flatnonzero((inputs | targets).any(axis=0)).max(initial=0) + 1
        length = self.buckets.lengths.fit(int(used_length), full_length)
        inputs, targets = inputs[:, :length], targets[:, :length]

        cropped = {"inputs": backend.from_host(inputs), "targets": backend.from_host(targets)}
        teacher_forced = self.token_metrics(params, cropped)
        backend.flush()
        padding = (0, 0), (0, full_length - length)
        metrics = {
            name: np.pad(backend.to_host(values), padding)
            for name, values in teacher_forced.items()
        }

        translations = np.zeros((rows, full_length), np.int32)
        for row, (ids, score) in self.translate(params, inputs).items():
            translations[row, : len(ids)] = NOT_FINITE if np.isnan(score) else ids
        return metrics | {"translations": translations, "references": np.pad(targets, padding)}

    def _heaviest_eval_work(
        self,
        params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        batch: spec.Batch,
        rng: spec.RandomState,
    ) -> Any:
        """Scores sentences of the full length, and decodes one step with a cache of full size."""
        inputs_BM = batch["inputs"]
        slots, beam_K = beams.BEAMS * inputs_BM.shape[1], np.zeros(beams.BEAMS, np.int32)
        teacher_forced = self.token_metrics(params, {side: batch[side] for side in SIDES})
        rows = self._backend.from_host(np.arange(len(inputs_BM), dtype=np.int32))
        state = self.resized(self.start_decoding(params, inputs_BM, slots), rows, slots)
        tokens_BK = self._backend.from_host(np.tile(beam_K, (len(inputs_BM), 1)))
        visible_BKM = self._backend.from_host(np.ones((*tokens_BK.shape, slots), bool))
        return teacher_forced, self.decode_step(params, state, tokens_BK, tokens_BK, visible_BKM)


class _Decoder:
    """Implements `beams.Decoder`, by copying the search's arrays to the device and back."""

    def __init__(
        self, model: Translator, backend: Backend, params: Any, inputs_BM: np.ndarray
    ) -> None:
        self._model, self._backend, self._params = model, backend, params
        self.steps = inputs_BM.shape[1]  # A translation is about as long as its source.
        slots = beams.BEAMS * self.steps
        self._state = model.start_decoding(params, backend.from_host(inputs_BM), slots)
        backend.flush()

    def step(
        self, tokens_BK: np.ndarray, position: int, visible_BKM: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        # The position goes as an array, so that one compiled program serves all positions.
        arrays = tokens_BK, np.full_like(tokens_BK, position), visible_BKM
        self._state, log_probs_BKC, ids_BKC = self._model.decode_step(
            self._params, self._state, *map(self._backend.from_host, arrays)
        )
        self._backend.flush()
        return self._backend.to_host(log_probs_BKC), self._backend.to_host(ids_BKC)

    def resize(self, rows: np.ndarray, steps: int) -> None:
        self.steps, device_rows = steps, self._backend.from_host(rows.astype(np.int32))
        self._state = self._model.resized(self._state, device_rows, beams.BEAMS * steps)
        self._backend.flush()
