"""Opens a task's data, and fits the task's example counts to what is there."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from algoperf.data.options import DataOptions
from algoperf.data.pipeline.eval_cache import CachedSource, EvalCache
from algoperf.data.source import Source
from algoperf.workloads.task import Task


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Holds a task's data once it has been opened, with a source for each split."""

    task: Task  # Its example counts equal the lengths of the sources.
    sources: dict[str, Source]  # What training and evals read, including "eval_train".
    whole: dict[str, Source]  # The splits before they were cut to the task's counts.
    unofficial: list[str]  # The ways in which the data differs from the benchmark's.
    facts: Mapping[str, str]  # How the data is read, for the trial's records.

    def identity(self) -> dict[str, str]:
        """Returns each split's size and checksum. A trial resumes only if they are unchanged."""
        return {
            split: f"{len(source)} examples, checksum {source.checksum():08x}"
            for split, source in self.whole.items()
        }


def open_dataset(task: Task, options: DataOptions) -> Dataset:
    """Opens the task's splits, cuts them to its example counts, and adds "eval_train".

    A split of another size than the task declares is allowed, and is listed under `unofficial`.
    """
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
    """Returns how many training examples an eval measures.

    Unless the task says, it is the validation count, rounded up to whole eval batches.
    """
    rounded_up = -(-validation_count // task.eval_batch_size) * task.eval_batch_size
    return task.num_eval_train_examples or rounded_up
