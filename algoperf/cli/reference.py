"""Generates the flag reference: `python -m algoperf.cli.reference > docs/flags.md`."""

from algoperf.cli import flags
from algoperf.cli.main import COMMANDS, module_of
from algoperf.runner.settings import InputSettings

_HEAD = """\
# Flags

<!-- Made by `python -m algoperf.cli.reference > docs/flags.md`. Edit the settings classes. -->

This page lists the flags of every command. To see those of one command in a terminal:

```console
$ algoperf run --help
```

`python -m algoperf` is the same as `algoperf`, and `python submission_runner.py` is the same as
`algoperf run`.

## How to write flags

Every command takes the flag syntax of the absl library:

- Give a value as `--name=value`, `--name value` or `-name=value`.
- Turn a switch on with `--name` or `--name=true`, and off with `--noname` or `--name=false`.
- If you repeat a flag, the last value counts.
- An empty value leaves the default in place. For a number, it is an error.
- `--flagfile=PATH` reads more flags from a file, one on each line.

Flag files and JSON files may be in UTF-8, UTF-16 or Windows-1252, with any line ending, and may be
up to 1 MiB. JSON may have comments and trailing commas, and may be nested up to 16 levels deep.

## Exit statuses

| Status | Meaning |
| --- | --- |
| 0 | The command finished. A trial that misses its target is a result, not a failure. |
| 1 | Something failed. For example, a submission raised an error during a trial. |
| 2 | A flag or an input file was wrong. The message says what to change. |
| 143 | SIGINT, SIGTERM, SIGUSR2 or a bucket's outage stopped the command. It can be run again. |
"""


def markdown() -> str:
    """Returns the whole page, with a section for each command."""
    lines = [_HEAD]
    first_command: dict[type, str] = {}
    for name, summary in COMMANDS.items():
        settings = module_of(name).Settings
        lines.append(f"## algoperf {name}\n\n`{flags.usage(name, settings)}`\n\n{summary}\n")
        if first_command.setdefault(settings, name) != name:
            lines.append(f"It takes the same flags as `algoperf {first_command[settings]}`.\n")
            continue
        rows = list(flags.describe(settings))
        if name != "run" and issubclass(settings, InputSettings):
            lines.append(
                "Besides the flags below, it takes those that say where the data is and how to "
                "read it. They are listed under [`algoperf run`](#algoperf-run), from `--data_dir` "
                "to `--bucket_timeout_sec`.\n"
            )
            rows = [row for row in rows if row not in list(flags.describe(InputSettings))]
        lines += ["| Flag | Default | Meaning |", "| --- | --- | --- |"]
        for syntax, default, meaning in rows:
            cells = (cell.replace("|", "\\|") for cell in (f"`{syntax}`", default, meaning))
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown(), end="")
