"""Parses absl's flag syntax into a dataclass of settings."""

import dataclasses
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from absl import flags, logging  # noqa: F401 - importing logging defines its flags

from algoperf.errors import UsageError, did_you_mean
from algoperf.fields import from_text, types_of
from algoperf.user_files import read_text

SettingsT = TypeVar("SettingsT")

HELP = {"-h", "-help", "--help", "--helpshort", "--helpfull"}
_LOGGING_FLAGS = ("verbosity", "logtostderr", "alsologtostderr", "stderrthreshold", "log_dir")
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?:^|\s)(?:#|//).*""")
_MAX_FLAG_FILES = 100


def parse(kind: type[SettingsT], arguments: Sequence[str]) -> SettingsT:
    fields, types = _own_fields(kind), types_of(kind)
    passing = [f for f in dataclasses.fields(kind) if f not in fields]  # type: ignore[arg-type]
    values = flags.FlagValues()
    values.set_gnu_getopt(True)
    for owner in (kind, *(field.metadata["of"] for field in passing)):
        its = types_of(owner)
        for field in (field for field in _own_fields(owner) if field.name not in values):
            _define(values, field, its[field.name])
    known = list(values)
    for name in _LOGGING_FLAGS:
        values[name] = flags.FLAGS[name]
    try:
        _, *stray = values(["algoperf", *_expand_flag_files(arguments, [])])
    except flags.UnrecognizedFlagError as error:
        name = error.flagname.replace("-", "_")
        hint = did_you_mean(name, known, "--") or " --help lists the flags."
        raise UsageError(f"There is no flag --{error.flagname}.{hint}") from None
    except flags.Error as error:
        raise UsageError(f"{str(error).rstrip('.')}.") from None
    for field in (field for field in fields if "positional" in field.metadata):
        if stray and not values[field.name].value:
            values[field.name].value = stray.pop(0)
        if stray and stray[0].lower() not in ("true", "false"):
            word = field.metadata["positional"]
            advice = " Name the folder above them, or put links to them in a new one."
            raise UsageError(
                f"Give one {word}, but there is also {stray[0]!r}.{advice * (word == 'DIR')}"
            )
    if stray:
        raise UsageError(
            f"{stray[0]!r} is not a flag. Write --name=value, and --name=true or --name=false "
            "for a switch."
        )
    given = {
        field.name: _value(field, types[field.name], values[field.name].value) for field in fields
    }
    if absent := [f"--{f.name}" for f in fields if _is_required(f) and given[f.name] is None]:
        raise UsageError(f"These flags are required: {', '.join(absent)}. --help describes them.")
    taken = set(given)
    return kind(
        **given, **{field.name: _forwarded_flags(field, values, taken) for field in passing}
    )


def describe(kind: type) -> Iterator[tuple[str, str, str]]:
    """Each flag's syntax, default and meaning."""
    types = types_of(kind)
    for field in sorted(_own_fields(kind), key=lambda field: not _is_required(field)):
        placeholder = {bool: "", int: "=N", float: "=N", Path: "=PATH", str: "=TEXT"}[
            types[field.name]
        ]
        if choices := field.metadata.get("choices"):
            placeholder = f"={'|'.join(choices)}"
        default = "" if field.default is None else str(field.default).lower()
        default = "required" if _is_required(field) else default
        yield f"--{field.name}{placeholder}", default, field.metadata["help"]
    for field in (field for field in dataclasses.fields(kind) if "of" in field.metadata):
        if field.metadata["refused"]:
            yield "--NAME=VALUE", "", "Any other flag of `algoperf run` goes to each job."
        else:
            yield from describe(field.metadata["of"])


def usage(command: str, kind: type) -> str:
    positionals = (field.metadata.get("positional") for field in dataclasses.fields(kind))
    return " ".join(["algoperf", command, *filter(None, positionals), "[--flag=value ...]"])


def help_text(kind: type) -> str:
    return "\n".join(
        f"  {syntax}{f'  ({default})' if default else ''}\n"
        + textwrap.fill(meaning, 80, initial_indent=" " * 6, subsequent_indent=" " * 6)
        for syntax, default, meaning in describe(kind)
    )


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING


def _own_fields(kind: type) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if "of" not in field.metadata]


def _forwarded_flags(
    field: dataclasses.Field[Any], values: flags.FlagValues, taken: set[str]
) -> dict[str, Any]:
    kind, refused = field.metadata["of"], field.metadata["refused"] or {}
    types, given = types_of(kind), {}
    for its in (its for its in _own_fields(kind) if its.name not in taken):
        if _is_set(types[its.name], text := values[its.name].value):
            if its.name in refused:
                raise UsageError(f"--{its.name} cannot be given here. {refused[its.name]}")
            given[its.name] = from_text(its, types[its.name], text)
    taken |= types.keys()
    return given


def _define(values: flags.FlagValues, field: dataclasses.Field[Any], kind: type) -> None:
    name, meaning = field.name, field.metadata["help"]
    if kind is bool:
        flags.DEFINE_boolean(name, None, meaning, values)
    else:
        flags.DEFINE_string(name, None, meaning, values)


def _is_set(kind: type, text: Any) -> bool:
    """An empty value leaves the default, but for a number: there it is an unset shell variable."""
    return text is not None and (text != "" or kind in (int, float))


def _value(field: dataclasses.Field[Any], kind: type, given: Any) -> Any:
    if _is_set(kind, given):
        return from_text(field, kind, given)
    default = None if _is_required(field) else field.default
    return default.expanduser() if isinstance(default, Path) else default


def _expand_flag_files(arguments: Sequence[str], read: list[str]) -> Iterator[str]:
    """In place of absl's own reader, which trips on a byte-order mark and on UTF-16."""
    remaining = iter(arguments)
    for argument in remaining:
        if not (match := re.fullmatch(r"--?flagfile(?:=(.*))?", argument)):
            yield argument
            continue
        name = match[1] or next(remaining, "")
        read.append(name)
        if len(read) > _MAX_FLAG_FILES:
            raise UsageError(
                f"Over {_MAX_FLAG_FILES} flag files were named; does {name} include itself?"
            )
        text = read_text(Path(os.path.expanduser(name)), "--flagfile")
        yield from _expand_flag_files(list(_flags_in(text)), read)


def _flags_in(text: str) -> Iterator[str]:
    """One flag to a line, which may have been pasted from a shell command."""
    for line in text.splitlines():
        line = _COMMENT.sub(lambda match: match[1] or "", line)
        if not (line := line.strip().removesuffix(" \\").rstrip().removesuffix(",")):
            continue
        match = re.fullmatch(r"""(--?\w+)(?:\s*=\s*|\s+)(["']?)(.*)\2""", line)
        yield f"{match[1]}={match[3]}" if match else line
