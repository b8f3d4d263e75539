"""The envs of several sessions, with their episode counts and faults."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lab.core.state import State, Stateful
from lab.env.array import ArrayAdapter, find_array_env, keeps_state
from lab.env.games import LatePay, SelfPlayAdapter, TeamAdapter
from lab.env.info import InfoLog
from lab.env.make import make_env, make_vector
from lab.env.parallel import Helpers, ParallelPool
from lab.env.pool import ENDED, NOBODY, RESTARTED, TERMINATED, TRUNCATED, EnvSetup, Fault, Marker, Opponent, Pool
from lab.env.single import SingleAdapter
from lab.env.vector import VectorAdapter
from lab.memory.base import Transition
from lab.spaces.spaces import Columns, Spaces
from lab.spec.env_options import EnvOptions

FEW = 24
_ABSENT, _AWAY = ("absent", (), "bool"), ("away", (), "bool")
_DIVERGED = "the policy gave an action that is not finite, so training has diverged"


class Episode(NamedTuple):
    session: int
    env: int
    score: float
    """Its return, as the outermost wrapper gives it."""
    length: int
    env_return: float = math.nan
    """Its return beneath the spec's wrappers, if that has any."""
    info: dict[str, float] = {}

    @property
    def columns(self) -> dict[str, float]:
        beneath = {"env_return": self.env_return} if math.isfinite(self.env_return) else {}
        return {"return": self.score, "length": self.length} | beneath | self.info


class EnvBatch(Stateful):
    """`[S, E]` seats, one for each env unless it has several agents. `step` acts on `obs` and `first`."""

    stored = "obs first steps scores began info late_pay"

    def __init__(
        self,
        options: EnvOptions,
        spaces: Spaces,
        sessions: int,
        width: int,
        *,
        cut_at: int | None = None,
        mark: Marker = lambda session: None,
        helpers: Helpers | None = None,
        make: Callable[[], Any] | None = None,
        compiled: bool = False,
        vectorised: bool = False,
        on_policy: bool = False,
        opponent: Opponent | None = None,
    ) -> None:
        """`mark` is told the session whose env is about to run. `make` stands in for the spec's env."""
        self.spaces, self.shape, self.width = spaces, (sessions, width * spaces.agents), width
        count, goals, made = sessions * width, spaces.goal_columns, make or partial(make_env, options, told=False)
        setup = usual = EnvSetup(SingleAdapter, made, options, spaces, 1, cut_at, compiled, opponent, goals)
        bare = options.is_bare and not (options.time_limit or spaces.needs_single_copies)
        if opponent:
            setup = setup._replace(kind=SelfPlayAdapter)
        elif spaces.form == "team":
            setup = setup._replace(kind=TeamAdapter, columns=[_ABSENT, _AWAY])
        elif vectorised and spaces.form == "vector" and bare and spaces.fixed_width in (None, width):
            vector, columns = partial(make_vector, options), [_ABSENT] * spaces.has_absences
            setup = setup._replace(kind=VectorAdapter, make=vector, width=width, columns=columns)
        elif not make and (dynamics := find_array_env(options, spaces)):
            apart = sessions > 1 and keeps_state(dynamics(), spaces)
            setup = setup._replace(kind=ArrayAdapter, make=dynamics, width=width if apart else count)

        def mark_env(env: int) -> None:
            mark(NOBODY if env == NOBODY else env // width)

        self.pool: Any
        if helpers and count > 1 and setup.kind is SingleAdapter:
            self.pool = ParallelPool(setup, count, mark_env, helpers)
        else:  # no one session is to blame if an array env takes the process down
            self.pool = Pool(setup, count) if setup.kind is ArrayAdapter else Pool(setup, count, mark_env)
        self.one_by_one = partial(Pool, usual, count, mark_env)
        self.evaluations: list[dict[str, float] | None] | None = None
        """In training, the latest evaluation of each env's session."""
        self.info, self.floats = InfoLog(options, spaces, count), spaces.observations.floats
        self.late_pay = LatePay(sessions, lingers=on_policy) if spaces.form == "team" else None
        self.columns: Columns = {}
        """Those of the last step, `[S, E, ...]`."""
        self.obs = np.zeros((*self.shape, 0))
        self.first = np.ones(self.shape, np.bool_)
        self.action_shape, self.flag_shape = (-1, *spaces.actions.shape), (4, *self.shape)
        self.steps = 0
        self.inexact = False
        """Whether some env could not be put back at the last resume."""
        self.scores, self.began = np.zeros(count), np.zeros(count, np.int64)
        self.ended: list[Episode] = []
        """Episodes that ended since the owner last emptied this."""

    @property
    def live(self) -> np.ndarray:
        """`[S, envs]`, writable: set an env's entry to False to stop it."""
        return self.pool.live.reshape(-1, self.width)

    @property
    def ages(self) -> np.ndarray:
        """`[S, envs]`: the steps of each episode so far."""
        return self.steps - self.began.reshape(-1, self.width)

    @property
    def faults(self) -> list[Fault]:
        """Those that are yet to be taken."""
        return self.pool.faults

    def fallbacks(self) -> list[str]:
        """Why an array env is not compiled."""
        return [note for adapter in getattr(self.pool, "adapters", ()) for note in getattr(adapter, "notes", ())]

    @property
    def programs(self) -> list[Any]:
        """The compiled steps of array envs."""
        return [adapter.program for adapter in getattr(self.pool, "adapters", ()) if adapter.program]

    def reset(self, seeds: Sequence[int], statistics: Sequence[State] = ()) -> None:
        """`statistics` has those that each session's wrappers start from."""
        self.pool.progress = 0, self.evaluations
        frames = self.pool.reset(seeds, [own for own in statistics for _ in range(self.width)] or [{}] * len(seeds))
        self._require_finite(self.floats(frames), "observation")
        self.obs = frames.reshape(*self.shape, -1)

    def step(self, action: np.ndarray) -> Transition[np.ndarray]:
        """`action` is in the agent's units, and the reward in the env's."""
        shape, actions = self.shape, self.spaces.actions
        flat = action.reshape(self.action_shape)
        if actions.reals:
            self._require_finite(flat, "action")
        self.steps += 1
        self.pool.progress = self.steps * self.width, self.evaluations
        next_obs, obs, reward, flags, env_return, info, columns = self.pool.step(actions.to_env(flat))
        self._require_finite(self.floats(next_obs), "observation")
        self._require_finite(reward, "reward")
        self.scores += reward if shape[1] == self.width else reward.reshape(len(self.scores), -1).mean(1)
        if info:
            self.info.add(info)
        if columns:
            self.columns = {name: values.reshape(*shape, *values.shape[1:]) for name, values in columns.items()}
            if "absent" in columns:
                self.began += columns["absent"].reshape(len(self.began), -1).all(1)
        before, first = self.obs, self.first
        self.obs = after = obs.reshape(before.shape)
        if obs is not next_obs:
            self._require_finite(self.floats(obs), "observation")
            after, seats = next_obs.reshape(before.shape), self.spaces.agents
            for env in flags[ENDED, ::seats].nonzero()[0].tolist():
                score, length = self.scores.item(env), self.steps - self.began.item(env)
                own, logged = env_return.item(env * seats), self.info.take(env)
                self.ended.append(Episode(env // self.width, env % self.width, score, length, own, logged))
                self.scores[env], self.began[env] = 0, self.steps
        flags, reward = flags.reshape(self.flag_shape), reward.reshape(shape)
        transition = Transition(before, action, reward, flags[TERMINATED], flags[TRUNCATED], after, first)
        self.first = flags[RESTARTED]
        return self.late_pay.credited(transition, self.columns) if self.late_pay else transition

    def statistics(self, session: int) -> State:
        """Those of the wrappers of its first env."""
        if not self.spaces.observation_wrappers:
            return {}
        return self.pool.statistics(np.arange(len(self.scores)) == session * self.width)[0]

    def take_faults(self) -> dict[int, Fault]:
        """The first new fault of each session. Here `env` is the number within its session."""
        faults, self.pool.faults = self.pool.faults, []
        return {fault.env // self.width: fault._replace(env=fault.env % self.width) for fault in reversed(faults)}

    def close(self) -> None:
        self.pool.close()

    def state_dict(self) -> State:
        return super().state_dict() | {"copies": self.pool.save()}

    def load_state_dict(self, state: State) -> None:
        """Stop the envs that are not wanted before calling this. Those that cannot be put back start a new episode."""
        super().load_state_dict({name: value for name, value in state.items() if name != "copies"})
        if self.pool.setup.kind is ArrayAdapter and any(isinstance(own, dict) for own in state["copies"]):
            live, self.pool = self.pool.live, self.one_by_one()
            self.pool.live[:] = live  # it goes on as it began: release 1.0 stepped one or two envs by themselves
        self.pool.progress = self.steps * self.width, self.evaluations
        frames, lost = self.pool.load(state["copies"], self.obs.reshape(math.prod(self.shape), -1))
        self.obs = frames.reshape(self.obs.shape)
        self.first |= lost.repeat(self.spaces.agents).reshape(self.shape)
        self.scores[lost], self.began[lost], self.info.counts[lost] = 0, self.steps, 0
        if self.late_pay:
            self.late_pay.forget(lost.repeat(self.spaces.agents).reshape(self.shape))
        self.inexact = bool(lost.any())

    def _require_finite(self, values: np.ndarray, field: str) -> None:
        """Stops and reports each env whose values are not, and puts zeros in their place."""
        # One call covers the usual case. Python's own is the cheaper for a few values.
        if math.isfinite(sum(values.ravel().tolist()) if values.size <= FEW else np.vdot(values, values)):
            return
        for index in np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(1)).tolist():
            if self.pool.live[env := index // self.spaces.agents]:
                self.pool.live[env] = False
                self.faults.append(Fault(env, field, _DIVERGED if field == "action" else f"the {field} is not finite"))
            values[index] = 0
