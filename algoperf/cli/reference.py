"""Prints docs/flags.md: `python -m algoperf.cli.reference > docs/flags.md`."""

from algoperf.cli import flags
from algoperf.cli.main import COMMANDS, module_of
from algoperf.runner.settings import PlaceSettings

_HEAD = """\
# Flags

<!-- Made by `python -m algoperf.cli.reference > docs/flags.md`. Edit the settings classes. -->

Every command takes absl's syntax: `--name=value`, `--name value` or `-name=value`, and for a switch
`--name`, `--noname` or `--name=true|false`. The last of a repeated flag wins. An empty value
leaves the default, but is an error for a number. `--flagfile=PATH` reads one flag from each line.
`python submission_runner.py` is `algoperf run`, and `python -m algoperf` is `algoperf`.

JSON files and flag files may be UTF-8, UTF-16 or Windows-1252, with any line ending, up to 1 MiB.
JSON may have comments and trailing commas, and nest 16 levels deep.

| Exit status | Meaning |
| --- | --- |
| 0 | Done. A missed target is a result. |
| 1 | Something failed, such as a trial whose submission raised an error. |
| 2 | Bad usage or input. The message says what to change. |
| 143 | Stopped by SIGINT, SIGTERM or SIGUSR2. |
"""


def markdown() -> str:
    lines = [_HEAD]
    listed: dict[type, str] = {}
    for name, summary in COMMANDS.items():
        settings = module_of(name).Settings
        lines.append(f"## algoperf {name}\n\n`{flags.usage(name, settings)}`\n\n{summary}\n")
        if listed.setdefault(settings, name) != name:
            lines.append(f"It takes the flags of `algoperf {listed[settings]}`.\n")
            continue
        rows = list(flags.describe(settings))
        if name != "run" and issubclass(settings, PlaceSettings):
            lines.append(
                "It also takes the flags of `run` from `--data_dir` to `--bucket_timeout_sec`.\n"
            )
            rows = [row for row in rows if row not in list(flags.describe(PlaceSettings))]
        lines += ["| Flag | Default | Meaning |", "| --- | --- | --- |"]
        for syntax, default, meaning in rows:
            cells = (cell.replace("|", "\\|") for cell in (f"`{syntax}`", default, meaning))
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown(), end="")
