"""The loop over a group of sessions, its evaluation and checkpoints, and the checks and the plan before a run."""
