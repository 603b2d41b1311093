"""The Conformer encoder, on LibriSpeech."""
