"""Turns a submission's state into JSON and arrays, and fills a fresh state from those.

No pickle is involved. Code is never saved: it comes from calling `init_optimizer_state` again.
"""
