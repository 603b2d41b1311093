"""Gives the runner the functions of `algoperf.code_identity`, which it shares with scoring."""

from algoperf.code_identity import TABLE, code_hash, file_identity, is_built_in

__all__ = ["TABLE", "code_hash", "file_identity", "is_built_in"]
