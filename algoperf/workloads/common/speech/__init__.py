"""What the two LibriSpeech workloads share: the task, the features, some layers and the loss."""
