"""A trained policy, on its own."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lab.env.options import is_atari
from lab.ops.streams import Purpose, Streams, derive_seed
from lab.policy.saved import SavedPolicy
from lab.policy.standalone import Standalone
from lab.spaces.leaves import Leaf, nested
from lab.spaces.masks import mask_flags

_ALE_GREY = np.array([0.2989, 0.587, 0.114])


class Policy:
    """Turns an env's raw observations into actions for `env.step`. `lab.load_policy` makes one.

    It does all that training did in between: resizing, frame stacking, normalising, recurrent state, masks and scaling.
    """

    def __init__(self, saved: SavedPolicy) -> None:
        self.saved, self._module = saved, Standalone(saved)
        self.session, self.frame = saved.session, saved.frame
        """Its session's number, and how many frames it had trained for."""
        self._state: Tensor | None = None
        self.reset(seed=saved.spec["meta"]["seed"])

    @property
    def spec(self) -> dict[str, Any]:
        """The spec that it was trained with."""
        return copy.deepcopy(self.saved.spec)

    def make_env(self, render_mode: str | None = None) -> gym.Env[Any, Any]:
        """The env as it was trained on, with its arguments, wrappers, frame skip and time limit."""
        return self.saved.make_env(render_mode)

    def reset(self, rows: ArrayLike | None = None, *, seed: int | None = None) -> None:
        """Starts an episode: in all envs, or in the `rows` of a batch, given as flags or indices.

        `seed` restarts the random numbers that sampling uses.
        """
        if seed is not None:
            self._random = Streams([derive_seed(seed, Purpose.EVALUATION_POLICY)])
        if rows is None:
            self._state = None
            self._module.algorithm.episode_state.zero_()
        elif np.size(rows) and self._state is not None:
            index = torch.tensor(np.atleast_1d(rows))
            index = index if index.dtype == torch.bool else index.long()
            self._state[index] = self._module.algorithm.episode_state[0, index] = 0

    @torch.no_grad()
    def act(self, observation: Any, *, greedy: bool = True, action_mask: Any = None) -> Any:
        """The action for one observation, or an array of actions for a batch, laid out as a vector env gives it.

        Of a Dict observation, it needs only the keys that the actor reads. If that is one array, it may come bare.
        Without `greedy`, it explores as training did at `frame`. `action_mask` is the env's `info["action_mask"]`.
        """
        module, algorithm = self._module, self._module.algorithm
        with contextlib.nullcontext() if greedy else algorithm.actor.stack.acting(self._random):
            outputs, state, batch = self._outputs(observation, action_mask)
        if state is not None:
            self._state = state
        chosen = algorithm.greedy(outputs) if greedy and algorithm.has_greedy else algorithm.act(outputs, self._random)
        parts, entries = module.actions.all_parts, []
        for (path, part), tensor in zip(parts, module.actions.tensors_to_env(chosen[0]), strict=True):
            values = tensor.numpy() if batch else tensor.numpy()[0, ...]
            entries.append((path, int(values) if part.kind == "Discrete" and not batch else values))
        return nested(entries)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """`act`, as Stable-Baselines3 calls it. Given no `state`, a policy that remembers goes on from its own."""
        if state is not None:
            self._state = torch.tensor(state[0])
        if episode_start is not None and np.all(episode_start):
            self.reset()
        elif episode_start is not None:
            self._state_for(np.shape(episode_start))  # this may be its first batch of that size
            self.reset(np.asarray(episode_start, bool))
        action = self.act(observation, greedy=deterministic, action_mask=action_masks)
        after = (self._state.numpy().copy(),) if self._state is not None and self._module.state_size else None
        return np.array(action) if isinstance(action, int) else action, after

    @torch.no_grad()
    def probabilities(self, observation: Any, *, action_mask: Any = None) -> np.ndarray:
        """The chance of each choice. Those of several discrete parts lie side by side, as in a mask.

        A learner of Q values gives all to its greedy choice. It remembers nothing of this observation.
        """
        algorithm, actions = self._module.algorithm, self._module.actions
        if not actions.choices:
            raise ValueError(f"{actions.kind} actions have no probabilities. Sample them with act(greedy=False).")
        outputs, _, batch = self._outputs(observation, action_mask)
        if (chances := algorithm.probabilities(outputs)) is None:
            chances = actions.features(algorithm.greedy(outputs))[..., : sum(actions.choices)]
        return chances.numpy().reshape(*batch, -1)

    @torch.no_grad()
    def value(self, observation: Any, *, action_mask: Any = None) -> np.ndarray:
        """The discounted return that it expects from here, in the env's units. It remembers nothing of this."""
        module, saved, factor = self._module, self.saved, self.saved.spec["env"]["reward_scale"]
        whole, algorithm = saved.spaces.observations, module.algorithm
        if saved.reward_unit is None or isinstance(factor, str):
            raise ValueError("This policy learned from rewards that cannot be turned back into the env's.")
        if any(net.state_size for net in algorithm.setup.nets.built) or (
            module.past_size and module.layout.leaves != whole.leaves
        ):
            raise ValueError("This policy's value depends on earlier steps that it does not keep.")
        given, batch = self._tensors(observation, whole.leaves)
        frames = module.frames(whole.leaves, given, self._state_for(batch))
        if size := algorithm.actor.observer.layout.mask_size:
            flags = module.own_mask(given) if action_mask is None else self._mask(action_mask, batch)
            frames = torch.cat(
                [frames, (torch.ones(size) if flags is None else flags.float()[:, None]).expand(*frames.shape[:2], -1)],
                -1,
            )
        if (values := algorithm.values(frames.flatten(1).unsqueeze(0))) is None:
            raise ValueError(f"{saved.spec['agent']['algorithm']['name']} learns no value.")
        return values.numpy().reshape(batch) * saved.reward_unit / (factor or 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self.saved,), (self._state, self._random, self._module.algorithm.episode_state)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._state, self._random, self._module.algorithm.episode_state = copy.deepcopy(state)

    def __repr__(self) -> str:
        spec = self.saved.spec
        trained = f"{spec['agent']['algorithm']['name']} on {spec['env']['name']}"
        return f"<Policy: {trained}, session {self.session}, frame {self.frame}>"

    def _outputs(self, observation: Any, action_mask: Any) -> tuple[Tensor, Tensor | None, tuple[int, ...]]:
        """Those of the actor, the state that would follow, and the batch's shape."""
        module = self._module
        given, batch = self._tensors(observation, module.leaves if action_mask is None else module.layout.leaves)
        mask = None if action_mask is None else self._mask(action_mask, batch)
        return *module.outputs(given, mask, self._state_for(batch)), batch

    def _state_for(self, batch: tuple[int, ...]) -> Tensor | None:
        module, algorithm, count = self._module, self._module.algorithm, batch[0] if batch else 1
        if self._state is None or (not module.state_size and len(self._state) != count):
            self._state = torch.zeros(count, module.state_size)
        if len(self._state) != count:
            raise ValueError(
                f"This policy is following {len(self._state)} episode(s), but was given {count} observation(s). "
                "Call reset() before changing the size of the batch."
            )
        if algorithm.episode_state.shape[1] != count:
            algorithm.episode_state = torch.zeros(1, count, algorithm.episode_state.shape[-1])
        return self._state if module.state_size else None

    def _tensors(self, observation: Any, leaves: Sequence[Leaf]) -> tuple[dict[Leaf, Tensor], tuple[int, ...]]:
        """These arrays of the observation with a batch axis, and the batch's shape as given: () or (N,)."""
        if len(leaves) == 1 and isinstance(observation, np.ndarray | Tensor) and str in map(type, leaves[0].path):
            observation = nested([(leaves[0].path, observation)])
        arrays = [self._array(leaf, observation) for leaf in leaves]
        pairs, batch = list(zip(leaves, arrays, strict=True)), arrays[0].shape[:1]
        exact = all(values.shape == (*batch, *leaf.env_shape) for leaf, values in pairs)
        loose = all(values.shape[:1] == batch and leaf.fits(values.shape[1:]) for leaf, values in pairs)
        if not exact and (not loose or all(leaf.fits(values.shape) for leaf, values in pairs)):
            batch = ()
        if batch == (0,):
            raise ValueError(f"{leaves[0].label} has shape {arrays[0].shape}, which is an empty batch.")
        tensors = {}
        for leaf, values in pairs:
            dtype = np.int64 if leaf.kind == "one_hot" else np.float64 if leaf.origin else np.float32
            values = np.array(leaf.conform(values, batch), dtype, order="C")
            if not np.isfinite(values).all():
                raise ValueError(f"{leaf.label} is not finite.")
            tensors[leaf] = torch.from_numpy(values.reshape(-1, *leaf.env_shape))
        return tensors, batch

    def _array(self, leaf: Leaf, observation: Any) -> np.ndarray:
        values = leaf.pick(observation)
        grey_screen = leaf.kind == "pixels" and len(leaf.env_shape) == 2 and is_atari(self.saved.spec["env"]["name"])
        if grey_screen and values.shape[-3:] == (*leaf.env_shape, 3):
            return np.floor(values @ _ALE_GREY + 0.5)
        return values

    def _mask(self, mask: Any, batch: tuple[int, ...]) -> Tensor:
        actions = self._module.actions
        if not actions.choices:
            raise ValueError(f"action_mask cannot apply to {actions.kind} actions.")
        return torch.from_numpy(mask_flags(actions, mask, batch) != 0).view(-1, actions.size)
