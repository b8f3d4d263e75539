"""The loop over sessions, evaluation, workers and their plan."""
