"""The encoder-decoder Transformer on WMT, German to English."""
