"""Opens a task's data, and fits the task's example counts to what is there."""

from dataclasses import dataclass, replace
from pathlib import Path

from algoperf.data import draws
from algoperf.data.source import Selection, Source, at_most
from algoperf.workloads.task import Task


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    data_dir: Path
    test_dir: Path | None = None
    fake: bool = False
    need_test: bool = True


@dataclass(frozen=True, kw_only=True)
class Dataset:
    task: Task  # Its counts are the lengths of the sources.
    sources: dict[str, Source]
    unofficial: list[str]


def open_dataset(task: Task, options: DataOptions) -> Dataset:
    if options.fake:
        splits = task.fake_splits()
    else:
        splits = task.open_splits(options.data_dir, options.test_dir if options.need_test else None)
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
        sources[split] = at_most(source, wanted)
        if len(source) != wanted and not options.fake:
            used = f"of which {wanted:,} are used" if len(source) > wanted else f"not {wanted:,}"
            unofficial.append(f"the {split} split has {len(source):,} examples, {used}")
    sources["eval_train"] = _eval_train(task, sources["train"], len(sources["validation"]))

    counts = {f"num_{split}_examples": len(source) for split, source in sources.items()}
    fitted = replace(task, **{"num_test_examples": None} | counts)  # type: ignore[arg-type]
    return Dataset(task=fitted, sources=sources, unofficial=unofficial)


def eval_train_count(task: Task, validation_count: int) -> int:
    whole_batches = -(-validation_count // task.eval_batch_size) * task.eval_batch_size
    return task.num_eval_train_examples or whole_batches


def _eval_train(task: Task, train: Source, validation_count: int) -> Source:
    """One random subset, the same in every eval of every trial, so that curves can be compared."""
    order = draws.permutation(draws.derive_seed("eval_train"), len(train))
    return Selection(train, order[: eval_train_count(task, validation_count)].copy())
