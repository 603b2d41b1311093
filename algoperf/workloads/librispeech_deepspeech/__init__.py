"""DeepSpeech, a stack of bidirectional LSTMs, on LibriSpeech."""
