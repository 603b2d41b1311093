"""Decides which version of the rules applies, and which workloads count for a score."""

import collections
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from algoperf import rules
from algoperf.errors import UsageError, did_you_mean
from algoperf.fields import as_names
from algoperf.scoring import targets
from algoperf.scoring.caveats import Caveat
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Notes
from algoperf.scoring.options import ScoringOptions
from algoperf.scoring.targets import WorkloadTargets


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """The rules, workloads and targets that a leaderboard is scored by."""

    rules: rules.Rules
    base: list[str]  # A score averages over these workloads, whether or not an entry ran them.
    held_out: dict[str, str]  # Maps each held-out variant to its base workload.
    targets: dict[str, WorkloadTargets]  # This also has workloads that do not count.

    @property
    def scored(self) -> list[str]:
        """Returns every workload that affects a score: the base ones and the held-out ones."""
        return sorted([*self.base, *self.held_out])

    def budget_sec(self, workload: str, ruleset: str | None) -> float | None:
        """Returns the time that a trial may use under a tuning ruleset, or None if unknown."""
        budget = self.targets[workload].budget_sec
        return budget and self.rules.budget_factor(ruleset) * budget


def versions_of(trial: TrialLog) -> list[str]:
    """Returns the versions of the rules that a trial may have run under.

    The reference records no version, so its trials are recognised by the budget that they record.
    """
    if trial.facts.rules:
        return [trial.facts.rules]
    name, budget = trial.place.workload, trial.facts.budget_sec
    if budget is None or name not in rules.load().workloads:
        return list(rules.VERSIONS)
    return [
        version
        for version in rules.VERSIONS
        if rules.load(version).workloads[name].get("max_allowed_runtime_sec") == budget
    ]


def choose(trials: Sequence[TrialLog], options: ScoringOptions, notes: Notes) -> Benchmark:
    """Returns the rules, workloads and targets to score by, from the options and the trials."""
    chosen_rules = rules.load(options.rules or _implied_version(trials, options))
    trials_by_workload = collections.defaultdict(list)
    for trial in trials:
        if trial.facts.has_evals:
            trials_by_workload[trial.place.workload].append(trial)
    workloads_run = set(trials_by_workload)

    base, variants = list(chosen_rules.base_workloads), list(chosen_rules.held_out_workloads)
    known_targets = targets.from_rules(chosen_rules)
    predefined = {*base, *chosen_rules.bases}  # What trials record cannot change these targets.
    if options.workload_targets:
        file = targets.read_targets_file(options.workload_targets, chosen_rules)
        base, variants, known_targets = file.base, file.held_out, file.targets
        predefined |= {*base, *variants}
    for name in sorted(workloads_run - predefined):
        own_trials, needs_target = trials_by_workload[name], options.by != "best"
        if recorded := targets.from_records(name, own_trials, chosen_rules, notes, needs_target):
            known_targets[name] = recorded
    notes.add_list(
        "These workloads are left out of the scores, because no target is known for them. You can "
        "give one in --workload_targets:",
        workloads_run - known_targets.keys(),
    )

    held_out = {name: _base_of(name, base) for name in variants} if options.held_out else {}
    scorable = workloads_run & known_targets.keys()
    if requested := as_names(options.workloads):
        base, held_out = _requested_workloads(
            requested, held_out, known_targets, workloads_run, notes
        )
    elif workloads_run.isdisjoint(base) and not (options.workload_targets or options.against):
        base, held_out = _fall_back_to_workloads_run(scorable, notes), {}
    else:
        notes.add_list(
            "These workloads were run, but do not count towards the scores. To score them, name "
            "them in --workloads:",
            scorable - {*base, *held_out},
        )
    if workloads_run.isdisjoint(base):
        raise UsageError(
            f"The logs have no trial of any workload that is scored ({', '.join(base)}). They "
            f"have trials of {', '.join(sorted(workloads_run))}. Name some of those in "
            "--workloads."
        )
    benchmark = Benchmark(
        rules=chosen_rules, base=sorted(base), held_out=held_out, targets=known_targets
    )
    _note_departures(benchmark, options, notes)
    notes.add_findings(
        "These trials have lost their evals, so their workloads are left out of the scores:",
        (
            (trial.place.submission, f"{trial.place.folder} {flaw}")
            for trial in trials
            if trial.place.workload not in (*workloads_run, *benchmark.scored)
            for flaw in trial.facts.flaws
        ),
        Caveat.DAMAGED,
    )
    return benchmark


def _note_departures(benchmark: Benchmark, options: ScoringOptions, notes: Notes) -> None:
    """Notes if --workload_targets or --noheld_out has changed what the rules would score."""
    if any(note.caveat is Caveat.OTHER_WORKLOADS for note in notes):
        return
    official, workloads = targets.from_rules(benchmark.rules), benchmark.scored
    has_official_workloads = set(workloads) == {
        *benchmark.rules.base_workloads,
        *benchmark.rules.held_out_workloads,
    }
    if not has_official_workloads or any(
        benchmark.targets[name].validation != official[name].validation for name in workloads
    ):
        flag = "--workload_targets" if options.workload_targets else "--noheld_out"
        notes.add(
            f"With {flag}, the workloads or targets are not those of rules "
            f"{benchmark.rules.version}, so these are not benchmark scores.",
            Caveat.OTHER_WORKLOADS,
        )


def _implied_version(trials: Sequence[TrialLog], options: ScoringOptions) -> str:
    """Returns the version of the rules that fits the most trials, or the newest in a tie."""
    if options.against or targets.is_for_rules_05(options.workload_targets):
        return "0.5"
    evaluated = [trial for trial in trials if trial.facts.has_evals]
    votes = collections.Counter(version for trial in evaluated for version in versions_of(trial))
    held_out = rules.load("0.5").held_out_workloads
    ran_held_out = any(
        trial.place.workload in held_out and trial.facts.budget_sec for trial in evaluated
    )
    # Some budgets are the same under 0.5 and 0.6, but only 0.5 has held-out workloads.
    if ran_held_out and votes["0.5"] == votes["0.6"] > votes["1.0"]:
        votes["0.5"] += 1
    return max(reversed(rules.VERSIONS), key=votes.__getitem__)


def _base_of(variant: str, base: list[str]) -> str:
    """Returns the longest of the base workloads' names that the variant's name starts with."""
    candidates = [name for name in base if variant.startswith(f"{name}_")]
    if not candidates:
        raise UsageError(
            f"--workload_targets: the held-out workload {variant} must be named <base>_<suffix>, "
            "after one of the base_workloads."
        )
    return max(candidates, key=len)


def _requested_workloads(
    requested: list[str],
    held_out: dict[str, str],
    known_workloads: Collection[str],
    workloads_run: Collection[str],
    notes: Notes,
) -> tuple[list[str], dict[str, str]]:
    """Returns the base and the held-out workloads for the names in --workloads.

    A base workload brings its held-out variant along. Any other variant counts as a base itself.
    """
    requested = [
        n if n in known_workloads else n.removesuffix("_jax").removesuffix("_pytorch")
        for n in requested
    ]
    for name in requested:
        if name not in known_workloads:
            hint = did_you_mean(name, known_workloads) or " --workload_targets can give one."
            raise UsageError(f"--workloads: no target is known for {name!r}.{hint}")
    held_out = {variant: base for variant, base in held_out.items() if base in requested}
    if held_out and not any(
        variant in workloads_run or variant in requested for variant in held_out
    ):
        notes.add(
            "No entry ran a held-out variant of these workloads. So they are scored without their "
            "variants, although the rules count the two only together."
        )
        held_out = {}
    base = [name for name in dict.fromkeys(requested) if name not in held_out]
    notes.add(
        f"The scores cover only {', '.join(base)}, so they are not benchmark scores.",
        Caveat.OTHER_WORKLOADS,
    )
    return base, held_out


def _fall_back_to_workloads_run(names: Collection[str], notes: Notes) -> list[str]:
    """Returns the workloads that were run as the base ones, and notes that it did so."""
    if not names:
        raise UsageError(
            "No target is known for any workload that was run. Give targets in --workload_targets; "
            "see docs/scoring.md."
        )
    notes.add(
        "No entry ran any of the benchmark's base workloads, so these are not benchmark scores. "
        f"They cover the workloads that were run: {', '.join(sorted(names))}. To keep that set "
        "the same as you add results, name it in --workloads.",
        Caveat.OTHER_WORKLOADS,
    )
    return list(names)
