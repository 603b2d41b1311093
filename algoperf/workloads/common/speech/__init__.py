"""Holds what the two LibriSpeech workloads share: the task, features, some layers and the loss."""
