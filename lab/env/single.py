"""The adapter of an ordinary Gymnasium env, and how a resume puts an env back without pickling it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from lab.core.state import State, capture, restore
from lab.env import boundary
from lab.env.attributes import EnvAttributes
from lab.env.curriculum import Progress, follows_progress, tell
from lab.env.generators import OwnGlobals
from lab.env.goals import GoalTap
from lab.env.layers import parts
from lab.env.masks import MaskInInfo
from lab.env.pool import Adapter
from lab.env.statistics import Statistics
from lab.env.wrappers import OwnReturn
from lab.spaces.masks import KEYS, mask_in

SNAPSHOT_STEPS = 256
"""The fewest steps between two snapshots, so that short episodes do not pay for one each."""
_KEEPS_ITS_WORLD = "gymnasium.envs.box2d.bipedal_walker"


class Replayed(Adapter):
    """Keeps a snapshot of its env's attributes, and the actions since. A resume plays those again.

    That also puts back what no attribute shows, such as a simulator's state. The frames and the return check it.
    """

    env: Any = None
    to_tell: Any = ()
    """In a replay, the progress at the resets to come."""

    def make(self) -> Any:
        return self.pool.setup.make()

    def begin(self) -> list[Any]:
        """The first reset. Returns the objects that the env is made of, in the order that a checkpoint has."""
        raise NotImplementedError

    def resume(self, snapshot: State) -> None:
        """Goes on from the moment of a snapshot, whose attributes are back."""
        raise NotImplementedError

    def start_afresh(self, saved: State) -> None:
        """After a replay that went another way."""
        raise NotImplementedError

    def reset(self, seeds: Sequence[int], statistics: State) -> None:
        self.seed, self.inherited, self.snapshot = seeds[0], statistics, State()
        self._clear_record()
        with boundary.calling("making the env"), OwnGlobals(self.spaces.global_generators, self.seed):
            self.env = self.make()
            self.wrappers = Statistics(self.env, self.options, self.spaces)
        self.wrappers.load(statistics, frozen=not self.pool.progress_of(self.envs.start).training)
        # Seeded anew, since a constructor that seeds them would make every env the same.
        self.globals = OwnGlobals(self.spaces.global_generators, self.seed)
        layers = self.begin()
        self.attributes = EnvAttributes({} if self.pool.setup.cut_at else dict(enumerate(layers)), self.pool.digests)

    def take_snapshot(self, **more: Any) -> None:
        with boundary.calling("saving its state"):
            self.snapshot = {"attributes": self.attributes.changes(), "globals": self.globals.state(), **more}
        self._clear_record()

    def save(self) -> list[Any]:
        saved = {"seed": self.seed, "statistics": self.inherited, "snapshot": self.snapshot, "score": float(self.score)}
        saved |= {"actions": np.frombuffer(bytes(self.record), np.uint8), "progress": self.told}
        saved |= {"small": self.attributes.changes(), "large": self.attributes.changes(large=True)}
        return [capture(saved), *[None] * (len(self.live) - 1)]

    def load(self, saved: Sequence[Any]) -> bool:
        own, expected = saved[0], self.frames.copy()
        self.reset([own["seed"]], own["statistics"])
        self.to_tell = list(restore(None, own["progress"]))
        if snapshot := own["snapshot"]:
            self.attributes.load([*own["large"], *snapshot["attributes"]])
            self.globals.load(restore(None, snapshot["globals"]))
            self.frames[:], self.snapshot = expected, snapshot
            self.resume(snapshot)
        record = b"" if math.isnan(own.get("score", 0)) else restore(None, own["actions"]).tobytes()
        try:
            for actions in np.frombuffer(record, self.actions.dtype).reshape(-1, *self.actions.shape):
                self.actions[...] = actions
                self.step()
        except Exception:  # an episode that has gone another way may forbid the action
            self.score = math.nan
        self.to_tell, reached = [], self.record == record and self.score == own.get("score", self.score)
        if reached and np.array_equal(self.frames, expected):
            self.attributes.load(own["large"])
            return True
        self.start_afresh(own)
        return False

    def later_seed(self, seed: int) -> int:
        """For an env that is made anew at a resume. From `seed` itself, it would play its first episodes again."""
        return (seed + self.pool.progress[0] * 7919) % 2**31

    @property
    def recorded(self) -> int:
        return len(self.record) // self.actions.nbytes

    def _clear_record(self) -> None:
        self.record, self.score = bytearray(), 0.0
        self.told: list[tuple[Any, ...]] = []  # the progress at each reset, if the env follows it

    def statistics(self) -> State:
        return self.wrappers.state() if hasattr(self, "wrappers") else {}

    def close(self) -> None:
        self.env.close()

    def mask(self, info: dict[str, Any]) -> Any:
        return mask_in(info) if self.options.action_mask else None


class SingleAdapter(Replayed):
    """Its snapshots are taken just before a reset, when nothing of a simulator's state matters."""

    def begin(self) -> list[Any]:
        env, layers = self.env, parts(self.env)
        self.core, self.frame, self.cut_at = env.unwrapped, self.frames[0], self.pool.setup.cut_at or math.inf
        self.tally = next((layer for layer in layers if isinstance(layer, OwnReturn)), None)
        self.takes_int, self.age = self.spaces.actions.kind == "Discrete" and self.spaces.form != "team", 0
        self.takes_array = self.actions.ndim > 1 and not self.spaces.actions.parts and self.spaces.form != "team"
        self.own_row = self.actions[0]
        self.paid: Any = self.reward.data  # quicker to write than the array
        self.goals = GoalTap(env) if self.spaces.goal_columns else None
        self.action_bytes, self.draws_globally = self.actions.data.cast("B"), bool(self.spaces.global_generators)
        usual = self.spaces.observations.is_plain and self.spaces.form in ("single", "vector") and not self.goals
        self.plain_shape = self.frame.shape if usual else None
        self.read_keys = {*KEYS, "life_lost", *self.pool.keys, *(key.partition(".")[0] for key in self.pool.keys)}
        self.follows_progress = follows_progress(env, self.options)
        if self.spaces.form == "vector":
            self.core.lanes.assume(self.spaces)
        boundary.seed_what_reset_may_not(env, self.seed)
        progress = self.pool.progress_of(self.envs.start)
        self._reset(self.seed, progress._replace(frame=0, evaluation=None) if progress.training else progress)
        self._pass_over_wrappers()
        wrapped = layers.index(self.core) + 1
        return [*reversed(layers[:wrapped]), *layers[wrapped:]]

    def _pass_over_wrappers(self) -> None:
        """The outer ones whose work in a step is nothing, or a count that is kept here anyway."""
        self.stepped = env = self.env
        while self.spaces.form == "single" and type(env) in (TimeLimit, OrderEnforcing, MaskInInfo):
            if isinstance(env, MaskInInfo) and env.masks.source:
                break
            self.cut_at = min(self.cut_at, vars(env).get("_max_episode_steps", math.inf))
            self.stepped = env = env.env

    def step(self) -> None:
        self.record += self.action_bytes
        action = self.actions.item() if self.takes_int else self.own_row.copy() if self.takes_array else self.given()
        if self.draws_globally:
            with self.globals:
                observation, reward, terminated, truncated, info = boundary.step(self.stepped, action)
        else:
            observation, reward, terminated, truncated, info = boundary.step(self.stepped, action)
        self.age += 1
        self.score += reward
        # Mostly the observation is a frame as it stands, and nothing else has to be read.
        plain = (
            type(observation) is np.ndarray and observation.shape == self.plain_shape and observation.dtype.kind == "f"
        )
        if plain and not (
            terminated or truncated or self.age >= self.cut_at or (info and not self.read_keys.isdisjoint(info))
        ):
            self.frame[...], self.paid[0] = observation, reward
            return
        self.show(observation, info)
        if self.report(reward, terminated, truncated or self.age >= self.cut_at, info):
            self._restart(self.recorded >= SNAPSHOT_STEPS)

    def given(self) -> Any:
        """The action as the env takes it."""
        return self.spaces.actions.each(self.actions.copy())[0]

    def show(self, observation: Any, info: dict[str, Any]) -> None:
        boundary.write(self.spaces, observation, self.mask(info) if info else None, self.frame)

    def report(self, reward: float, terminated: bool, truncated: bool, info: dict[str, Any]) -> bool:
        """Writes all of a step's results but its frame. Says whether the episode is over."""
        if info:
            self.log(info)
            if self.options.life_loss_info and info.get("life_lost"):
                self.terminated[0] = True
        if self.goals:
            self.goals.write(self.pool.columns, self.rows.start)
        self.paid[0] += reward
        if over := terminated or truncated:
            self.terminated[0] |= terminated
            self.truncated[0], self.restarted[0], self.ended[0], self.last[:] = truncated, True, True, self.frames
            if self.tally:
                self.pool.env_return[self.rows] = self.tally.total
        return over

    def resume(self, snapshot: State) -> None:
        self._restart(snapshot=False)

    def start_afresh(self, saved: State) -> None:
        self.attributes.load([*saved["large"], *saved["small"]])
        self._restart(snapshot=True)

    def _restart(self, snapshot: bool) -> None:
        if snapshot:
            self.take_snapshot()
        progress = Progress(*self.to_tell.pop(0)) if self.to_tell else self.pool.progress_of(self.envs.start)
        self.told += [tuple(progress)] * self.follows_progress
        self._reset(None, progress)
        if snapshot:
            self.snapshot["attributes"] += self.attributes.outlasting()

    def _reset(self, seed: int | None, progress: Progress) -> None:
        if seed is None and type(self.core).__module__ == _KEEPS_ITS_WORLD:
            # A used Box2D world orders its contacts by its past, so an episode in one could not be replayed.
            self.core._destroy()
            self.core.world = type(self.core.world)()
        with self.globals:
            if self.follows_progress:
                with boundary.calling("on_progress"):
                    tell(self.env, self.options, progress)
            observation, info = boundary.reset(self.env, seed)
        self.age = 0
        if self.tally:
            self.tally.total = 0.0
        self.show(observation, info)
