"""Turns a submission into a folder that MLCommons' harness, the reference, can run.

`folder.py` takes the steps in order:

    imports.py       Finds the file behind each import.
    copies.py        Copies those files, and makes the imports among them relative.
    portability.py   Finds what the reference lacks, going by the lists in `reference.py`.
    folding.py       Takes the branches for our own flags out of the copy of the train step.
    entry_points.py  Gives the API's functions the reference's signatures.
    pruning.py       Drops the copied definitions that the submission does not use.
    trial_run.py     Trains with the original and with the export, and compares the results.

All of them edit source text, through `source.py`, so that comments and layout survive.
"""
