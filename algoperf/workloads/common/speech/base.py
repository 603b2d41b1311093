"""Defines the part of a LibriSpeech workload that is the same in both frameworks."""

from dataclasses import replace

from algoperf.data.options import DataOptions, InputOptions
from algoperf.workloads.base import Workload
from algoperf.workloads.common.speech.task import SpeechTask


class SpeechWorkload(Workload):
    """Serves as the base class of the speech workloads, and passes on their tokenizer's path."""

    task: SpeechTask

    def __init__(
        self,
        task: SpeechTask | None = None,
        inputs: InputOptions | None = None,
        *,
        tokenizer_vocab_path: str | None = None,
        use_specaug: bool = True,
    ) -> None:
        """Takes `tokenizer_vocab_path` and `use_specaug` as the reference's classes do."""
        task = task or self.task
        if not use_specaug:
            task = replace(task, model=replace(task.model, use_specaug=False))
        super().__init__(task, inputs)
        self._tokenizer_path = tokenizer_vocab_path

    def _data_options(self, data_dir: str, test_dir: str | None) -> DataOptions:
        return replace(
            super()._data_options(data_dir, test_dir), tokenizer_path=self._tokenizer_path
        )
