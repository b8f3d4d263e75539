"""What a policy file holds, and the agent and env that can be made from it."""

import copy
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from lab.agent import Agent
from lab.core import registry
from lab.core.errors import SpecError, blaming, describe
from lab.core.processes import torch_threads
from lab.core.secrecy import VARIABLE
from lab.core.state import State, restore
from lab.env.make import make_env
from lab.env.statistics import Statistics
from lab.spaces.spaces import Spaces
from lab.spec.env_options import EnvOptions
from lab.spec.imports import run_imports
from lab.spec.resolve import resolve

_COMPONENTS: tuple[tuple[registry.Kind, str, str], ...] = (
    ("algorithm", "algorithm", "name"),
    ("memory", "memory", "name"),
    ("net", "net", "type"),
    ("net", "critic_net", "type"),
)


@dataclass(frozen=True)
class SavedPolicy:
    spec: dict[str, Any]
    spaces: Spaces
    session: int
    frame: int
    score: float | None
    """The return that made it its session's best."""
    weights: dict[str, Any]
    source: str
    """Where it came from, for messages."""
    statistics: State
    """Those of the env's wrappers."""
    endless: bool
    """Whether its episodes have been seen not to end."""

    @classmethod
    def from_content(cls, content: dict[str, Any], source: str) -> "SavedPolicy":
        weights = {key: content[key] for key in ("nets", "modules", "normalizer", "attributes")}
        spaces = Spaces.from_dict(content["spaces"])
        origin = content["spec"], spaces, content["session"], content["frame"], content["return"]
        return cls(*origin, weights, source, restore(None, content["wrappers"]), content["endless"])

    @property
    def masked(self) -> bool:
        """Whether it was trained under the env's action masks, and those are not part of the observation."""
        return self.spaces.observations.mask_size > 0 and not self.spaces.observations.mask_path

    def acting_spec(self) -> dict[str, Any]:
        """The spec without what only training needs. Imports that define the agent's parts have run."""
        self._import_agent_parts()
        spec = copy.deepcopy({key: value for key, value in self.spec.items() if key not in ("search", "study")})
        spec["meta"] |= {"imports": [], "trackers": [], "init_from": None}
        if "demos" in spec["agent"]:  # never read, but they may be named by a variable that is not set here
            spec["agent"]["demos"] = VARIABLE.sub("unset", spec["agent"]["demos"])
        return spec

    def build_agent(self, maskable: bool = True) -> Agent:
        """One session, on the CPU, at the saved frame. If `maskable`, any choices take a mask, trained with or not."""
        # Nothing lies beside the null device, so no file that happens to share the env's module name is run.
        spec = resolve(self.acting_spec(), folder=Path(os.devnull), source=self.source)
        actions, layout = self.spaces.actions, self.spaces.observations
        if maskable and not actions.continuous:
            layout = replace(layout, mask_size=actions.size)
        with blaming(self.source), torch_threads(1):
            agent = Agent(spec, replace(self.spaces, observations=layout), [0])
            try:
                agent.load_weights(0, self.weights)
                agent.take_learned(self.weights["attributes"])
            except (ValueError, RuntimeError) as error:
                raise SpecError(
                    f"agent.net: the saved weights do not fit the net as it is built now ({describe(error)}). "
                    "Use the code that the policy was trained with."
                ) from None
        agent.algorithm.advance(self.frame)
        return agent

    def make_env(self, render_mode: str | None = None) -> gym.Env[Any, Any]:
        failures = [failure for entry in self.spec["meta"]["imports"] if (failure := _import_failure(entry))]
        with blaming(self.source):
            try:
                env = make_env(options := EnvOptions.model_validate(self.spec["env"]), render_mode)
            except SpecError as error:
                raise (failures[0] if failures else error) from None
        Statistics(env, options, self.spaces).load(self.statistics, frozen=True)
        return env

    def _import_agent_parts(self) -> None:
        """Runs imports only while a part is unknown, and passes over those that fail: they may be the env's."""
        failures = []
        for entry in self.spec["meta"]["imports"]:
            if not self._knows_agent_parts() and (failure := _import_failure(entry)):
                failures.append(failure)
        if failures and not self._knows_agent_parts():
            raise SpecError(
                f"{self.source}: {failures[0]} To open this policy, first import the code that registers its parts."
            )

    def _knows_agent_parts(self) -> bool:
        names = ((kind, (self.spec["agent"].get(block) or {}).get(key)) for kind, block, key in _COMPONENTS)
        return all(name is None or name in registry.components(kind) for kind, name in names)


def _import_failure(entry: str) -> SpecError | None:
    try:
        run_imports([entry])
    except SpecError as error:
        return error
    return None
