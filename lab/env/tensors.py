"""Batched envs that take and give tensors, as Isaac Lab's and rsl_rl's do, and their adapter."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from lab.compile.disguise import Disguised, resident
from lab.compile.recording import mapped
from lab.core.state import State, capture, equal, restore
from lab.env.boundary import write
from lab.env.info import expose_nans, value_in
from lab.env.layers import parts
from lab.env.single import Replayed
from lab.env.vector import LAST_OBSERVATION

_TRIED_STEPS = 3


def takes_tensors(env: Any) -> bool:
    core = getattr(env, "unwrapped", env)
    batched = isinstance(getattr(core, "num_envs", None), int) and not isinstance(env, VectorEnv)
    return batched and isinstance(getattr(core, "device", None), str | torch.device)


class TensorEnv(VectorEnv[Any, Any, Any]):
    """Training uses `begin` and `advance`. All else takes it for a vector env that resets within the last step."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, env: Any) -> None:
        self.adapted, core = env, getattr(env, "unwrapped", env)
        self.num_envs, self.device = core.num_envs, torch.device(core.device)
        self.single_action_space = getattr(core, "single_action_space", None) or _unbounded(env.num_actions)
        if (space := getattr(core, "single_observation_space", None)) is None:
            space = mapped(_plain(env.get_observations()), Tensor, lambda values: _unbounded(*values.shape[1:]))
        self.single_observation_space = Dict(space) if isinstance(space, dict) else space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)

    def begin(self, seed: int | None) -> Any:
        """One that has no `reset` goes on from where it is."""
        if not hasattr(self.adapted, "reset"):
            return _plain(self.adapted.get_observations())
        takes_seed = {"seed", "kwargs"} & inspect.signature(self.adapted.reset).parameters.keys()
        return _plain(self.adapted.reset(**{"seed": seed} if takes_seed else {}))

    def advance(self, actions: Any) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        """The env gets copies of the actions, since it may keep them or change them."""
        observation, reward, *ends, info = self.adapted.step(
            mapped(actions, Tensor, lambda x: x.to(self.device, copy=True))
        )
        terminated, *truncated = (flags.reshape(-1).bool() for flags in ends)
        if not truncated:  # as rsl_rl has it
            cut = info["time_outs"].reshape(-1).bool() if "time_outs" in info else torch.zeros_like(terminated)
            terminated, truncated = terminated & ~cut, [terminated & cut]
        return _plain(observation), reward.reshape(-1), terminated, truncated[0], info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._arrays(self.begin(seed)), {}

    def step(self, actions: Any) -> Any:
        return self._arrays(self.advance(mapped(actions, np.ndarray, torch.from_numpy)))

    def close_extras(self, **_: Any) -> None:
        getattr(self.adapted, "close", tuple)()

    def _arrays(self, values: Any) -> Any:
        """A single number of `info` holds for every copy."""
        values = mapped(values, Tensor, lambda x: x.numpy(force=True).copy())
        return mapped(values, float | np.ndarray, lambda x: x if np.ndim(x) else np.full(self.num_envs, x))  # type: ignore[arg-type]


def _plain(observation: Any) -> Any:
    """Without the `info` that may come with it, and with a dict for a TensorDict."""
    observation = observation[0] if isinstance(observation, tuple) else observation
    return observation if isinstance(observation, Tensor) else {key: _plain(x) for key, x in observation.items()}


def _unbounded(*shape: int) -> Box:
    return Box(-np.inf, np.inf, shape)


class TensorAdapter(Replayed):
    """One session's env. It writes to wherever compiled code keeps the pool's arrays, so nothing need reach the host.

    It records no actions. A checkpoint has its attributes, and a resume tries whether those are all of its state.
    """

    keeps_info = on_device = True

    def make(self) -> TensorEnv:
        return self.pool.setup.make(len(self.live), self.seed)

    def begin(self) -> list[Any]:
        self.ages = torch.zeros(len(self.live), device=self.env.device)
        with self.globals:
            write(self.spaces, self.env._arrays(self.env.begin(self.seed)), None, self.frames)
        return parts(self.env)[1:]

    @cached_property
    def places(self) -> list[Any]:
        return list(map(_place, (self.actions, self.live, self.frames, self.last, self.reward, self.flags)))

    def step(self) -> None:
        actions, live, frames, last, paid, flags = self.places
        with self.globals:
            given = mapped(self.spaces.actions.nested(actions), Disguised, lambda values: values.tensor)
            observation, reward, terminated, truncated, info = self.env.advance(given)
        if cut_at := self.pool.setup.cut_at:
            truncated = truncated | (self.ages.add_(1) >= cut_at)
            self.ages.masked_fill_(terminated | truncated, 0)
        ended = terminated | truncated
        paid.tensor.copy_(reward).mul_(live.tensor)
        flags.tensor.copy_(torch.stack([terminated, truncated, ended, ended])).logical_and_(live.tensor)
        last[...] = frames  # the nearest that there is, if it gives no last observation
        final = next((_plain(info[key]) for key in LAST_OBSERVATION if key in info), None)
        for seen, place in ((observation, frames), *[(final, last)] * (final is not None)):
            write(self.spaces, mapped(seen, Tensor, lambda x: Disguised(x.to(frames.tensor.device))), None, place)
        self._log(info)

    def _log(self, info: Mapping[str, Any]) -> None:
        for key in self.pool.keys:
            if (value := value_in(info, key)) is not None or key in self.pool.info:
                place = _place(self.pool.info_of(key)[self.rows]).tensor
                place[:] = value.reshape(-1) if isinstance(value, Tensor) else np.nan if value is None else float(value)
                if value is not None and key in self.options.constraints:
                    expose_nans(Disguised(place))

    def save(self) -> list[Any]:
        self.take_snapshot()
        return super().save()

    def load(self, saved: Sequence[Any]) -> bool:
        own, expected = saved[0], self.frames.copy()
        self.reset([own["seed"]], {})
        exact = self._repeats_itself()
        self.close()
        self.reset([own["seed"] if exact else self.later_seed(own["seed"])], {})
        self._put_back(own["snapshot"] | {"attributes": [*own["large"], *own["small"]]})
        if exact:
            self.frames[:] = expected
        else:
            self.begin()
        return exact

    def _put_back(self, snapshot: State) -> None:
        self.attributes.load(snapshot["attributes"])
        self.globals.load(restore(None, snapshot["globals"]))

    def _repeats_itself(self) -> bool:
        """Whether a new one that is given its attributes takes the same steps."""

        def play() -> Any:
            with self.globals:
                return [self.env.step(actions)[:4] for _ in range(_TRIED_STEPS)]

        self.env.action_space.seed(0)
        actions = self.env.action_space.sample()
        play()
        snapshot = {"attributes": self.attributes.all_changes(), "globals": capture(self.globals.state())}
        first = capture(play())
        self.close()
        self.reset([self.seed], {})
        self._put_back(snapshot)
        return equal(first, capture(play()))


def _place(array: np.ndarray) -> Disguised:
    return own if isinstance(own := resident(array), Disguised) else Disguised(torch.from_numpy(array))
