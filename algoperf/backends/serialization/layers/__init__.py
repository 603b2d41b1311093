"""Saves the state that a submission keeps on a model's layers, and watches the rest."""
