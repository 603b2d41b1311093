"""Defines `ogbg` and its variants, which predict 128 binary properties of molecules.

The model is a graph network (Battaglia et al., 2018), the data is ogbg-molpcba, and the target
metric is the mean average precision.
"""
