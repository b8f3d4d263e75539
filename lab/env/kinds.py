"""Chooses the adapter for each kind of env, and the pool that holds them."""

from functools import partial

from lab.env.array import ArrayAdapter, find_array_env, keeps_state
from lab.env.games import SelfPlayAdapter, TeamAdapter
from lab.env.make import make_vector
from lab.env.parallel import Helpers, ParallelPool
from lab.env.pool import EnvSetup, Marker, Pool
from lab.env.single import SingleAdapter
from lab.env.tensors import TensorAdapter
from lab.env.vector import VectorAdapter

_ABSENT, _AWAY = ("absent", (), "bool"), ("away", (), "bool")


def quickest_kind(usual: EnvSetup, sessions: int, width: int, vectorised: bool, from_spec: bool) -> EnvSetup:
    """`usual` steps the envs one by one. Unless they are made `from_spec`, nothing else can stand in for them."""
    options, spaces = usual.options, usual.spaces
    bare = options.is_bare and not (options.time_limit or spaces.needs_single_copies)
    # An evaluation's envs are made anew each time, so compiling pays only for those that `reset` makes as good as new.
    setup = usual._replace(compiled=usual.compiled and not usual.cut_at)
    if usual.opponent:
        return setup._replace(kind=SelfPlayAdapter)
    if spaces.form == "team":
        return setup._replace(kind=TeamAdapter, columns=[_ABSENT, _AWAY])
    if spaces.form == "vector" and bare and from_spec and spaces.fixed_width in (None, width):
        whole = setup._replace(make=partial(make_vector, options), width=width)
        if spaces.tensors:
            return whole._replace(kind=TensorAdapter)
        if vectorised:
            return whole._replace(kind=VectorAdapter, columns=[_ABSENT] * spaces.has_absences)
    if not (from_spec and (dynamics := find_array_env(options, spaces))):
        return setup
    if (sessions > 1 or usual.cut_at) and keeps_state(dynamics(), spaces):
        return setup._replace(kind=ArrayAdapter, make=dynamics, width=width)
    return usual._replace(kind=ArrayAdapter, make=dynamics, width=sessions * width)


def new_pool(setup: EnvSetup, count: int, width: int, mark: Marker, helpers: Helpers | None) -> Pool:
    if helpers and setup.spaces.one_in_a_process and setup.cut_at:  # training's is open in this one
        return ParallelPool(setup, count, mark, helpers, elsewhere=True)
    if helpers and count > 1 and setup.kind is SingleAdapter:
        return ParallelPool(setup, count, mark, helpers)
    # No one session is to blame if an array env takes the process down.
    return Pool(setup, count) if setup.kind is ArrayAdapter else Pool(setup, count, mark, width)
