"""A file for each command. Each parses, calls and prints."""
