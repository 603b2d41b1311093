"""Loads the submission, the workload, and any other code of the user's."""
