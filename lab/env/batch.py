"""The envs of several sessions, with their episode counts and faults."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from lab.core.state import State, Stateful, capture, restore
from lab.env.array import ArrayCopies, find_array_env
from lab.env.base import Copies, Fault
from lab.env.copy import MakeEnv
from lab.env.duel import DuelCopies, Rival
from lab.env.gym_copies import NOBODY, GymCopies
from lab.env.info import InfoLog
from lab.env.parallel import Helpers, ParallelCopies
from lab.env.team import LatePay, TeamCopies
from lab.env.vector_copies import VectorCopies
from lab.memory.base import Transition
from lab.spaces.spaces import Columns, Spaces
from lab.spec.env_options import EnvOptions

FEW = 64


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
    listed = "copies"

    def __init__(
        self,
        options: EnvOptions,
        spaces: Spaces,
        sessions: int,
        width: int,
        *,
        cut_at: int | None = None,
        mark: Callable[[int], None] = lambda session: None,
        helpers: Helpers | None = None,
        make: MakeEnv | None = None,
        compiled: bool = False,
        vectorised: bool = False,
        on_policy: bool = False,
        rival: Rival | None = None,
    ) -> None:
        self.spaces, self.shape, self.width = spaces, (sessions, width * spaces.agents), width
        count = sessions * width

        def mark_copy(index: int) -> None:
            mark(NOBODY if index == NOBODY else index // width)

        self.copies: Copies
        usual = (options, spaces, count, mark_copy, cut_at, make)
        self.gym_copies = partial(GymCopies, *usual)
        if spaces.form == "team":
            self.copies = TeamCopies(*usual)
        elif rival:
            self.copies = DuelCopies(rival, 0 if cut_at else options.self_play.random_share, *usual)
        elif (
            vectorised
            and spaces.form == "vector"
            and options.is_bare
            and not (options.time_limit or spaces.needs_single_copies)
            and spaces.fixed_width in (None, width)
        ):
            self.copies = VectorCopies(options, spaces, count, width, mark_copy)
        elif not make and (dynamics := find_array_env(options, spaces)):
            self.copies = ArrayCopies(dynamics, options, spaces, count, cut_at, compiled)
        elif helpers and count > 1:
            self.copies = ParallelCopies(options, spaces, count, mark_copy, cut_at, helpers)
        else:
            self.copies = self.gym_copies()
        self.info = InfoLog(options, spaces, count)
        self.late_pay = LatePay(sessions, lingers=on_policy) if spaces.form == "team" else None
        self.columns: Columns = {}
        """Those of the last step, `[S, E, ...]`."""
        self.obs = np.zeros((*self.shape, 0))
        self.first = np.ones(self.shape, np.bool_)
        self.steps = 0
        self.inexact = False
        """Whether some env could not be put back at the last resume."""
        self.scores, self.began = np.zeros(count), np.zeros(count, np.int64)
        self.ended: list[Episode] = []
        """Episodes that ended since the owner last emptied this."""

    @property
    def live(self) -> np.ndarray:
        """`[S, envs]`, writable: set an env's entry to False to stop it."""
        return self.copies.live.reshape(-1, self.width)

    @property
    def ages(self) -> np.ndarray:
        """`[S, envs]`: the steps of each episode so far."""
        return self.steps - self.began.reshape(-1, self.width)

    def reset(self, seeds: Sequence[int], statistics: Sequence[State] = ()) -> None:
        """`statistics` has those that each session's wrappers start from."""
        frames = self.copies.reset(seeds, [own for own in statistics for _ in range(self.width)] or [{}] * len(seeds))
        self._check_frames(frames)
        self.obs = frames.reshape(*self.shape, -1)

    def step(self, action: np.ndarray) -> Transition[np.ndarray]:
        """`action` is in the agent's units, and the reward in the env's."""
        shape, actions = self.shape, self.spaces.actions
        flat = action.reshape(-1, *actions.shape)
        if actions.reals:
            self._require_finite(
                flat, "action", "the policy gave an action that is not finite, so training has diverged"
            )
        self.steps += 1
        self.copies.frame = self.steps * self.width
        step = self.copies.step(actions.to_env(flat))
        self._check_frames(step.next_obs)
        self._require_finite(step.reward, "reward", "the reward is not finite")
        self.scores += step.reward if shape[1] == self.width else step.reward.reshape(len(self.scores), -1).mean(1)
        if step.info:
            self.info.add(step.info)
        if step.columns:
            self.columns = {name: values.reshape(*shape, *values.shape[1:]) for name, values in step.columns.items()}
            if "idle" in step.columns:
                self.began += step.columns["idle"].reshape(len(self.began), -1).all(1)
        if step.obs is not step.next_obs:
            self._check_frames(step.obs)
            for index in (step.restarted if step.ended is None else step.ended).nonzero()[0].tolist():
                score, length = float(self.scores[index]), self.steps - int(self.began[index])
                own = math.nan if step.env_return is None else float(step.env_return[index])
                self.ended.append(Episode(*divmod(index, self.width), score, length, own, self.info.take(index)))
                self.scores[index], self.began[index] = 0, self.steps
        transition = Transition(
            self.obs,
            action,
            step.reward.reshape(shape),
            step.terminated.reshape(shape),
            step.truncated.reshape(shape),
            step.next_obs.reshape(self.obs.shape),
            self.first,
        )
        self.obs, self.first = step.obs.reshape(self.obs.shape), step.restarted.reshape(shape)
        return self.late_pay.credited(transition, self.columns) if self.late_pay else transition

    def statistics(self, session: int) -> State:
        """Those of the wrappers of its first env."""
        return self.copies.statistics(session * self.width) if self.spaces.observation_wrappers else {}

    def take_faults(self) -> dict[int, Fault]:
        """The first new fault of each session. Here `copy` is the env's number within its session."""
        faults, self.copies.faults = self.copies.faults, []
        return {fault.copy // self.width: fault._replace(copy=fault.copy % self.width) for fault in reversed(faults)}

    def close(self) -> None:
        self.copies.close()

    def state_dict(self) -> State:
        return super().state_dict() | {"copies": capture(self.copies.save())}

    def load_state_dict(self, state: State) -> None:
        """Stop the envs that are not wanted before calling this. Those that cannot be put back start a new episode."""
        super().load_state_dict({name: value for name, value in state.items() if name != "copies"})
        if isinstance(self.copies, ArrayCopies) and any(copy and isinstance(copy[0], int) for copy in state["copies"]):
            live, self.copies = self.copies.live, self.gym_copies()  # as release 1.0 chose for one or two copies
            self.copies.live[:] = live
        self.copies.frame = self.steps * self.width
        lost = self.copies.load(restore(None, state["copies"]), self.obs.reshape(len(self.scores), -1))
        self.first |= lost.repeat(self.spaces.agents).reshape(self.shape)
        self.scores[lost], self.began[lost], self.info.counts[lost] = 0, self.steps, 0
        if self.late_pay:
            self.late_pay.forget(lost.repeat(self.spaces.agents).reshape(self.shape))
        self.inexact = bool(lost.any())

    def _check_frames(self, frames: np.ndarray) -> None:
        layout = self.spaces.observations
        self._require_finite(
            layout.floats(frames.reshape(-1, layout.frame_size)), "observation", "the observation is not finite"
        )

    def _require_finite(self, values: np.ndarray, field: str, message: str) -> None:
        """Stops and reports each copy whose values are not, and puts zeros in their place."""
        # One call covers the usual case. Python's own is the cheaper for a few values.
        if math.isfinite(sum(values.ravel().tolist()) if values.size <= FEW else np.vdot(values, values)):
            return
        for index in np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(1)).tolist():
            if self.copies.live[copy := index // self.spaces.agents]:
                self.copies.live[copy] = False
                self.copies.faults.append(Fault(copy, field, message))
            values[index] = 0
