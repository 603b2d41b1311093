"""Chooses the command, and turns its outcome into an exit status."""

import importlib
import sys
from collections.abc import Sequence

import algoperf
from algoperf.errors import UsageError, did_you_mean

DONE, FAILED, BAD_USAGE, STOPPED = 0, 1, 2, 143

COMMANDS = {
    "run": "Time a submission on a workload.",
    "score": "Rank the submissions in a folder of results, with error bars.",
    "report": "Score a folder, and write a page, figures and tables about it.",
    "list": "Show the workloads and the built-in algorithms.",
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


def _dispatch(arguments: list[str]) -> int:
    from algoperf.cli import flags

    name = arguments[0] if arguments else "--help"
    if name in (*flags.HELP, "help"):
        lines = "".join(f"  {command:8}{summary}\n" for command, summary in COMMANDS.items())
        print(f"usage: algoperf COMMAND [--flag=value ...]\n\n{lines}")
        print("`algoperf COMMAND --help` lists the flags of a command.")
        return DONE
    if name == "--version":
        print(f"algoperf {algoperf.__version__}")
        return DONE
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise UsageError(f"There is no command {name!r}.{hint}")

    command = importlib.import_module(f"{__package__}.{name}")
    if flags.HELP & set(arguments):
        print(f"usage: {flags.usage(name, command.Settings)}\n\n{COMMANDS[name]}\n")
        print(flags.help_text(command.Settings))
        return DONE
    status: int = command.main(flags.parse(command.Settings, arguments[1:]))
    return status
