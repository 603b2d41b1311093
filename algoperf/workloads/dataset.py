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
        return {k: f"{len(s)} examples, checksum {s.checksum():08x}" for k, s in self.whole.items()}


def open_dataset(task: Task, options: DataOptions) -> Dataset:
    if options.fake:
        splits = task.fake_splits()
    else:
        splits = task.open_splits(options if options.need_test else replace(options, test_dir=None))
    found = {"train": splits.train, "validation": splits.validation}
    unofficial = list(splits.unofficial)
    if task.num_test_examples and options.need_test:
        if splits.test is None:
            unofficial.append("there is no test set")
        else:
            found["test"] = splits.test

    sources = {}
    for split, source in found.items():
        wanted = getattr(task, f"num_{split}_examples")
        sources[split] = source.at_most(wanted)
        if len(source) != wanted and not options.fake:
            used = f"of which {wanted:,} are used" if len(source) > wanted else f"not {wanted:,}"
            unofficial.append(f"the {split} split has {len(source):,} examples, {used}")
    sources |= {split: task.scored(its) for split, its in sources.items() if split != "train"}
    count = eval_train_count(task, len(sources["validation"]))
    sources["eval_train"] = task.eval_train(sources["train"], count)
    shelf = EvalCache(options.inputs.eval_cache_bytes, options.inputs.cache_dir)
    for split, source in sources.items():
        if split != "train" and source.needs_decoding:
            sources[split] = CachedSource(source, shelf)

    counts = {f"num_{split}_examples": len(source) for split, source in sources.items()}
    fitted = replace(task, **{"num_test_examples": None} | counts)  # type: ignore[arg-type]
    return Dataset(
        task=fitted, sources=sources, whole=found, unofficial=unofficial, facts=splits.facts
    )


def eval_train_count(task: Task, validation_count: int) -> int:
    whole_batches = -(-validation_count // task.eval_batch_size) * task.eval_batch_size
    return task.num_eval_train_examples or whole_batches
