"""The envs of several sessions, with their episode counts and faults."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from lab.compile.arrays import CPU, ArrayFunction, arrays_of
from lab.compile.disguise import possibly
from lab.compile.loop import OneCall
from lab.compile.mirrors import fetch, mirrors, send
from lab.compile.tape import copy, fresh, on_host, repeatable, taping
from lab.core.state import State, Stateful
from lab.env.array import ArrayAdapter
from lab.env.games import LatePay
from lab.env.info import InfoLog
from lab.env.kinds import new_pool, quickest_kind
from lab.env.make import make_env
from lab.env.options import EnvOptions
from lab.env.parallel import Helpers
from lab.env.pool import NOBODY, RESTARTED, TERMINATED, TRUNCATED, EnvSetup, Fault, Marker, Opponent, Pool
from lab.env.single import SingleAdapter
from lab.memory.base import Transition
from lab.spaces.spaces import Columns, Spaces

_MOST_STEPS, _MOST_LOGGED = 1024, 2**18
"""Between two looks at the episodes that have ended: the vector steps, and those of all envs together."""
_NOT_FINITE = (
    ("action", "the policy gave an action that is not finite, so training has diverged"),
    ("observation", "the observation is not finite"),
    ("reward", "the reward is not finite"),
    ("info", "a cost in its info is not finite, and has a limit in env.constraints"),
)
"""The field and the message of each such fault, in the order in which `_stop_faulty` looks for them."""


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
        columns = {"return": self.score, "length": self.length}
        if math.isfinite(self.env_return):
            columns["env_return"] = self.env_return
        return columns | self.info if self.info else columns


class EnvBatch(Stateful):
    """`[S, E]` seats, one for each env unless it has several agents. `step` acts on `obs` and `first`."""

    stored = "obs first steps scores began info late_pay"
    bulk = ("endings",)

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
        device: torch.device = CPU,
        vectorised: bool = False,
        on_policy: bool = False,
        opponent: Opponent | None = None,
    ) -> None:
        """`mark` is told the session whose env is about to run. `make` stands in for the spec's env."""
        self.spaces, self.shape, self.width = spaces, (sessions, width * spaces.agents), width
        count, goals, made = sessions * width, spaces.goal_columns, make or partial(make_env, options, told=False)
        usual = EnvSetup(SingleAdapter, made, options, spaces, 1, cut_at, compiled, opponent, goals, device)

        def mark_env(env: int) -> None:
            mark(NOBODY if env == NOBODY else env // width)

        self.pool = new_pool(
            quickest_kind(usual, sessions, width, vectorised, not make), count, width, mark_env, helpers
        )
        self.one_by_one = partial(Pool, usual, count, mark_env)
        self.evaluations: list[dict[str, float] | None] | None = None
        """In training, the latest evaluation of each env's session."""
        self.info, self.info_keys = InfoLog(options, spaces, count), 0
        self.limited = [list(self.info.keys).index(key) for key in options.constraints]
        self.costs = np.zeros((count * spaces.agents, len(self.limited)))
        """Of the last step, for each key of `env.constraints`. `limited` has their columns in `info`."""
        self.late_pay = LatePay(sessions, lingers=on_policy) if spaces.form == "team" else None
        self.columns: Columns = {}
        """Those of the last step, `[S, E, ...]`."""
        self.action: np.ndarray = np.zeros((*self.shape, *spaces.actions.shape), spaces.actions.dtype)
        self.restarted = np.ones(self.shape, np.bool_)
        self.acted_on, self.was_first = np.zeros_like(self._by_session(self.pool.frames)), self.restarted.copy()
        self.inexact = False
        """Whether some env could not be put back at the last resume."""
        self.scores, self.began = np.zeros(count), np.zeros(count, np.int64)
        self.alarm, self.faulty = np.zeros(1, np.bool_), np.zeros(count, np.int64)
        """Whether some value is not finite; and where an env has had one, its step and its field, as one number."""
        self.most_steps, self.logged = min(_MOST_STEPS, max(16, _MOST_LOGGED // count)), np.zeros(1, np.int64)
        self.endings = tuple(np.zeros((self.most_steps, *x.shape), x.dtype) for x in self._ending())
        """A row for each step at which some episode has ended, up to the number `logged`."""
        self.ended: list[Episode] = []
        """Episodes that ended since the owner last emptied this."""
        self.listener: Callable[[], None] | None = None
        """It is called at each step that adds to those, in a loop too."""
        self._use(self.pool)

    def _use(self, pool: Pool) -> None:
        self.pool, owners, setup = pool, (self, pool, self.info), pool.setup
        self.begin_step = ArrayFunction(self._begin_step, *owners)
        self.count_info = ArrayFunction(lambda: self.info.add(pool.info), *owners)
        self.end_step = ArrayFunction(self._end_step, *owners)
        self.stop_faulty = ArrayFunction(self._stop_faulty, *owners, when=self.alarm)
        self.end_episodes = ArrayFunction(self._end_episodes, *owners, when=pool.ended)
        self.alone = OneCall(self._step) if setup.compiled and setup.device == CPU else self._step
        """A step outside a loop."""
        rare = [self.stop_faulty] * (setup.device != CPU)  # on the CPU, a loop can pause for it
        for function in (self.begin_step, self.count_info, self.end_step, self.end_episodes, *rare):
            function.compile(setup.device if setup.compiled else None)

    @property
    def obs(self) -> np.ndarray:
        return self._by_session(fresh(self.pool.frames))

    @obs.setter
    def obs(self, frames: np.ndarray) -> None:
        self._by_session(self.pool.frames)[...] = frames

    @property
    def first(self) -> np.ndarray:
        return fresh(self.restarted)

    @first.setter
    def first(self, flags: np.ndarray) -> None:
        self.restarted[...] = flags

    @property
    def steps(self) -> int:
        return fetch(self.pool.clock).item()

    @steps.setter
    def steps(self, count: int) -> None:
        self.pool.clock[0] = count

    @property
    def live(self) -> np.ndarray:
        """`[S, envs]`, writable: set an env's entry to False to stop it."""
        return self.pool.live.reshape(-1, self.width)

    @property
    def ages(self) -> np.ndarray:
        """`[S, envs]`: the steps of each episode so far."""
        return self.steps - fetch(self.began).reshape(-1, self.width)

    @property
    def has_faults(self) -> bool:
        """Whether `take_faults` would give any."""
        return bool(self.pool.faults or np.count_nonzero(fetch(self.faulty)))

    def fallbacks(self) -> list[str]:
        """Why some part of a step is not compiled."""
        parts: Any = self.begin_step, self.count_info, self.end_step, self.stop_faulty, self.end_episodes
        return [note for part in (*self.pool.adapters, *parts) for note in part.notes]

    @property
    def programs(self) -> list[Any]:
        """The adapters of array envs that are compiled."""
        return [adapter for adapter in self.pool.adapters if adapter.programs]

    def reset(self, seeds: Sequence[int], statistics: Sequence[State] = ()) -> None:
        """`statistics` has those that each session's wrappers start from."""
        self.pool.progress, self.steps, self.first = (0, self.evaluations), 0, np.ones(self.shape, np.bool_)
        self.scores[:], self.began[:], self.info.counts[:], self.ended[:] = 0, 0, 0, []
        each = [own for own in statistics for _ in range(self.width)] or [{}] * len(seeds)
        self.pool.frames[...] = self.pool.reset(seeds, each)
        self._stop_faulty()

    def prepare(self, steps: int) -> int:
        """Comes before some steps, and `collect` after them. Returns how many of them it is ready for."""
        send(self.pool.live)
        steps = min(steps, self.most_steps)
        for adapter in self.pool.adapters if self.pool.in_programs else ():
            steps = adapter.prepare(steps)
        return steps

    @repeatable
    def step(self, action: np.ndarray) -> Transition[np.ndarray]:
        """`action` is in the agent's units, and the reward in the env's."""
        pool = self.pool
        copy(self.action, action)
        if taping.get() is not None:
            self._step()
        else:
            if mirrors:
                self.prepare(1)
            self.alone()
            self.collect()
        if pool.columns:
            self.columns = {name: self._by_session(fresh(values)) for name, values in pool.columns.items()}
        if self.limited:
            self.columns = self.columns | {"costs": self._by_session(fresh(self.costs))}
        flags = fresh(pool.flags).reshape(4, *self.shape)
        reward, next_obs = fresh(pool.reward).reshape(self.shape), self._by_session(fresh(pool.last))
        transition = Transition(
            fresh(self.acted_on), action, reward, flags[TERMINATED], flags[TRUNCATED], next_obs, fresh(self.was_first)
        )
        return self.late_pay.credited(transition, self.columns) if self.late_pay else transition

    def collect(self) -> None:
        """Adds to `ended`."""
        if not (count := fetch(self.logged).item()):
            return
        ended, *numbers, totals, counts = (fetch(values[:count]) for values in self.endings)
        places = ended.nonzero()
        columns = [values.tolist() for values in (*np.divmod(places[1], self.width), *(x[places] for x in numbers))]
        self.ended += map(Episode._make, zip(*columns, self.info.summaries(totals, counts, places), strict=True))
        self.logged[0] = 0
        send(self.logged)

    def _step(self) -> None:
        self.begin_step()
        if self.spaces.actions.reals:
            self.stop_faulty()
        if self.pool.in_programs:
            self._move()
        else:
            on_host(self._move, None, *self.pool.crossing())
        self.end_step()
        self.stop_faulty()
        self.end_episodes()
        if self.listener:
            on_host(self._tell, self.pool.ended)

    def _tell(self) -> None:
        self.collect()
        if self.listener:
            self.listener()

    def _begin_step(self) -> None:
        pool, actions = self.pool, self.spaces.actions
        flat = self.action.reshape(-1, *actions.shape)
        pool.take(actions.to_env(flat))
        self.acted_on[...], self.was_first[...] = self._by_session(pool.frames), self.restarted
        if actions.reals:
            self.alarm[...] = ~np.isfinite(np.vdot(flat, flat))
        for at, column in enumerate(self.limited):
            self.costs[:, at] = -self.info.so_far(column)

    def _move(self) -> None:
        pool = self.pool
        pool.progress = pool.clock.item() * self.width, self.evaluations
        pool.move()
        if pool.info and pool.setup.kind.keeps_info:
            if len(pool.info) != self.info_keys:
                self.info_keys = len(pool.info)
                self.count_info.compile(self.begin_step.device)
            self.count_info()
        elif pool.info:
            counts = arrays_of([self.info]) if mirrors else ()
            on_host(partial(self.info.add, pool.info), None, counts, counts)

    def _end_step(self) -> None:
        pool, count = self.pool, len(self.scores)
        pool.last[...] = np.where(pool.ended[:, None], pool.last, pool.frames) if possibly(pool.ended) else pool.frames
        self.restarted[...] = pool.flags[RESTARTED].reshape(self.shape)
        self.scores += pool.reward if self.shape[1] == self.width else pool.reward.reshape(count, -1).mean(1)
        for at, column in enumerate(self.limited):
            self.costs[:, at] += self.info.so_far(column)
        if "absent" in pool.columns:
            self.began += pool.columns["absent"].reshape(count, -1).all(1)
        total = pool.reward.sum() + self.costs.sum() if self.limited else pool.reward.sum()
        if (layout := self.spaces.observations).frame_size > layout.pixel_count:
            total += np.vdot(layout.floats(pool.last), layout.floats(pool.frames))
        self.alarm[...] = ~np.isfinite(total)

    def _stop_faulty(self) -> None:
        """Stops each env that has a value which is not finite, and puts zeros in their place."""
        pool, layout = self.pool, self.spaces.observations
        frames = [layout.floats(x) for x in (pool.last, pool.frames) if layout.frame_size > layout.pixel_count]
        costs = [self.costs, *(self.info.totals[..., column] for column in self.limited)] if self.limited else []
        for field, arrays in enumerate(([self.action], frames, [pool.reward, self.scores], costs), 1):
            for values in arrays:
                sound = np.isfinite(values)
                faulty = pool.live & ~sound.reshape(len(self.scores), -1).all(1)
                self.faulty[...] = np.where(faulty, pool.clock * len(_NOT_FINITE) + field, self.faulty)
                pool.live &= ~faulty
                values[...] = np.where(sound, values, 0)
        pool.actions[...] = self.spaces.actions.to_env(self.action.reshape(-1, *self.spaces.actions.shape))

    def _ending(self) -> tuple[np.ndarray, ...]:
        pool, seats = self.pool, slice(None, None, self.spaces.agents)
        return (
            pool.ended[seats],
            self.scores,
            pool.clock - self.began,
            pool.env_return[seats],
            self.info.totals,
            self.info.counts,
        )

    def _end_episodes(self) -> None:
        ended, *_ = now = self._ending()
        for log, values in zip(self.endings, now, strict=True):
            log[self.logged[0]] = values
        self.logged += ended.any()
        self.scores[ended], self.info.counts[ended], self.began[ended] = 0, 0, self.pool.clock[0]

    def _by_session(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(*self.shape, *values.shape[1:])

    def statistics(self, session: int) -> State:
        """Those of the wrappers of its first env."""
        if not self.spaces.observation_wrappers:
            return {}
        return self.pool.statistics(np.arange(len(self.scores)) == session * self.width)[0]

    def take_faults(self) -> dict[int, Fault]:
        """The first new fault of each session. Here `env` is the number within its session."""
        faults, self.pool.faults = self.pool.faults, []
        for env in fetch(self.faulty).nonzero()[0].tolist():
            step, field = divmod(self.faulty.item(env) - 1, len(_NOT_FINITE))
            faults.append(Fault(env, *_NOT_FINITE[field], step))
            self.pool.live[env] = self.faulty[env] = False
        send(self.faulty)
        faults.sort(key=lambda fault: fault.step)
        return {fault.env // self.width: fault._replace(env=fault.env % self.width) for fault in reversed(faults)}

    def close(self) -> None:
        self.pool.close()

    def state_dict(self) -> State:
        for array in arrays_of([self, self.info]):
            fetch(array)
        return super().state_dict() | {"copies": self.pool.save()}

    def load_state_dict(self, state: State) -> None:
        """Stop the envs that are not wanted before calling this. Those that cannot be put back start a new episode."""
        if self.pool.setup.kind is ArrayAdapter and any(isinstance(own, dict) for own in state["copies"]):
            live = self.pool.live
            self._use(self.one_by_one())
            self.pool.live[:] = live  # it goes on as it began: release 1.0 stepped one or two envs by themselves
        super().load_state_dict({name: value for name, value in state.items() if name != "copies"})
        self.pool.progress = self.steps * self.width, self.evaluations
        self.pool.frames[...], lost = self.pool.load(state["copies"], self.pool.frames.copy())
        self.first |= lost.repeat(self.spaces.agents).reshape(self.shape)
        self.scores[lost], self.began[lost], self.info.counts[lost] = 0, self.steps, 0
        if self.late_pay:
            self.late_pay.forget(lost.repeat(self.spaces.agents).reshape(self.shape))
        self.inexact = bool(lost.any())
