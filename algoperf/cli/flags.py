"""Parses a command line in absl's flag syntax into a dataclass of settings.

`algoperf/fields.py` has the functions that declare a field as a flag.
"""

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
_LOCAL_RANK = re.compile(r"--local[-_]rank(=-?\d+)?")
_MAX_FLAG_FILES = 100


def parse(settings_class: type[SettingsT], arguments: Sequence[str]) -> SettingsT:
    """Returns the settings that the arguments give, or raises a UsageError that names the fix."""
    fields, types = _own_fields(settings_class), types_of(settings_class)
    forwarding = _forwarding_fields(settings_class)
    values = flags.FlagValues()
    values.set_gnu_getopt(True)
    for owner in (settings_class, *(field.metadata["of"] for field in forwarding)):
        owner_types = types_of(owner)
        for field in _own_fields(owner):
            if field.name not in values:
                _define(values, field, owner_types[field.name])
    flag_names = list(values)
    for name in _LOGGING_FLAGS:
        values[name] = flags.FLAGS[name]
    try:
        _, *positionals = values(["algoperf", *_expand_flag_files(arguments, [])])
    except flags.UnrecognizedFlagError as error:
        name = error.flagname.replace("-", "_")
        hint = did_you_mean(name, flag_names, "--") or " --help lists the flags."
        raise UsageError(f"There is no flag --{error.flagname}.{hint}") from None
    except flags.Error as error:
        raise UsageError(f"{str(error).rstrip('.')}.") from None
    _assign_positionals(fields, values, positionals)
    parsed = {
        field.name: _value(field, types[field.name], values[field.name].value) for field in fields
    }
    if missing := [f"--{f.name}" for f in fields if _is_required(f) and parsed[f.name] is None]:
        raise UsageError(f"These flags are required: {', '.join(missing)}. --help describes them.")
    claimed = set(parsed)
    forwarded = {field.name: _forwarded_flags(field, values, claimed) for field in forwarding}
    return settings_class(**parsed, **forwarded)


def without_local_rank(arguments: Sequence[str]) -> list[str]:
    """Returns the arguments without `--local-rank=N`, which `torch.distributed.launch` adds.

    Older versions spell it `--local_rank`. All of them also set LOCAL_RANK, which is what a run
    reads. The flag is no setting, because all ranks must have the same settings.
    """
    remaining = list(arguments)
    for index, argument in reversed(list(enumerate(arguments))):
        if match := _LOCAL_RANK.fullmatch(argument):
            if match[1]:
                del remaining[index]
            elif re.fullmatch(r"-?\d+", "".join(remaining[index + 1 : index + 2])):
                del remaining[index : index + 2]
    return remaining


def describe(settings_class: type) -> Iterator[tuple[str, str, str]]:
    """Yields the syntax, the default and the help of each flag, with the required flags first."""
    types = types_of(settings_class)
    for field in sorted(_own_fields(settings_class), key=lambda field: not _is_required(field)):
        placeholder = {bool: "", int: "=N", float: "=N", Path: "=PATH", str: "=TEXT"}[
            types[field.name]
        ]
        if choices := field.metadata.get("choices"):
            placeholder = f"={'|'.join(choices)}"
        default = "" if field.default is None else str(field.default).lower()
        default = "required" if _is_required(field) else default
        yield f"--{field.name}{placeholder}", default, field.metadata["help"]
    for field in _forwarding_fields(settings_class):
        if field.metadata["refused"]:
            yield "--NAME=VALUE", "", "Any other flag of `algoperf run` is passed on to every job."
        else:
            yield from describe(field.metadata["of"])


def usage(command: str, settings_class: type) -> str:
    positionals = (field.metadata.get("positional") for field in dataclasses.fields(settings_class))
    return " ".join(["algoperf", command, *filter(None, positionals), "[--flag=value ...]"])


def help_text(settings_class: type) -> str:
    """Returns the list of flags that --help prints."""
    lines = []
    for syntax, default, meaning in describe(settings_class):
        remark = {"": "", "required": "  (required)"}.get(default, f"  (default: {default})")
        lines.append(f"  {syntax}{remark}")
        lines += textwrap.wrap(
            meaning, 80, initial_indent=" " * 6, subsequent_indent=" " * 6, break_on_hyphens=False
        )
    return "\n".join(lines)


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING


def _own_fields(settings_class: type) -> list[dataclasses.Field[Any]]:
    """Returns the fields that are one flag each."""
    return [field for field in dataclasses.fields(settings_class) if "of" not in field.metadata]


def _forwarding_fields(settings_class: type) -> list[dataclasses.Field[Any]]:
    """Returns the fields that collect another command's flags, to pass them on to it."""
    return [field for field in dataclasses.fields(settings_class) if "of" in field.metadata]


def _assign_positionals(
    fields: Sequence[dataclasses.Field[Any]], values: flags.FlagValues, positionals: list[str]
) -> None:
    """Gives the arguments that are not flags to the fields that take them, and refuses the rest."""
    for field in (field for field in fields if "positional" in field.metadata):
        if positionals and not values[field.name].value:
            values[field.name].value = positionals.pop(0)
        if positionals and positionals[0].lower() not in ("true", "false"):
            placeholder = field.metadata["positional"]
            message = f"Give one {placeholder} only. The argument {positionals[0]!r} is a second."
            if placeholder == "DIR":
                message += " Name their common parent folder, or a new folder with links to both."
            raise UsageError(message)
    if positionals:
        raise UsageError(
            f"{positionals[0]!r} is not a flag. Write --name=value, and --name=true or "
            "--name=false for a switch."
        )


def _forwarded_flags(
    field: dataclasses.Field[Any], values: flags.FlagValues, claimed: set[str]
) -> dict[str, Any]:
    """Returns the flags of another command that the user has set, for `field` to pass on.

    Flags in `claimed` belong to an earlier field and are left out. This field's are added to it.
    """
    settings_class, refused = field.metadata["of"], field.metadata["refused"] or {}
    types, forwarded = types_of(settings_class), {}
    for flag in _own_fields(settings_class):
        if flag.name not in claimed and _is_set(types[flag.name], text := values[flag.name].value):
            if flag.name in refused:
                raise UsageError(f"--{flag.name} cannot be given here. {refused[flag.name]}")
            forwarded[flag.name] = from_text(flag, types[flag.name], text)
    claimed |= types.keys()
    return forwarded


def _define(values: flags.FlagValues, field: dataclasses.Field[Any], value_type: type) -> None:
    """Registers the field with absl. All but switches stay text until `from_text` converts them."""
    name, meaning = field.name, field.metadata["help"]
    if value_type is bool:
        flags.DEFINE_boolean(name, None, meaning, values)
    else:
        flags.DEFINE_string(name, None, meaning, values)


def _is_set(value_type: type, text: Any) -> bool:
    """Returns whether the user gave the flag a value.

    An empty value leaves the default, except for a number. There it probably comes from an unset
    shell variable, so it counts as a value and is then refused.
    """
    return text is not None and (text != "" or value_type in (int, float))


def _value(field: dataclasses.Field[Any], value_type: type, text: Any) -> Any:
    """Returns the flag's converted value, or its default, or None if it is required and unset."""
    if _is_set(value_type, text):
        return from_text(field, value_type, text)
    default = None if _is_required(field) else field.default
    return default.expanduser() if isinstance(default, Path) else default


def _expand_flag_files(arguments: Sequence[str], files_read: list[str]) -> Iterator[str]:
    """Yields the arguments, with each --flagfile replaced by the flags in that file.

    absl can do this too, but its reader fails on a byte-order mark and on UTF-16.
    """
    remaining = iter(arguments)
    for argument in remaining:
        if not (match := re.fullmatch(r"--?flagfile(?:=(.*))?", argument)):
            yield argument
            continue
        name = match[1] or next(remaining, "")
        files_read.append(name)
        if len(files_read) > _MAX_FLAG_FILES:
            raise UsageError(
                f"Over {_MAX_FLAG_FILES} flag files were named; does {name} include itself?"
            )
        text = read_text(Path(os.path.expanduser(name)), "--flagfile")
        yield from _expand_flag_files(list(_flags_in(text)), files_read)


def _flags_in(text: str) -> Iterator[str]:
    """Yields the flag on each line of a flag file.

    Comments, quotes and a trailing backslash or comma are removed, because the lines may have been
    pasted from a shell command.
    """
    for line in text.splitlines():
        line = _COMMENT.sub(lambda match: match[1] or "", line)
        if not (line := line.strip().removesuffix(" \\").rstrip().removesuffix(",")):
            continue
        match = re.fullmatch(r"""(--?\w+)(?:\s*=\s*|\s+)(["']?)(.*)\2""", line)
        yield f"{match[1]}={match[3]}" if match else line
