"""Times a submission: loads it, tunes it, and runs each trial against the clock.

Start with `study.py`, which runs one launch, and `trial.py`, which holds the training loop. A
launch is one `algoperf run` command, and a trial is one training run with one point of
hyperparameters.
"""
