"""Measures where a trial's time goes, and warns when a trial is slow or stuck."""
