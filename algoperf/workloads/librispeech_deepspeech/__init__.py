"""Defines `librispeech_deepspeech` and its variants, which transcribe speech.

The model is DeepSpeech, a stack of bidirectional LSTMs with a CTC loss. The data is LibriSpeech,
and the target metric is the word error rate.
"""
