"""Envs that are already vectorised: their adapter, and such an env one copy wide, as an ordinary one."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from lab.core.errors import SpecError
from lab.core.objects import has_state_dict
from lab.core.state import State, restore
from lab.env.boundary import EnvFault, write
from lab.env.info import givers
from lab.env.layers import owner_of, parts
from lab.env.masks import MaskReader
from lab.env.options import EnvOptions
from lab.env.single import SNAPSHOT_STEPS, Replayed
from lab.spaces.actions import Actions
from lab.spaces.masks import KEYS, allowed_action, mask_in
from lab.spaces.spaces import Spaces

LAST_OBSERVATION = ("final_obs", "final_observation", "terminal_observation")
DECLARE = 'Set its metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'


def is_envpool(envs: Any) -> bool:
    """Of an env, or of a function that makes one. It takes its seed only when it is made."""
    return any(str(getattr(own, "__module__", "")).startswith("envpool") for own in (envs, *type(envs).__mro__))


def lane(batch: Any, index: int) -> Any:
    """One copy's share of observations, or of an `info` whose `_key` says which copies have `key`."""
    if isinstance(batch, Mapping):
        return {key: lane(part, index) for key, part in batch.items() if _is_given(batch, key, index)}
    return tuple(lane(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]


def _is_given(info: Mapping[str, Any], key: Any, index: int) -> bool:
    has_lanes = isinstance(info[key], Mapping | tuple | list) or np.ndim(info[key])
    return bool(has_lanes and not (str(key)[:1] == "_" and key[1:] in info) and info.get(f"_{key}", {index: 1})[index])


class _VectorStep(NamedTuple):
    obs: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: dict[str, Any]
    endings: dict[int, tuple[Any, dict[str, Any]]]
    """For each copy that has been reset already, its last observation, if the env gave it, and its last `info`."""


class Lanes:
    """Gives the results of any vector env in one form, with what `action_masks()` says put into `info`."""

    def __init__(self, envs: VectorEnv, options: EnvOptions) -> None:
        self.envs, self.masks = envs, MaskReader(envs, envs.single_action_space, options.action_mask, (envs.num_envs,))
        # ALE's metadata is shared between its instances, so its attribute comes first.
        mode = vars(envs.unwrapped).get("autoreset_mode") or envs.metadata.get("autoreset_mode")
        self.latest: tuple[Any, dict[str, Any]] = None, {}  # the observations, and their info
        self.mode = AutoresetMode(mode) if mode else AutoresetMode.NEXT_STEP if is_envpool(envs) else None

    def assume(self, spaces: Spaces) -> None:
        """Takes what a try of the env has shown of a mode that it does not declare."""
        self.mode = self.mode or (None if spaces.has_absences else AutoresetMode.SAME_STEP)

    def reset(self, seed: int | None, which: np.ndarray | None = None) -> tuple[Any, dict[str, Any]]:
        how: dict[str, Any] = {"seed": seed} if which is None else {"options": {"reset_mask": which.copy()}}
        observation, info = self.envs.reset(**{} if is_envpool(self.envs) else how)
        self.latest = observation, self._completed(info)
        return self.latest

    def step(self, actions: Any) -> _VectorStep:
        observation, reward, terminated, truncated, info = self.envs.step(actions)
        info, endings = self._completed(info), {}
        self.latest = observation, info
        key = next((key for key in LAST_OBSERVATION if key in info), None)
        if self.mode == AutoresetMode.SAME_STEP or (key and not self.mode):
            for index in np.flatnonzero(np.logical_or(terminated, truncated)).tolist():
                # Beside the ending, a mask is that of the next episode.
                own = lane({name: x for name, x in info.items() if name not in (*LAST_OBSERVATION, *KEYS)}, index)
                endings[index] = lane(info[key], index) if key else None, own.get("final_info", own) or {}
        return _VectorStep(observation, reward, terminated, truncated, info, endings)

    def _completed(self, info: Any) -> dict[str, Any]:
        if isinstance(info, list | tuple):  # a dict for each copy, as Stable-Baselines3 has it
            info, each = {}, info
            for index, own in enumerate(each):
                VectorEnv._add_info(self.envs, info, own, index)
        return self.masks.added(info)


class OneCopy(gym.Env[Any, Any]):
    """A vector env's first copy. Each episode is seeded, so that it can be replayed. Any other copies mimic it."""

    lab_form, unsaved = "vector", ("lanes", "seen")

    def __init__(self, envs: VectorEnv, remake: Callable[[int], VectorEnv], options: EnvOptions) -> None:
        self.adapted, self.lanes, self.remake, self.options = envs, Lanes(envs, options), remake, options
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space
        self.metadata, self.render_mode = dict(envs.metadata), envs.render_mode
        for name in ("compute_reward", "compute_terminated"):  # for hindsight
            if (owner := owner_of(envs, name)) is not None:
                setattr(self, name, getattr(owner, name))
        core = envs.unwrapped  # one that the spec names, and not `make_vec`, has had this seen to
        if type(core).__name__ == "AtariVectorEnv" and core.spec and "reward_clipping" not in core.spec.kwargs:
            raise SpecError(
                "env.name: ALE's vector env clips rewards, so its returns are not the game's score. Give make_vec "
                'reward_clipping=False, and set env.reward_scale to "sign".'
            )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if is_envpool(self.adapted) and seed is not None:
            self.adapted.close()
            self.adapted = self.lanes.envs = self.remake(seed)
        observation, info = self.lanes.reset(int(self.np_random.integers(2**31)))
        self.seen = lane(observation, 0)
        return self.seen, lane(info, 0)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        step = self.lanes.step(self.batch_of(action))
        if self.lanes.mode == AutoresetMode.DISABLED and (ended := step.terminated | step.truncated).any() > ended[0]:
            self.lanes.reset(None, ended)
        seen, info = step.endings.get(0) or (lane(step.obs, 0), lane(step.info, 0))
        self.seen = self.seen if seen is None else seen  # the nearest that there is to a last observation
        return self.seen, step.reward[0], step.terminated[0], step.truncated[0], info

    def batch_of(self, action: Any) -> Any:
        actions = [action, *(self._mimicked(action, index) for index in range(1, self.adapted.num_envs))]
        empty: Any = create_empty_array(self.action_space, len(actions))
        return concatenate(self.action_space, actions, empty)

    def _mimicked(self, action: Any, index: int) -> Any:
        """Another copy may forbid it."""
        given = (mask_in(lane(own, index)) for own in self.lanes.latest if isinstance(own, Mapping))
        mask = next((own for own in given if own is not None and self.options.action_mask), None)
        return action if mask is None else allowed_action(Actions.of(self.action_space), mask, self.np_random)

    def render(self) -> Any:
        return None if (frames := self.adapted.render()) is None else frames[0]

    def close(self) -> None:
        self.adapted.close()


class VectorAdapter(Replayed):
    """One session's vector env. A copy that resets at its next step is absent for that step.

    Its copies share no moment between episodes, so a resume is exact only if its attributes show all of its state.
    """

    def make(self) -> VectorEnv:
        return self.pool.setup.make(len(self.live), self.seed)

    def begin(self) -> list[Any]:
        self.lanes, self.waiting = Lanes(self.env, self.options), np.zeros(len(self.live), np.bool_)
        self.lanes.assume(self.spaces)
        with self.globals:
            self.write(*self.lanes.reset(self.seed), self.frames)
        return parts(self.env)

    def step(self) -> None:
        if self.recorded >= SNAPSHOT_STEPS:
            self.take_snapshot(waiting=self.waiting.tolist())
            if isinstance(self.env.unwrapped, AsyncVectorEnv) and not has_state_dict(self.env):
                self.score = math.nan  # its state is in other processes, so a replay need not be tried
        self.record += self.actions.tobytes()
        absent, ended = self.waiting, self.ended
        with self.globals:
            step = self.lanes.step(self.spaces.actions.nested(self.actions.copy()))
        self.reward[:], self.terminated[:], self.truncated[:] = step[1:4]
        self.score += self.reward.sum()
        ended[:] = self.terminated | self.truncated
        if (absent & (ended | (self.reward != 0))).any():
            raise EnvFault("step", f"the step after an episode's end paid or ended, so it was no reset. {DECLARE}")
        if step.endings:
            self.last[:] = self.frames  # the nearest that there is, for a copy that gives no last observation
        self.write(step.obs, step.info, self.frames)
        self.log(step.info, 0, len(absent))
        for values in self.pool.info.values():
            values[self.rows][absent | ended if step.endings else absent] = math.nan
        for index, (last, info) in step.endings.items():
            self.log(info, index)
            if last is not None:
                self.write(last, info, self.last[index])
        self.waiting = np.zeros_like(absent)
        if not step.endings and ended.any():
            self.last[:] = self.frames
            if self.lanes.mode == AutoresetMode.DISABLED:
                with self.globals:
                    self.write(*self.lanes.reset(None, ended), self.frames)
                self.frames[~ended] = self.last[~ended]
            else:
                self.waiting[:] = ended
        self.terminated[:], self.restarted[:] = self.terminated | absent, ended | absent
        if self.spaces.has_absences:
            self.pool.columns["absent"][self.rows] = absent

    def write(self, observation: Any, info: dict[str, Any], frames: np.ndarray) -> None:
        if (masks := self.mask(info)) is not None and frames.ndim > 1 and not _all_give_all(info, KEYS):
            masks = np.fromiter((mask_in(lane(info, index)) for index in range(len(frames))), object, len(frames))
        write(self.spaces, observation, masks, frames)

    def resume(self, snapshot: State) -> None:
        self.waiting = np.array(restore(None, snapshot["waiting"]))

    def start_afresh(self, saved: State) -> None:
        self.close()
        self.reset([self.later_seed(saved["seed"])], saved["statistics"])
        self.attributes.load([*saved["large"], *saved["small"]])
        self.begin()
        self.take_snapshot(waiting=self.waiting.tolist())


def _all_give_all(info: Mapping[str, Any], keys: Any) -> bool:
    nested = (_all_give_all(info[key], info[key]) for key in keys if isinstance(info.get(key), Mapping))
    return all(np.all(givers(info, key)) for key in keys if key in info) and all(nested)
