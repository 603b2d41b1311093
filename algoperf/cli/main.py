"""Chooses the command, and turns its outcome into an exit status."""

import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

import algoperf
from algoperf.errors import BAD_USAGE, DONE, FAILED, STOPPED, UsageError, did_you_mean

COMMANDS = {
    "run": "Time a submission on a workload.",
    "check": "Find a submission's mistakes in minutes, with no data and no accelerator.",
    "estimate": "Forecast a submission's memory and cost on hardware that is not here.",
    "selftest": "Exercise this machine's devices with real workloads, and report what works.",
    "new": "Copy a built-in algorithm into a folder, to edit.",
    "score": "Rank the submissions in a folder of results, with error bars.",
    "report": "Score a folder, and write a page, figures and tables about it.",
    "suite run": "Run many trials from one file: here, on Slurm or through XPK.",
    "suite status": "Show how the jobs of a suite stand.",
    "suite cancel": "Stop the jobs of a suite.",
    "calibrate": "Set targets and budgets for a workload, or for a suite on this machine.",
    "data prepare": "Download, check and unpack data sets.",
    "data verify": "Read all of a data set, and list every bad file.",
    "data pack": "Turn ImageNet's class folders into shuffled TFDS shards.",
    "bench input": "Measure, or tune, the input pipeline alone.",
    "bench step": "Time steps on fake and on real data, and name the bottleneck.",
    "list": "Show the built-in workloads, algorithms, suites and presets.",
    "doctor": "Show what is installed, and what would be faster.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_USAGE
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        sys.stdout = None
        return FAILED
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return STOPPED


def module_of(command: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{command.replace(' ', '_')}")


def _dispatch(arguments: list[str]) -> int:
    from algoperf.cli import flags

    name = arguments[0] if arguments else "--help"
    if is_group := any(command.startswith(f"{name} ") for command in COMMANDS):
        name = " ".join(arguments[:2])
    if name in (*flags.HELP, "help") or (is_group and name.split()[-1] in flags.HELP):
        lines = "".join(f"  {command:14}{summary}\n" for command, summary in COMMANDS.items())
        print(f"usage: algoperf COMMAND [--flag=value ...]\n\n{lines}")
        print("`algoperf COMMAND --help` lists the flags of a command.")
        return DONE
    if name == "--version":
        print(f"algoperf {algoperf.__version__}")
        return DONE
    if name not in COMMANDS:
        hint = (
            "" if is_group else did_you_mean(name, COMMANDS)
        ) or f" The commands are {', '.join(COMMANDS)}."
        raise UsageError(f"There is no command {name!r}.{hint}")

    command = module_of(name)
    if flags.HELP & set(arguments):
        print(f"usage: {flags.usage(name, command.Settings)}\n\n{COMMANDS[name]}\n")
        print(flags.help_text(command.Settings))
        return DONE
    status: int = command.main(flags.parse(command.Settings, arguments[len(name.split()) :]))
    return status
