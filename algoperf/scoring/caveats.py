"""Names the kinds of caveat that go with a score into every table, figure and export."""

import enum


class Caveat(enum.Enum):
    """A reason not to take a score at face value, with its label and a clause that explains it.

    The most serious come first. The notes say which trials are concerned.
    """

    UNOFFICIAL = "unofficial", "the results depart from the benchmark's rules"
    DAMAGED = "damaged", "some logs are damaged, or contradict their trial's other records"
    UNFINISHED = "unfinished", "some trials failed, or have not finished"
    POOLED = "pooled", "the trials differ in their code, search space or settings"
    SAME_SEED = "same seed", "some studies share a seed, so they are not independent"
    TRIVIAL_TARGET = "trivial target", "the untrained model met a target at its first eval"
    DOUBTFUL = "doubtful", "some trials' hits or misses are in doubt"
    OUTLYING_STEPS = (
        "outlying steps",
        "so few steps suggest that each is many updates, so the counts may not compare",
    )
    STOPPED_AT_TARGET = (
        "stopped at target",
        "some trials stopped at the target, short of the best value that the budget allows",
    )
    SEARCH_EDGE = (
        "search edge",
        "the best hyperparameters lie at an edge of the search, so more tuning may do better",
    )
    NOT_COMPARABLE = (
        "not comparable",
        "the trials may differ in hardware, harness, ruleset, rules or targets",
    )
    INCOMPLETE = "incomplete", "workloads, studies or trials are missing or extra"
    OTHER_WORKLOADS = "other workloads", "the workloads or targets are not the benchmark's set"

    def __init__(self, label: str, meaning: str) -> None:
        self.label, self.meaning = label, meaning


# --strict refuses logs that have one of these.
REFUSED_IF_STRICT = (
    *(Caveat.DAMAGED, Caveat.UNFINISHED, Caveat.POOLED, Caveat.SAME_SEED),
    Caveat.INCOMPLETE,
)
# One of these adds a column even to the files that otherwise have the reference's columns.
SERIOUS = (
    *(Caveat.UNOFFICIAL, Caveat.DAMAGED, Caveat.UNFINISHED, Caveat.POOLED, Caveat.SAME_SEED),
    Caveat.TRIVIAL_TARGET,
)


UNDERSTATED = f"These values are understated: {Caveat.STOPPED_AT_TARGET.meaning}."
