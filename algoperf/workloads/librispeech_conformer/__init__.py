"""Defines `librispeech_conformer` and its variants, which transcribe speech.

The model is a Conformer encoder (Gulati et al., 2020) with a CTC loss, the data is LibriSpeech, and
the target metric is the word error rate.
"""
