"""Plays a saved policy's episodes into a dataset."""

import copy
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from lab.core.errors import SpecError
from lab.memory.datasets import flattened
from lab.policy.episodes import Env, PlayedEpisode, open_env, play
from lab.policy.saved import SavedPolicy
from lab.spaces.masks import mask_flags, mask_in
from lab.store.files import write_atomic


class _Taped(NamedTuple):
    observation: Any
    mask: Any
    action: Any = None
    """That which led here, like the rest."""
    reward: float = 0.0
    terminated: bool = False


class _Taping(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, saved: SavedPolicy) -> None:
        super().__init__(env)
        self.saved = saved
        self.tapes: list[list[_Taped]] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed)
        self.tapes.append([_Taped(copy.deepcopy(result[0]), self._mask(result[1]))])
        return result

    def step(self, action: Any) -> Any:
        taken = copy.deepcopy(action)
        observation, reward, terminated, _, info = result = self.env.step(action)
        outcome = np.asarray(reward, float).item(), bool(terminated)
        self.tapes[-1].append(_Taped(copy.deepcopy(observation), self._mask(info), taken, *outcome))
        return result

    def _mask(self, info: dict[str, Any]) -> np.ndarray | None:
        return (
            (mask_flags(self.saved.spaces.actions, mask_in(info)) != 0).astype(np.int8) if self.saved.masked else None
        )


class DatasetRecorder:
    """Iterate over `play`, and then write."""

    def __init__(self, saved: SavedPolicy) -> None:
        if saved.spaces.form in ("team", "turn_based"):
            raise SpecError(f"{saved.source}: record needs an env of one agent, and this one has several.")
        self.saved, self.env = saved, _Taping(open_env(saved), saved)
        self.seeds: list[int] = []

    def play(self, count: int) -> Iterator[PlayedEpisode]:
        with self.env:
            for episode in play(self.saved, [self.env], count):
                self.seeds.append(episode.seed)
                yield episode

    def write_npz(self, path: Path) -> None:
        episodes = []
        for episode in self._episodes():
            infos = episode.pop("infos")
            seen = [
                *flattened("observations", episode.pop("observations")),
                *(("action_masks", x) for x in infos.values()),
            ]
            arrays = {name: x for key, values in episode.items() for name, x in flattened(key, values)}
            episodes.append(arrays | {name: x[:-1] for name, x in seen} | {f"next_{name}": x[1:] for name, x in seen})
        joined: dict[str, Any] = {name: np.concatenate([one[name] for one in episodes]) for name in episodes[0]}
        np.savez_compressed(file := io.BytesIO(), **joined)
        write_atomic(path, file.getvalue())

    def write_minari(self, path: Path) -> None:
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_storage import MinariStorage

        env, spec = self.env, self.saved.spec
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (folder := Path(scratch, "dataset")).mkdir()
            storage = MinariStorage.new(folder / "data", env.observation_space, env.action_space, jpeg_encoding=False)
            storage.update_metadata(
                {
                    "dataset_id": f"lockstep/{path.name}-v0",
                    "minari_version": minari.__version__,
                    "algorithm_name": spec["agent"]["algorithm"]["name"],
                    "description": f"Greedy episodes of {spec['env']['name']}, after {self.saved.frame} frames.",
                }
            )
            pairs = zip(self.seeds, self._episodes(), strict=True)
            storage.update_episodes(EpisodeBuffer(seed=seed, **episode) for seed, episode in pairs)
            folder.rename(path)

    def _episodes(self) -> Iterator[dict[str, Any]]:
        def batch(space: gym.Space[Any], items: Any) -> Any:
            return concatenate(space, items, cast(Any, create_empty_array(space, len(items))))

        for tape in self.env.tapes:
            observations, masks, actions, rewards, terminations = zip(*tape, strict=True)
            yield {
                "observations": batch(self.env.observation_space, observations),
                "actions": batch(self.env.action_space, actions[1:]),
                "rewards": np.array(rewards[1:]),
                "terminations": np.array(terminations[1:]),
                "truncations": (np.arange(1, len(tape)) == len(tape) - 1) & (not terminations[-1]),
                "infos": {"action_mask": np.stack(masks)} if self.saved.masked else {},
            }
