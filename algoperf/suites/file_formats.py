"""Reads TOML or YAML into plain data. Neither can run code, or grow past a limit."""

import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from algoperf.errors import UsageError
from algoperf.user_files import MAX_DEPTH, read_text

MAX_VALUES = 20_000


class _Loader(yaml.SafeLoader):
    """YAML's guesses would make 010 eight, 1:30 ninety and `no` false, so scalars stay text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in its if tag.endswith((":null", ":merge"))]
        for first, its in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise RecursionError
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
                seen.add(key.value)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > MAX_VALUES:
            raise yaml.YAMLError(f"it has over {MAX_VALUES:,} values")


# As JSON has them.
for _tag, _pattern in (
    ("bool", r"true|True|TRUE|false|False|FALSE"),
    ("int", r"-?(0|[1-9]\d{0,30})"),
    ("float", r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?"),
):
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def read_document(path: Path, what: str) -> dict[str, Any]:
    text = read_text(path, what).replace("\xa0", " ").rstrip("\x1a")
    kind = {".toml": "TOML", ".yaml": "YAML", ".yml": "YAML"}.get(path.suffix.lower())
    origin = f"{what} {path}"
    try:
        content = _parse(text, kind or ("TOML" if re.search(r"(?m)^\s*\w+\s*=", text) else "YAML"))
    except RecursionError:
        raise UsageError(f"{origin} nests deeper than the limit of {MAX_DEPTH} levels.") from None
    except (ValueError, yaml.YAMLError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UsageError(f"{origin} is not valid {kind or 'TOML or YAML'}: {reason}.") from None
    if not isinstance(content, dict) or not content:
        raise UsageError(f"{origin} must hold keys and values; see docs/suites.md.")
    _check_size(content, origin)
    return content


def _parse(text: str, kind: str) -> Any:
    return tomllib.loads(text) if kind == "TOML" else yaml.load(text, _Loader)


def _check_size(content: Any, origin: str) -> None:
    """With YAML's aliases written out."""
    waiting = [(content, 1)]
    for _ in range(MAX_VALUES):
        if not waiting:
            return
        value, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise UsageError(f"{origin} nests deeper than the limit of {MAX_DEPTH} levels.")
        if isinstance(value, dict | list):
            waiting += [(v, depth + 1) for v in (value.values() if type(value) is dict else value)]
        elif not isinstance(value, str | int | float | None):
            raise UsageError(f"{origin} has the value {value}; if it is text, put it in quotes.")
        if isinstance(value, dict) and (odd := [k for k in value if not isinstance(k, str)]):
            raise UsageError(f"{origin} has the key {odd[0]!r}; put it in quotes.")
    raise UsageError(f"{origin} has more than the limit of {MAX_VALUES:,} values.")
