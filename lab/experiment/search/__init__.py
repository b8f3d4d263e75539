"""Runs trials on Ray Tune: a search, or one trial on a cluster. All lasting state is in the run folder."""

from lab.experiment.search.prepare import prepare_on_ray

__all__ = ["prepare_on_ray"]
