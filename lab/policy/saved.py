"""What a policy file holds, and the agent and env that can be made from it."""

import copy
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from lab.agent import Agent
from lab.core import registry
from lab.core.code_files import SCRIPT
from lab.core.errors import SpecError, blaming, describe
from lab.core.processes import torch_threads
from lab.core.secrecy import VARIABLE, masked
from lab.core.snapshot import Snapshot, current
from lab.core.state import State
from lab.env.make import make_env
from lab.env.options import EnvOptions
from lab.env.statistics import Statistics
from lab.spaces.spaces import Spaces
from lab.spec.resolve import resolve
from lab.store.records import is_run
from lab.store.user_code import agent_parts, for_policy, of_policy, require_same_unstored


@dataclass(frozen=True)
class SavedPolicy:
    spec: dict[str, Any]
    spaces: Spaces
    session: int
    frame: int
    weights: dict[str, Any]
    source: str
    """Where it came from, for messages."""
    statistics: State
    """Those of the env's wrappers."""
    endless: bool
    """Whether its episodes have been seen not to end."""
    code: Snapshot = field(default_factory=current)
    reward_unit: float | None = None
    """The env's reward that its values count as 1, if that is known."""

    @classmethod
    def from_content(cls, content: dict[str, Any], source: str) -> "SavedPolicy":
        weights = {key: content[key] for key in ("nets", "modules", "normalizer", "attributes")}
        spaces = Spaces.from_dict(content["spaces"])
        origin = content["spec"], spaces, content["session"], content["frame"]
        unit = content.get("reward_unit", None if content["spec"]["env"]["normalize_reward"] else 1.0)
        return cls(*origin, weights, source, content["wrappers"], content["endless"], reward_unit=unit)

    def __reduce__(self) -> tuple[Any, ...]:
        """As in a policy file: with its code, and without secrets."""
        return _unpickled, (vars(self) | {"spec": masked(self.spec), "code": for_policy(self.code)},)

    @property
    def masked(self) -> bool:
        """Whether it was trained under the env's action masks, and those are not part of the observation."""
        return self.spaces.observations.mask_size > 0 and not self.spaces.observations.mask_path

    def acting_spec(self) -> dict[str, Any]:
        """The spec without what only training needs. Imports that define the agent's parts have run."""
        self._import_agent_parts()
        spec = copy.deepcopy({key: value for key, value in self.spec.items() if key not in ("search", "study")})
        spec["meta"] |= {"imports": [], "trackers": [], "init_from": None, "baselines": {}, "test": None}
        if "demos" in spec["agent"]:  # never read, but they may be named by a variable that is not set here
            spec["agent"]["demos"] = VARIABLE.sub("unset", spec["agent"]["demos"])
        return spec

    def build_agent(self, maskable: bool = True) -> Agent:
        """One session, on the CPU, at the saved frame. If `maskable`, any choices take a mask, trained with or not."""
        # Nothing lies beside the null device, so no file that happens to share the env's module name is run.
        with self.code:
            spec = resolve(self.acting_spec(), folder=Path(os.devnull), source=self.source)
        seed = spec.session_seed(0 if spec.meta.distributed else self.session)  # a net may draw its own structure
        actions, layout = self.spaces.actions, self.spaces.observations
        if maskable and not actions.continuous:
            layout = replace(layout, mask_size=actions.size)
        with self.code, blaming(self.source), torch_threads(1):
            agent = Agent(spec, replace(self.spaces, observations=layout), [seed])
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
        failures = list(filter(None, map(self._import, [*self.spec["meta"]["imports"], *self._script])))
        with self.code, blaming(self.source):
            try:
                env = make_env(options := EnvOptions.model_validate(self.spec["env"]), render_mode)
            except SpecError as error:
                raise (failures[0] if failures else error) from None
            Statistics(env, options, self.spaces).load(self.statistics, frozen=True)
        return _InItsSnapshot(env, self.code) if self.code.env_ids or self.code.working_directory else env

    @property
    def _script(self) -> list[str]:
        return [SCRIPT] * (SCRIPT in self.code.files)

    def _import(self, entry: str) -> SpecError | None:
        """A failure is passed over, since what is being built may not need that entry."""
        try:
            self.code.run([entry])
        except SpecError as error:
            self.code.done[entry] = error
        return self.code.done[entry]

    def _import_agent_parts(self) -> None:
        """Runs imports only while a part is unknown. The caller's class stands in only for one that was not stored."""
        lacking, failures = {part for part in agent_parts(self.spec) if part[1] not in registry.shipped(part[0])}, []
        for entry in (*self._script, *self.spec["meta"]["imports"]):
            if (entry == SCRIPT or lacking - self.code.classes.keys()) and (failure := self._import(entry)):
                failures.append(failure)
        if not self.code.live:  # else it is training, with the very classes
            require_same_unstored(self.code)
        for part in lacking - self.code.classes.keys():
            if part not in registry.callers or (self.code.fingerprints and ":".join(part) not in self.code.unstored):
                cause = failures[0] if failures else f"its {part[0]} {part[1]} was not stored with it."
                raise SpecError(f"{self.source}: {cause} To open this policy, first import the code that it needs.")


def run_of(file: Path) -> Path | None:
    """The run folder that a policy file lies in, if it does."""
    run = file.absolute().parent.parent.parent
    return run if is_run(run) else None


def _unpickled(fields: dict[str, Any]) -> SavedPolicy:
    return replace(SavedPolicy(**fields), code=of_policy(fields["code"], run_of(Path(fields["source"]))))


class _InItsSnapshot(gym.Wrapper[Any, Any, Any, Any]):
    """For an env that may make another by an id of the run's, or whose relative paths lead elsewhere from here."""

    def __init__(self, env: gym.Env[Any, Any], code: Snapshot) -> None:
        super().__init__(env)
        self._code = code

    def reset(self, **kwargs: Any) -> Any:
        with self._code:
            return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        with self._code:
            return self.env.step(action)

    def render(self) -> Any:
        with self._code:
            return self.env.render()
