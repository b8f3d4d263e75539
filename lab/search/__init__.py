"""The parts of a search: draws, schedulers, placement and Ray. All lasting state is in the run folder."""
