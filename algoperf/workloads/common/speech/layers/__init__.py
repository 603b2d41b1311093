"""Holds the layers that Conformer and DeepSpeech have in common."""
