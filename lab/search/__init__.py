"""Draws, pruning and Ray. All lasting state is in the run folder."""
