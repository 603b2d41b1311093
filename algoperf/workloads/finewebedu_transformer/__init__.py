"""The decoder-only Transformer on FineWeb-Edu."""
