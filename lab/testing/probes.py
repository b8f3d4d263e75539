"""Trains an algorithm on tasks with known answers, and compares what it learned."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from lab.agent import Agent
from lab.algorithm.setup import discount_of
from lab.core.errors import SpecError, suggest
from lab.ops.streams import Purpose, env_seed
from lab.spec.spec import Spec
from lab.testing.tasks import BOX_ACTIONS, TASKS, Task, miss, observation
from lab.testing.training import ENVS, AgentBlock, action_kinds, quick_spec, started

_VALUE_TOLERANCE = 0.2
_ACTION_TOLERANCE = 0.3


def check_probes(agent: AgentBlock, *, probes: Sequence[str] | None = None, frames: int = 2000, seed: int = 0) -> None:
    """Raises AssertionError unless the agent learns the right greedy actions, and the right `values` if it has any.

    `agent` is an algorithm's name or an `agent` block. `probes` names the tasks; by default, all but "memory".
    Each runs for `frames`, with discrete and with continuous actions as far as the algorithm takes them.
    """
    names = [name for name in TASKS if name != "memory"] if probes is None else list(probes)
    for name in names:
        if name not in TASKS:
            raise SpecError(f"probes: unknown probe {name!r}. {suggest(name, TASKS)}")
    problems = []
    for kind in action_kinds(agent):
        env = {"name": "lab.testing.tasks:TaskEnv", "kwargs": {"kind": kind, "by_seed": {}}}
        spec = quick_spec(agent, env | {"num_envs": ENVS, "max_frame": frames, "return_size": 1}, seed)
        answerable = _answerable(spec, names)
        for together in [[name] for name in answerable] if spec.offline else [answerable]:  # all rows share the demos
            problems += _learn(spec, kind, together)
    if problems:
        raise AssertionError("\n".join([f"{spec.algorithm.name} failed after {frames} frames:", *problems]))


def _answerable(spec: Spec, names: list[str]) -> list[str]:
    with started(spec, [0]) as group:
        has_values = _value(group.agent, group.envs.obs) is not None
    if answerable := [name for name in names if has_values or TASKS[name].has_choices]:
        return answerable
    raise SpecError(f"probes: these check only values, and this {spec.algorithm.name} gives none. Add best_action.")


def _learn(spec: Spec, kind: str, names: list[str]) -> list[str]:
    """Each probe is one session of a group."""
    by_seed = {
        str(env_seed(spec.session_seed(row), Purpose.TRAINING_ENV, env)): name
        for row, name in enumerate(names)
        for env in range(ENVS)
    }
    spec = replace(spec, env=spec.env.model_copy(update={"kwargs": {"kind": kind, "by_seed": by_seed}}))
    with started(spec, range(len(names)), demo_seed=int(next(iter(by_seed)))) as group:
        while not group.finished:
            group.step()
        return [
            f"{name} ({kind} actions): {problem}"
            for row, (name, session) in enumerate(zip(names, group.sessions, strict=True))
            for problem in (session.failure[:1] if session.failure else _mistakes(group.agent, row, TASKS[name], kind))
        ]


def _mistakes(agent: Agent, row: int, task: Task, kind: str) -> Iterator[str]:
    algorithm = agent.algorithm
    shape, gamma = (algorithm.setup.sessions, 1), float(discount_of(algorithm.options))
    for start in sorted(set(task.starts)):
        actor = agent.new_actor(1)
        for step, state in enumerate(task.episode(start)):
            frames, where = np.tile(observation(state), (*shape, 1)), f"in state {task.states.index(state)}"
            outputs = actor.outputs(frames, np.full(shape, step == 0))
            action = algorithm.actions.to_env(algorithm.greedy(outputs)[row].numpy())[0]
            if state.best is not None and not miss(action, state.best, kind) <= _ACTION_TOLERANCE:
                best = f"{BOX_ACTIONS[state.best]} ± {_ACTION_TOLERANCE}" if kind == "Box" else state.best
                yield f"the action {where} is {action.item():.3g}, and should be {best}"
            values, right = _value(agent, frames), task.value(state, gamma)
            if values is not None and not abs(values[row] - right) <= _VALUE_TOLERANCE:
                yield f"the value {where} is {values[row]:.3f}, and should be {right:.3f} ± {_VALUE_TOLERANCE}"


def _value(agent: Agent, frames: np.ndarray) -> list[float] | None:
    """Each session's value of its first frame. A net that reads several frames has no value for one alone."""
    alone = agent.observer.history == 1 and not agent.observer.replayed_steps
    values = agent.algorithm.values(torch.from_numpy(frames)) if alone else None
    unit = agent.rewards.scale.unit if agent.rewards.scale else 1
    return None if values is None else (values.numpy() * unit)[:, 0].tolist()
