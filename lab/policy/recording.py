"""Plays a saved policy's episodes into a dataset."""

import copy
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from lab.core.errors import SpecError
from lab.env.info import costs_in
from lab.memory.datasets import flattened
from lab.policy.episodes import Moment, PlayedEpisode
from lab.policy.saved import SavedPolicy
from lab.spaces.masks import mask_flags, mask_in
from lab.store.files import write_atomic


class DatasetRecorder:
    """It watches episodes as they are played, and then writes them."""

    def __init__(self, saved: SavedPolicy) -> None:
        if saved.spaces.form in ("team", "turn_based"):
            raise SpecError(f"{saved.source}: record needs an env of one agent, and this one has several.")
        self.saved, self.tapes = saved, list[list[Moment]]()
        self.limited = list(saved.spec["env"].get("constraints", ()))

    def __call__(self, moment: Moment) -> None:
        if moment.action is None:
            self.env = moment.env
            self.tapes.append([])
        mask = self.saved.masked and (mask_flags(self.saved.spaces.actions, mask_in(moment.info)) != 0).astype(np.int8)
        info = {"mask": mask, "costs": costs_in(moment.info, self.limited)}
        self.tapes[-1].append(moment._replace(observation=copy.deepcopy(moment.observation), info=info))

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
        if self.limited:
            joined["costs"] = np.array([moment.info["costs"] for tape in self.tapes for moment in tape[1:]])
        np.savez_compressed(file := io.BytesIO(), **joined)
        write_atomic(path, file.getvalue())

    def write_minari(self, path: Path, played: list[PlayedEpisode]) -> None:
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
            pairs = zip(played, self._episodes(), strict=True)
            storage.update_episodes(EpisodeBuffer(seed=one.seed, **episode) for one, episode in pairs)
            folder.rename(path)

    def _episodes(self) -> Iterator[dict[str, Any]]:
        def batch(space: gym.Space[Any], items: Any) -> Any:
            return concatenate(space, items, cast(Any, create_empty_array(space, len(items))))

        for tape in self.tapes:
            _, observations, infos, actions, rewards, terminations = zip(*tape, strict=True)
            yield {
                "observations": batch(self.env.observation_space, observations),
                "actions": batch(self.env.action_space, actions[1:]),
                "rewards": np.array(rewards[1:]),
                "terminations": np.array(terminations[1:]),
                "truncations": (np.arange(1, len(tape)) == len(tape) - 1) & (not terminations[-1]),
                "infos": {"action_mask": np.stack([info["mask"] for info in infos])} if self.saved.masked else {},
            }
