"""Times a submission: loading it, tuning it, and running each trial against the clock."""
