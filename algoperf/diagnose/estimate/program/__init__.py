"""A traced function, and what can be read off it without compiling it."""
