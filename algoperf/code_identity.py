"""Gives each file of a built-in algorithm an identity that survives edits which change no result.

A trial resumes only with the files that began it. For a user's file, that means the same bytes.
An upgrade may reword or speed up a built-in algorithm, so algorithms/identities.json lists for each
file the hashes of all its revisions that compute the same: the SHA-256 of a released file's bytes,
or the `code_hash` of its code. The first in a list is the identity of them all.
"""

import ast
import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from algoperf import algorithms

TABLE = algorithms.ROOT / "identities.json"
_DIGITS = 16


def code_hash(path: Path) -> str:
    """Returns a hash of a Python file that comments, docstrings and layout do not change."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        is_documentable = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if is_documentable and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:_DIGITS]


def is_built_in(path: Path) -> bool:
    return path.resolve().is_relative_to(algorithms.ROOT.resolve())


def file_identity(sha256: str, code_hashes: Mapping[str, str]) -> str:
    """Returns the identity of the file that has this SHA-256.

    `code_hashes` has the `code_hash` of each built-in file, under the SHA-256 of its bytes. Any
    other file's identity is its SHA-256.
    """
    revision = code_hashes.get(sha256, sha256)
    return _first_revisions().get(sha256[:_DIGITS]) or _first_revisions().get(revision, revision)


@functools.cache
def _first_revisions() -> dict[str, str]:
    """Returns, for the hash of each listed revision, the hash of the first in its list."""
    lists = json.loads(TABLE.read_bytes()).values()
    return {revision: revisions[0] for revisions in lists for revision in revisions}
