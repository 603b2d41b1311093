"""The layers that Conformer and DeepSpeech have in common."""
