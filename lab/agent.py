"""Everything that learns, for a group of sessions."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lab.algorithm.base import Algorithm
from lab.algorithm.off_policy import OffPolicy
from lab.algorithm.setup import Setup, discount_of
from lab.algorithm.updater import Updater
from lab.compile.arrays import CPU, arrays_of
from lab.compile.compiler import Compiler
from lab.compile.mirrors import fetch
from lab.compile.tape import can_repeat, repeatable
from lab.core.errors import RunError, SpecError
from lab.core.links import Links, places
from lab.core.row_values import RowNumber, RowsDiffer
from lab.core.rows import without_rows
from lab.core.secrecy import expanded
from lab.core.state import State, Stateful, capture, copied, restore, state_of
from lab.env.make import make_env
from lab.env.rules import demonstrations
from lab.env.shared import SharedState
from lab.memory.base import Memory, Transition
from lab.memory.rewards import RewardShaper
from lab.memory.ring import Ring, RingMemory
from lab.net.actor import Actor, Player
from lab.net.factory import NetFactory, is_dueling
from lab.net.observer import Observer
from lab.net.stepper import Stepper, TorchStepper
from lab.ops.streams import Purpose, Streams, derive_seed, to_device
from lab.spaces.spaces import Columns, Spaces
from lab.spec.packing import for_rows
from lab.spec.released import began_by
from lab.spec.spec import Spec

CANNOT_SKIP = (
    "this env's agents come and go, and this agent cannot pass over the steps that they are away for. Use PPO or A2C "
    "without recurrence, Reinforce, or an off-policy algorithm with one of the lab's replays."
)


class Agent(Stateful):
    """Call `act` and `observe` without gradients; updates turn them on for themselves."""

    stored = "observer nets updater algorithm rewards actor"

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
            own_keys=not began_by(spec.meta.defaults, "1.1"),
        )
        env, gamma = spec.env, discount_of(spec.algorithm.options)
        shape = (len(seeds), env.num_envs * spaces.agents)
        shaping = env.reward_scale, env.normalize_reward, env.clip_reward
        self.rewards = RewardShaper(
            *shaping, gamma, shape, env.return_size or spec.algorithm.cls.return_size, list(env.constraints.values())
        )
        random = Streams([derive_seed(seed, Purpose.LEARNER) for seed in seeds], device)
        self.updater = Updater(random, self.nets.noise)
        sizes = seeds, shape[1], spaces, spec.session_frames, device
        rule = spec.demonstrator
        demos = (
            partial(demonstrations, self.spec.env, spaces, rule)
            if rule
            else spec.demos and expanded(spec.demos, "agent.demos")
        )
        sources = partial(make_env, self.spec.env), demos
        setup = Setup(*sizes, self.nets, spec.memory, self.rewards, self.updater, numbers, *sources)
        self.algorithm: Algorithm = _form(spec, spaces)(spec.algorithm.options, setup)
        for part in (self.algorithm, *self.memories):
            part.note_settings()
        self.links, self.resumed_at = Links(self.algorithm), self.algorithm.opt_steps.copy()
        self.notes_behaviour = self.algorithm.reads_behaviour and bool(spec.meta.distributed or spec.meta.overlap)
        self.columns: Columns = {}
        """The algorithm's own, of the step that it has just chosen."""
        self._require_fitting_nets()
        self.observer.replayed_steps = self.algorithm.memory.replayed_steps if self.algorithm.memory else None
        self.actor, self.players = self.new_actor(shape[1]), dict[int, Player]()
        if len(seeds) > 1 and spec.memory and spec.memory.cls.kind == "episodes":
            setup.without_rows.update(without_rows(self.algorithm, Agent(self.spec, spaces, seeds[:1]).algorithm))

    def new_actor(self, envs: int) -> Actor:
        return Actor(self.algorithm.actor, self.algorithm.setup.sessions, envs, self.device)

    def greedy(self, frames: np.ndarray, first: np.ndarray) -> np.ndarray:
        """Actions for evaluation, whose episodes have an actor of their own."""
        if (width := frames.shape[1]) not in self.players:
            self.players[width] = Player(self.algorithm, self.new_actor(width))
        return self._on_arrays(self.players[width].greedy, frames, first)["action"]

    def _on_arrays(self, method: Callable[..., dict[str, Tensor]], *arrays: np.ndarray) -> Columns:
        if self.updater.compiler:
            return self.updater.compiler.on_arrays(method, *arrays)
        results = method(*(to_device(values, self.device) for values in arrays))
        return {name: values.numpy(force=True) for name, values in results.items()}

    def act(self, frames: np.ndarray, first: np.ndarray) -> np.ndarray:
        """Exploring actions `[S, E, ...]`, in the agent's units."""
        self.columns = self._on_arrays(self._act_at_random if self.algorithm.warming_up else self._act, frames, first)
        return self.columns.pop("action")

    def _act(self, frame: Tensor, first: Tensor) -> dict[str, Tensor]:
        self.algorithm.begin_episodes(first)
        with self.nets.noise.on(self.algorithm.random, acting=True):
            outputs = self.actor.run(frame, first)
        return self._with_columns(outputs, self.algorithm.act(outputs, self.algorithm.random))

    def _act_at_random(self, frame: Tensor, first: Tensor) -> dict[str, Tensor]:
        self.algorithm.begin_episodes(first)
        with self.nets.noise.on(self.algorithm.random, loud=False):
            outputs = self.actor.run(frame, first)
        return self._with_columns(outputs, self.algorithm.actions.uniform(outputs, self.algorithm.random))

    def _with_columns(self, outputs: Tensor, action: Tensor) -> dict[str, Tensor]:
        columns = self.algorithm.step_columns(outputs, action)
        for name in columns:
            if name in ("outputs", *Transition._fields, *(self.algorithm.memory or Memory).own_columns):
                raise ValueError(f"step_columns returned {name!r}, a column of the lab's own. Use another name.")
        return columns | {"action": action} | ({"outputs": outputs} if self.notes_behaviour else {})

    def fallbacks(self) -> list[str]:
        """A sentence for each part of its work that has so far turned out to take a slower way."""
        notes = [f"agent.net: {note}" for net in self.nets.built for note in net.stack.fallbacks()]
        programs = [found.program for found in self.updater.compiler.programs.values()] if self.updater.compiler else []
        names = sorted({name for program in programs for name in getattr(program, "left_to_torch", ())})
        functions = [self.rewards.shape, self.observer.record, *(one for ring in self.rings for one in ring.functions)]
        notes += [note for part in (*functions, self.updater.compiler) for note in getattr(part, "notes", ())]
        return notes + [f"meta.compile: there is no native form for {name}, so torch runs it." for name in names]

    def compile_obstacle(self) -> str | None:
        """Why it is not worth trying to compile it, if it is not."""
        if not self.algorithm.traceable:
            return f"{type(self.algorithm).__name__} is not marked as traceable"
        for obstacle in filter(None, (net.stack.compile_obstacle for net in self.nets.built)):
            return obstacle
        if any(isinstance(stepper, TorchStepper) for stepper in self.steppers):
            return "one of torch's optimisers runs once for each session"
        return None

    def compile(self) -> None:
        self.updater.compiler = Compiler(self.algorithm, self.updater)
        parts: Any = *self.memories, self.rewards.shape, self.observer.record, self.observer.refresh
        for part in parts if self.compiles_arrays else ():
            part.compile(self.device)

    @property
    def compiles_arrays(self) -> bool:
        """On a GPU only for a loop, or else the host would wait for the device many times in each step."""
        return bool(self.updater.compiler) and (self.device == CPU or (self.can_loop and not self.spec.meta.overlap))

    @property
    def can_loop(self) -> bool:
        return bool(self.updater.compiler) and self.repeats_itself

    @property
    def repeats_itself(self) -> bool:
        """Whether `act` and `store` do nothing that a `Loop` could not repeat."""
        methods = "observe", "advance", "warming_up", "memory.add", "memory.note"
        return self.spaces.form not in ("team", "turn_based") and can_repeat(self.algorithm, *methods)

    @repeatable
    def observe(self, transition: Transition[np.ndarray], columns: Columns | None = None) -> None:
        """`columns` are the env's. Nothing is learned from the agents that its column `absent` flags."""
        if self.algorithm.observe(self._prepared(transition, columns)) and self.observer.moments:
            self.observer.refresh()

    def store(self, transition: Transition[np.ndarray], columns: Columns | None = None) -> None:
        """The first half of `observe`, for an agent that `can_loop`."""
        self.algorithm.memory.add(self._prepared(transition, columns))

    def learn_if_due(self) -> None:
        """The second half."""
        if self.algorithm.learn_if_due() and self.observer.moments:
            self.observer.refresh()

    def _prepared(self, transition: Transition[np.ndarray], columns: Columns | None) -> Transition[np.ndarray]:
        memory = self.algorithm.memory
        if memory and (columns or self.columns):
            columns = self.columns | (columns or {})
            if "absent" in columns and not self.algorithm.skips_absent and columns["absent"].any():
                raise RunError(CANNOT_SKIP)
            memory.note(columns)
        if self.rewards.changes_rewards:
            costs = [columns["costs"]] if columns and self.rewards.prices else []
            (reward,) = self.rewards.shape(transition.reward, transition.terminated, transition.truncated, *costs)
            if not (memory and memory.relabels):
                transition = transition._replace(reward=reward)
        if self.observer.moments:
            self.observer.record(transition.obs)
        self.algorithm.advance(self.spec.env.num_envs)
        return transition

    def learn_offline(self) -> None:
        cast(OffPolicy, self.algorithm).learn_offline()

    @property
    def memories(self) -> list[Memory]:
        return [part for part in vars(self.algorithm).values() if isinstance(part, Memory)]

    @property
    def rings(self) -> list[Ring]:
        return [memory.ring for memory in self.memories if isinstance(memory, RingMemory)]

    @property
    def steppers(self) -> list[Stepper]:
        return [net.stepper for net in self.nets.built if net.stepper]

    def report(self, sessions: list[int]) -> list[dict[str, float]]:
        """For each of these sessions, the mean of each metric since its last report, and the scheduled values."""
        algorithm = self.algorithm
        unused = set[str]()
        with suppress(RowsDiffer):
            unused = {path.removeprefix("agent.algorithm.") for path in algorithm.idle_settings()}
            unused |= algorithm.options.idle_keys().keys()
        values = {name: x for name, x in algorithm.scheduled.levels.items() if f"{name}_spec.start_val" not in unused}
        values |= {"lr": algorithm.actor.stepper.rate} if algorithm.actor.stepper else {}
        values |= {"reward_unit": self.rewards.scale.unit} if self.rewards.scale and self.rewards.peak else {}
        if prices := self.rewards.prices:
            values |= {f"price.{key}": prices.price[..., at] for at, key in enumerate(self.spec.env.constraints)}
        return [
            means | {name: float(x[row, 0] if np.ndim(x) else x) for name, x in values.items() if name not in means}  # type: ignore[index]
            for row, means in zip(sessions, self.updater.metrics.take(sessions), strict=True)
        ]

    def state_dict(self) -> State:
        for array in arrays_of([*self.rewards.shape.owners, *self.observer.record.owners]):
            fetch(array)
        return super().state_dict() | {"links": capture(self.links.changes())}

    def load_state_dict(self, state: State) -> None:
        with self.links.restoring(restore(None, state.get("links", {}))):
            super().load_state_dict({name: value for name, value in state.items() if name != "links"})
        self.algorithm.advance(0)
        self.resumed_at = self.algorithm.opt_steps.copy()

    def require_nothing_missing(self) -> None:
        """Raises RunError if a function of the checkpoint's has not been made again by an update."""
        if self.links.missing() and (self.algorithm.opt_steps > self.resumed_at).any():
            lost = dict.fromkeys(self.links.missing(), ("lost", "a function that __init__ did not put there"))
            raise RunError(next(self.links.losses(lost)))

    def learned(self) -> State:
        """The algorithm's own attributes, which `act` and `greedy` may read. They are not copies."""
        held = self.algorithm.saved_attributes()
        others = {"frame", "random", "episode_state", *(name for name, x in held.items() if isinstance(x, Memory))}
        optimizers = [id(x) for _, x, _ in places(self.algorithm, others) if isinstance(x, torch.optim.Optimizer)]
        own = state_of(self.algorithm, {name: x for name, x in held.items() if name not in others}, optimizers)
        return {"algorithm": own, "links": capture(self.links.changes(others))}

    def take_learned(self, state: State) -> None:
        if state.get("shared"):
            SharedState().load(state["shared"])
        with self.links.restoring(restore(None, state.get("links", {}))):
            self.algorithm.load_state_dict(state.get("algorithm", {}) | {"frame": self.algorithm.frame})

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
        count = int(observer.count[row])
        modules = [[model.attributes(net.stack.usual) for model in net.models(row)] for net in self.nets.built]
        return {"nets": nets, "modules": copied(modules), "normalizer": normalizer | {"count": count}}

    def load_weights(self, row: int, weights: dict[str, Any]) -> None:
        """The reverse of `weights`. Raises ValueError or RuntimeError if they do not fit. Target nets become copies."""
        for net, *saved in zip(self.nets.built, weights["nets"], weights["modules"], strict=True):
            for model, state, attributes in zip(net.models(row), *saved, strict=True):
                model.load_state_dict(state)
                model.load_attributes(attributes, net.stack.usual)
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
                "Set seq_len to read a window of observations, or use PPO, A2C, or a memory that replays sequences, "
                "as Replay does. For that, a net of your own sets recurrent = True."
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
        clip=env.clip_obs or (10.0 if env.normalize_obs == "auto" else None),
    )
