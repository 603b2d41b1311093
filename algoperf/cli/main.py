"""Finds the command that was asked for, runs it, and turns its outcome into an exit status."""

import errno
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

import algoperf
from algoperf.cli import streams
from algoperf.errors import BAD_USAGE, DONE, FAILED, STOPPED, OutageError, UsageError, did_you_mean

COMMANDS = {
    "run": "Train a workload with a submission, and time it to the target.",
    "check": "Find mistakes in a submission, without data or an accelerator.",
    "points": "Print the hyperparameters that a search will try, and run nothing.",
    "estimate": "Predict a submission's memory use and cost on other hardware.",
    "selftest": "Test this machine's GPUs or TPUs with short training runs.",
    "conformance": "Check that trials of the baseline follow the published runs.",
    "new": "Start a new submission as a copy of a built-in algorithm.",
    "export": "Write a submission as a folder that MLCommons' harness can run.",
    "score": "Rank the submissions in a folder of results, with error bars.",
    "report": "Score a folder of results, and write a report with figures.",
    "suite run": "Run the trials that a suite file lists: here, on Slurm or XPK.",
    "suite status": "Show the status of each job of a suite.",
    "suite cancel": "Stop the jobs of a suite that are queued or running.",
    "calibrate": "Derive targets and time budgets for a workload or a suite.",
    "data prepare": "Download data sets, verify them, and convert them for training.",
    "data verify": "Read a whole data set, and list every damaged or missing file.",
    "data pack": "Pack ImageNet's class folders into shuffled TFRecord shards.",
    "bench input": "Measure or tune the speed of data loading, without a model.",
    "bench step": "Find out whether the model or data loading is the bottleneck.",
    "list": "List the built-in workloads, algorithms, suites and presets.",
    "doctor": "Check this installation, and suggest what to add or repair.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command in `arguments`, or else in `sys.argv`, and returns its exit status."""
    with streams.outliving_their_readers():
        try:
            status = _dispatch(list(sys.argv[1:] if arguments is None else arguments))
            sys.stdout.flush()
            return status
        except UsageError as error:
            print(f"error: {error}", file=sys.stderr)
            return BAD_USAGE
        except OutageError as error:
            print(f"error: {error} Run the command again when it is back.", file=sys.stderr)
            return STOPPED
        except OSError as error:
            print(f"error: {error}", file=sys.stderr)
            return BAD_USAGE if error.errno == errno.ENAMETOOLONG else FAILED
        except KeyboardInterrupt:
            return STOPPED


def module_of(command: str) -> ModuleType:
    """Imports the module of a command, such as `data_pack.py` for "data pack".

    Commands are imported one at a time, so that none pays for the imports of the others.
    """
    return importlib.import_module(f"{__package__}.{command.replace(' ', '_')}")


def _dispatch(arguments: list[str]) -> int:
    from algoperf.cli import flags

    arguments = flags.without_local_rank(arguments)  # The launcher puts it before the command.
    name = arguments[0] if arguments else "--help"
    if is_group := any(command.startswith(f"{name} ") for command in COMMANDS):
        name = " ".join(arguments[:2])
    if name in (*flags.HELP, "help") or (is_group and name.split()[-1] in flags.HELP):
        lines = "".join(f"  {command:14}{summary}\n" for command, summary in COMMANDS.items())
        print(f"usage: algoperf COMMAND [--flag=value ...]\n\n{lines}")
        print("A submission is a training algorithm. A workload is a model, data and a target.")
        print("`algoperf COMMAND --help` lists the flags of a command.")
        return DONE
    if name == "--version":
        print(f"algoperf {algoperf.__version__}")
        return DONE
    if name not in COMMANDS:
        suggestion = "" if is_group else did_you_mean(name, COMMANDS)
        hint = suggestion or f" The commands are {', '.join(COMMANDS)}."
        raise UsageError(f"There is no command {name!r}.{hint}")

    command = module_of(name)
    if flags.HELP & set(arguments):
        print(f"usage: {flags.usage(name, command.Settings)}\n\n{COMMANDS[name]}\n")
        print(flags.help_text(command.Settings))
        return DONE
    status: int = command.main(flags.parse(command.Settings, arguments[len(name.split()) :]))
    return status
