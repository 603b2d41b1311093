"""Gives each file of a built-in algorithm an identity that survives edits which change no result.

A trial resumes only with the files that began it. For a user's file, that means the same bytes.
An upgrade may reword or speed up a built-in algorithm, so algorithms/identities.json lists for each
file the hashes of all its revisions that compute the same: of their bytes as released, and of the
present code. The first in a list is the identity of them all.
"""

import ast
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from algoperf import algorithms
from algoperf.runner.loading.user_code import sha256_of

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


def of_built_ins(files: Iterable[Path]) -> dict[str, str]:
    """Returns the code hash of each built-in among the files, under the SHA-256 of its bytes."""
    root = algorithms.ROOT.resolve()
    return {sha256_of(f): code_hash(f) for f in files if f.resolve().is_relative_to(root)}


def of_digest(sha256: str, code_hashes: Mapping[str, str]) -> str:
    """Returns the identity of a file, given its SHA-256 and what `of_built_ins` has recorded."""
    own = code_hashes.get(sha256, sha256)
    return _first_revisions().get(sha256[:_DIGITS]) or _first_revisions().get(own, own)


@functools.cache
def _first_revisions() -> dict[str, str]:
    lists = json.loads(TABLE.read_bytes()).values()
    return {revision: revisions[0] for revisions in lists for revision in revisions}
