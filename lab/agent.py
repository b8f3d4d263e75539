"""Everything that learns, for a group of sessions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lab.algorithm.base import Algorithm, discount_of
from lab.algorithm.off_policy import OffPolicy
from lab.algorithm.setup import Setup
from lab.compile.compiler import Compiler
from lab.core.errors import RunError, SpecError
from lab.core.row_values import RowNumber
from lab.core.secrecy import expanded
from lab.core.state import Stateful
from lab.env.make import make_env
from lab.memory.base import Memory, Transition
from lab.memory.replay import Replay
from lab.memory.rewards import RewardShaper
from lab.net.actor import Actor
from lab.net.factory import NetFactory, is_dueling
from lab.net.observer import Observer
from lab.net.stepper import TorchStepper
from lab.ops.streams import to_device
from lab.spaces.spaces import Columns, Spaces
from lab.spec.packing import for_rows
from lab.spec.spec import Spec

CPU = torch.device("cpu")
CANNOT_SKIP = (
    "this env's agents come and go, and this agent cannot pass over the steps that they are away for. Use PPO or A2C "
    "without recurrence, Reinforce, or an off-policy algorithm with one of the lab's replays."
)


class Agent(Stateful):
    """Call `act` and `observe` without gradients; updates turn them on for themselves."""

    stored = "observer nets algorithm rewards actor"

    def __init__(
        self,
        spec: Spec,
        spaces: Spaces,
        seeds: Sequence[int],
        device: torch.device = CPU,
        weight_seeds: Sequence[int] | None = None,
        *,
        rows: Sequence[Spec] = (),
    ) -> None:
        """`rows` has each session's own spec, if they differ."""
        self.spec, self.spaces, self.device = spec, spaces, device
        numbers: list[RowNumber] = []
        spec = for_rows(rows or [spec], numbers)
        self.observer = _observer(spec, spaces, len(seeds), device)
        self.nets = NetFactory(
            spec.net,
            spec.critic_net,
            self.observer,
            spaces.actions,
            weight_seeds or seeds,
            device,
            spec.meta.defaults != "1.1",
        )
        env, gamma = spec.env, discount_of(spec.algorithm.options)
        shape = (len(seeds), env.num_envs * spaces.agents)
        self.rewards = RewardShaper(env.reward_scale, env.normalize_reward, env.clip_reward, gamma, shape)
        setup = Setup(
            seeds,
            shape[1],
            spaces,
            spec.session_frames,
            device,
            self.nets,
            spec.memory,
            self.rewards.scale,
            numbers,
            self.rewards.fixed,
            partial(make_env, self.spec.env),
            spec.demos and expanded(spec.demos, "agent.demos"),
        )
        self.algorithm: Algorithm = _form(spec, spaces)(spec.algorithm.options, setup)
        self._require_fitting_nets()
        if isinstance(memory := self.algorithm.memory, Replay) and memory.length:
            self.observer.replayed_steps = (memory.options.burn_in, memory.options.bptt_steps)
        self.actor = self.new_actor(shape[1])

    def new_actor(self, envs: int) -> Actor:
        return Actor(self.algorithm.actor, self.algorithm.setup.sessions, envs, self.device)

    def act(self, frames: np.ndarray, first: np.ndarray) -> np.ndarray:
        """Exploring actions `[S, E, ...]`, in the agent's units."""
        return self.act_and_tell(frames, first)[0]

    def act_and_tell(self, frames: np.ndarray, first: np.ndarray) -> list[np.ndarray]:
        """The actions, and with `meta.overlap`, the net's outputs that they came from."""
        algorithm = self.algorithm
        algorithm.begin_episodes(first)
        method = self._act_at_random if algorithm.warming_up else self._act
        if algorithm.compiler:
            return algorithm.compiler.on_arrays(method, frames, first)
        results = method(to_device(frames, self.device), to_device(first, self.device))
        return [values.numpy(force=True) for values in results.values()]

    def _act(self, frame: Tensor, first: Tensor) -> dict[str, Tensor]:
        with self.nets.noise.on(self.algorithm.random, acting=True):
            outputs = self.actor.run(frame, first)
        action = self.algorithm.act(outputs, self.algorithm.random)
        if self.spec.meta.distributed:
            self.algorithm.note_behaviour(outputs, action)
        return {"action": action} | ({"outputs": outputs} if self.spec.meta.overlap else {})

    def _act_at_random(self, frame: Tensor, first: Tensor) -> dict[str, Tensor]:
        outputs = self.actor.run(frame, first)
        return {"action": self.algorithm.actions.uniform(outputs, self.algorithm.random), "outputs": outputs}

    def compile(self) -> None:
        self.algorithm.compiler = Compiler(self, self.algorithm, ("frame", "opt_steps", "levels"))
        for memory in self.memories:
            if isinstance(memory, Replay):
                memory.compiled = self.device.type == "cpu"

    def observe(self, transition: Transition[np.ndarray], columns: Columns | None = None) -> None:
        """Nothing is learned from the seats that the column `idle` flags."""
        if columns and (memory := self.algorithm.memory):
            if "idle" in columns and not self.algorithm.skips_idle and columns["idle"].any():
                raise RunError(CANNOT_SKIP)
            memory.note(columns)
        if self.rewards.changes_rewards:
            ended, raw = transition.terminated | transition.truncated, self.algorithm.takes_raw_rewards
            reward = self.rewards(transition.reward, ended, raw)
            if not (self.algorithm.memory and self.algorithm.memory.relabels):
                transition = transition._replace(reward=reward)
        self.observer.record(transition.obs)
        self.algorithm.advance(self.spec.env.num_envs)
        if self.algorithm.observe(transition):
            self.observer.refresh()

    def learn_offline(self) -> None:
        cast(OffPolicy, self.algorithm).learn_offline()

    @property
    def memories(self) -> list[Memory]:
        return [part for part in vars(self.algorithm).values() if isinstance(part, Memory)]

    def weights(self, row: int) -> dict[str, Any]:
        """One session's nets as plain state dicts (a list, for twins), and its normaliser. All are copies."""
        nets = [
            [
                {key: values.to(CPU, copy=True).contiguous() for key, values in model.state_dict().items()}
                for model in net.models(row)
            ]
            for net in self.nets.built
        ]
        observer = self.observer
        normalizer = {name: getattr(observer, name)[row].flatten().to(CPU, copy=True) for name in ("mean", "std")}
        count = int(observer.moments.count[row]) if observer.moments else 0
        return {"nets": nets, "normalizer": normalizer | {"count": count}}

    def load_weights(self, row: int, weights: dict[str, Any]) -> None:
        """The reverse of `weights`. Raises ValueError or RuntimeError if they do not fit. Target nets become copies."""
        for net, saved in zip(self.nets.built, weights["nets"], strict=True):
            for model, state in zip(net.models(row), saved, strict=True):
                model.load_state_dict(state)
            for target in net.targets:
                target.follow(net, 1.0)
            if net.stepper:  # Lookahead would pull back towards the weights that were replaced
                net.stepper.restart()
        self.observer.load_row(row, **weights["normalizer"])

    def _require_fitting_nets(self) -> None:
        spec, built = self.spec, self.nets.built
        if spec.meta.distributed and any(isinstance(net.stepper, TorchStepper) for net in built):
            raise SpecError(
                "agent.net.optim_spec: workers of one model cannot share the state of one of torch's optimisers. "
                "Use one of the lab's with its own keys, such as Adam or RMSprop."
            )
        if spec.meta.distributed and spec.algorithm.get("reset_frequency"):
            raise SpecError("agent.algorithm.reset_frequency: workers of one model cannot reset it. Remove it.")
        if any(net.state_size for net in built) and not self.algorithm.carries_state:
            raise SpecError(
                f"agent.net.seq_len: {spec.algorithm.name} cannot carry recurrent state through an episode. "
                "Set seq_len to read a window of observations, or use PPO, A2C, or the lab's own replay."
            )
        heads = [head for net in built for head in net.models(0)[0].heads.values()]
        if spec.net and is_dueling(spec.net) and not any(head.dueling for head in heads):
            raise SpecError(
                f"agent.net.type: a dueling head needs Q values of discrete actions, and this {spec.algorithm.name} "
                f"has none to split. Use {spec.net.name.removeprefix('Dueling')}."
            )


def _form(spec: Spec, spaces: Spaces) -> type[Algorithm]:
    """The algorithm's class for the env's kind of action."""
    cls, kind = spec.algorithm.cls, spaces.actions.kind
    kinds = cls.kinds_of_action()
    if kind not in kinds:
        others = "PPO, SAC or TD3" if kind == "Box" else "PPO or DQN" if kind == "Discrete" else "PPO"
        if (form := cls.forms.get(kind)) and kind == "Discrete":  # that of the algorithm which it is a variant of
            others = f"a subclass of lab.{form.__name__}"
        raise SpecError(
            f"agent.algorithm.name: {spec.algorithm.name} takes {' or '.join(kinds)} actions, "
            f"but those of {spec.env.name} are {kind}. Try {others}."
        )
    return cast(type[Algorithm], cls if kind in cls.action_kinds else cls.forms[kind])


def _observer(spec: Spec, spaces: Spaces, sessions: int, device: torch.device) -> Observer:
    env = spec.env
    windows = {choice.get("seq_len") for choice in (spec.net, spec.critic_net) if choice} - {None}
    if len(windows) > 1:
        raise SpecError("agent.critic_net.seq_len: should equal agent.net.seq_len, since both nets read one window.")
    window = windows.pop() if windows else None
    return Observer(
        spaces.observations,
        sessions,
        device,
        history=window or env.frame_op_len or 1,
        time_axis=bool(window) or env.frame_op == "stack",
        scale_pixels=spec.net is None or spec.net.added.normalize,
        normalize=env.normalize_obs,
        clip=env.clip_obs,
    )
