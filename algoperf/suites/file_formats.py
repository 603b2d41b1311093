"""Reads a suite's TOML or YAML file into plain data, within limits on its size and depth."""

import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from algoperf.errors import MAX_DIGITS, UsageError
from algoperf.user_files import MAX_DEPTH, read_text

MAX_VALUES = 20_000

_TOML_ASSIGNMENT = re.compile(r"(?m)^[ \t]*+\w++[ \t]*+=")
# Closing quotes are optional, so that an unclosed string is still scanned only once.
_TOML_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?'
    r"|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#.*"
)
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")


class _RefusalError(Exception):
    """Says what is wrong with a document, in words that follow the document's name."""


_TOO_DEEP = f"nests deeper than the limit of {MAX_DEPTH} levels"
_TOO_LARGE = f"has more than the limit of {MAX_VALUES:,} values"
_TOO_LONG = f"has a number of more than the limit of {MAX_DIGITS} digits"


class _Loader(yaml.SafeLoader):
    """Loads YAML with JSON's rules for scalars, and refuses repeated keys and deep nesting.

    By default PyYAML reads `010` as 8, `1:30` as 90 and `no` as false. Here they all stay text.
    ruamel.yaml would need overrides too: it converts `010`, and misses a repeated key beside a
    merge.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _depth = _node_count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Builds one node, and refuses nesting that is too deep or a key that is repeated."""
        self._depth += 1
        self._node_count += 1
        if self._depth > MAX_DEPTH:
            raise _RefusalError(_TOO_DEEP)
        if self._node_count > 2 * MAX_VALUES:  # Each value may have a key.
            raise _RefusalError(_TOO_LARGE)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.MappingNode):
            keys = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in keys:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
                keys.add(key.value)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """Converts one node, and refuses a value that does not fit its tag, as `!!bool maybe`."""
        kind, line = node.tag.rpartition(":")[2], node.start_mark.line + 1
        if kind in ("int", "float") and len(node.value) > MAX_DIGITS:
            raise _RefusalError(_TOO_LONG)
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):
            raise yaml.YAMLError(f"the value on line {line} is not a valid !!{kind}") from None


# These patterns recognise booleans and numbers in the forms that JSON has for them.
for _tag, _pattern in (
    ("bool", r"true|True|TRUE|false|False|FALSE"),
    ("int", r"-?(0|[1-9]\d*)"),
    ("float", r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?"),
):
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def read_document(path: Path, what: str) -> dict[str, Any]:
    """Returns the top-level mapping of a TOML or YAML file.

    The suffix decides the syntax. A file with any other suffix is TOML if it has a `key =` line.
    """
    # Pasting from a web page leaves non-breaking spaces, and old editors end a file with Ctrl-Z.
    text = read_text(path, what).replace("\xa0", " ").rstrip("\x1a")
    syntax = {".toml": "TOML", ".yaml": "YAML", ".yml": "YAML"}.get(path.suffix.lower())
    origin = f"{what} {path}"
    is_toml = syntax == "TOML" if syntax else bool(_TOML_ASSIGNMENT.search(text))
    try:
        content = _load_toml(text) if is_toml else yaml.load(text, _Loader)
        _check_values(content)
    except RecursionError:
        raise UsageError(f"{origin} {_TOO_DEEP}.") from None
    except _RefusalError as error:
        raise UsageError(f"{origin} {error}.") from None
    except (ValueError, OverflowError, yaml.YAMLError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UsageError(f"{origin} is not valid {syntax or 'TOML or YAML'}: {reason}.") from None
    if not isinstance(content, dict) or not content:
        raise UsageError(f"{origin} must hold keys and values; see docs/suites.md.")
    return content


def _load_toml(text: str) -> dict[str, Any]:
    """Parses TOML, once its keys and numbers are known to be within the limits.

    tomllib takes time and memory that grow with the square of the number of parts in a dotted key.
    """
    bare_text = _TOML_STRING_OR_COMMENT.sub("", text)
    # A key is all that stands between these marks, in a header, an inline table or anywhere else.
    if any(key.count(".") >= MAX_DEPTH for key in re.split(r"[=,\[\]{}\n]", bare_text)):
        raise _RefusalError(_TOO_DEEP)
    if sum(map(bare_text.count, ".,=[")) > 4 * MAX_VALUES:  # Few values need more than 4 of these.
        raise _RefusalError(_TOO_LARGE)
    if any(len(digits) > MAX_DIGITS for digits in re.findall(r"\d\w*", bare_text)):
        raise _RefusalError(_TOO_LONG)
    return tomllib.loads(text)


def _check_values(content: Any) -> None:
    """Refuses data that is too large or too deep, or has a value or key that JSON could not hold.

    A YAML alias counts each time that it is used, so a small file cannot stand for a huge one.
    """
    stack = [(content, 1)]
    for _ in range(MAX_VALUES):
        if not stack:
            return
        value, depth = stack.pop()
        if depth > MAX_DEPTH:
            raise _RefusalError(_TOO_DEEP)
        if isinstance(value, dict | list):
            children = value.values() if isinstance(value, dict) else value
            stack += [(child, depth + 1) for child in children]
        elif isinstance(value, tuple):  # It may hold aliases, so it is not safe to print.
            raise _RefusalError("has !!pairs or !!omap; write a plain list or table")
        elif not isinstance(value, str | int | float | None):
            raise _RefusalError(f"has the value {value}; if it is text, put it in quotes")
        elif isinstance(value, str) and _NOT_TEXT.search(value):
            raise _RefusalError(f"has {value!r:.60}, with an escape that is no character of text")
        if isinstance(value, dict):
            for key in value:
                if not isinstance(key, str):
                    raise _RefusalError(f"has the key {key!r}; put it in quotes")
    raise _RefusalError(_TOO_LARGE)
