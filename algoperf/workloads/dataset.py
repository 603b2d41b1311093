"""Opens a task's data, and fits the task's example counts to what is there."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from algoperf.data.options import DataOptions
from algoperf.data.pipeline.eval_cache import CachedSource, EvalCache
from algoperf.data.source import Source
from algoperf.workloads.task import Task


@dataclass(frozen=True, kw_only=True)
class Dataset:
    task: Task  # Its counts are the lengths of the sources.
    sources: dict[str, Source]
    whole: dict[str, Source]  # The splits as they were found.
    unofficial: list[str]
    facts: Mapping[str, str]

    def identity(self) -> dict[str, str]:
        """By split. A trial resumes only on the same."""
        return {
            split: f"{len(source)} examples, checksum {source.checksum():08x}"
            for split, source in self.whole.items()
        }


def open_dataset(task: Task, options: DataOptions) -> Dataset:
    if options.fake:
        splits = task.fake_splits()
    else:
        splits = task.open_splits(options if options.need_test else replace(options, test_dir=None))
    whole = {"train": splits.train, "validation": splits.validation}
    unofficial = list(splits.unofficial)
    if task.num_test_examples and options.need_test:
        if splits.test is None:
            unofficial.append("there is no test set")
        else:
            whole["test"] = splits.test

    sources = {}
    for split, source in whole.items():
        declared = getattr(task, f"num_{split}_examples")
        sources[split] = source.at_most(declared)
        if len(source) != declared and not options.fake:
            is_longer = len(source) > declared
            remark = f"of which {declared:,} are used" if is_longer else f"not {declared:,}"
            unofficial.append(f"the {split} split has {len(source):,} examples, {remark}")
    for split in sources:
        if split != "train":
            sources[split] = task.scored(sources[split])
    count = eval_train_count(task, len(sources["validation"]))
    sources["eval_train"] = task.eval_train(sources["train"], count)
    cache = EvalCache(options.inputs.eval_cache_bytes, options.inputs.cache_dir)
    for split, source in sources.items():
        if split != "train" and source.needs_decoding:
            sources[split] = CachedSource(source, cache)

    counts = {f"num_{split}_examples": len(source) for split, source in sources.items()}
    fitted_task = replace(task, **{"num_test_examples": None} | counts)  # type: ignore[arg-type]
    return Dataset(
        task=fitted_task, sources=sources, whole=whole, unofficial=unofficial, facts=splits.facts
    )


def eval_train_count(task: Task, validation_count: int) -> int:
    rounded_up = -(-validation_count // task.eval_batch_size) * task.eval_batch_size
    return task.num_eval_train_examples or rounded_up
