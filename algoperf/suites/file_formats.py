"""Reads a suite's TOML or YAML file into plain data, within limits on its size and depth."""

import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from algoperf.errors import UsageError
from algoperf.user_files import MAX_DEPTH, read_text

MAX_VALUES = 20_000

_TOML_ASSIGNMENT = re.compile(r"(?m)^\s*\w+\s*=")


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
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Builds one node, and refuses nesting that is too deep or a key that is repeated."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise RecursionError
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.MappingNode):
            keys = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in keys:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
                keys.add(key.value)
        return node


# These patterns recognise booleans and numbers in the forms that JSON has for them.
for _tag, _pattern in (
    ("bool", r"true|True|TRUE|false|False|FALSE"),
    ("int", r"-?(0|[1-9]\d{0,30})"),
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
        content = tomllib.loads(text) if is_toml else yaml.load(text, _Loader)
    except RecursionError:
        raise UsageError(f"{origin} nests deeper than the limit of {MAX_DEPTH} levels.") from None
    except (ValueError, yaml.YAMLError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UsageError(f"{origin} is not valid {syntax or 'TOML or YAML'}: {reason}.") from None
    if not isinstance(content, dict) or not content:
        raise UsageError(f"{origin} must hold keys and values; see docs/suites.md.")
    _check_values(content, origin)
    return content


def _check_values(content: Any, origin: str) -> None:
    """Refuses data that is too large or too deep, or has a value or key that JSON could not hold.

    A YAML alias counts each time that it is used, so a small file cannot stand for a huge one.
    """
    stack = [(content, 1)]
    for _ in range(MAX_VALUES):
        if not stack:
            return
        value, depth = stack.pop()
        if depth > MAX_DEPTH:
            raise UsageError(f"{origin} nests deeper than the limit of {MAX_DEPTH} levels.")
        if isinstance(value, dict | list):
            children = value.values() if isinstance(value, dict) else value
            stack += [(child, depth + 1) for child in children]
        elif not isinstance(value, str | int | float | None):
            raise UsageError(f"{origin} has the value {value}; if it is text, put it in quotes.")
        if isinstance(value, dict):
            for key in value:
                if not isinstance(key, str):
                    raise UsageError(f"{origin} has the key {key!r}; put it in quotes.")
    raise UsageError(f"{origin} has more than the limit of {MAX_VALUES:,} values.")
