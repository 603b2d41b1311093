"""Holds trials of the NAdamW baseline against the published runs. It needs no framework.

`identity.py` says which published runs a trial should resemble, `bands.py` measures how far it is
from them, and `verdicts.py` decides. docs/conformance.md gives the method and its error rates.
"""
