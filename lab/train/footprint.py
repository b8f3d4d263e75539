"""What an update on made-up observations shows: the memory that a session needs, and whether sessions stay apart.

A small update is simply made. One that outgrows a budget is made on torch's `meta` device, which allocates nothing,
but takes seconds to load.
"""

import contextlib
import gc
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydash import flatten_deep
from torch import Tensor

from lab.agent import Agent
from lab.compile.arrays import CPU
from lab.compile.recording import DispatchMode, found_in
from lab.core import processes
from lab.core.errors import RunError, SpecError
from lab.core.state import tensors_in
from lab.memory.base import Transition
from lab.spaces.spaces import Spaces
from lab.spec.packing import pack_key
from lab.spec.spec import Spec
from lab.train import devices, resources
from lab.train.rehearsal import MOST_CALLS, Rehearsal, capped, hastened, offstage

_META = torch.device("meta")
BUDGET_BYTES, _META_BUDGET_BYTES = 2**28, 2**32
"""What a measurement may really allocate. On `meta`, batches are still drawn in NumPy."""
_ROLLOUT_STEPS, ROLLOUT_BYTES, _EPISODE_STEPS, _MOST_SUSPECTS = 32, 2**26, 256, 6
_MOST_UPDATES, _MOST_UPDATES_PER_FRAME = 10**9, 1000
"""A run with more than both would not end, and not for its number of frames."""
_GPU_SLACK = 1.25
"""For the blocks that torch's allocator keeps. It is reasoned, and has not been measured on a GPU."""
_known: dict[Any, "Footprint"] = {}


@dataclass
class Footprint:
    """Sizes are in bytes. If an update fails, they are those that were reached by then."""

    memories: float = 0
    """The most that they will hold."""
    reserved: float = 0
    """The address space that they take at once, however little of it a short run fills."""
    rings: float = 0
    """What of them may lie on a GPU, where nothing is left to be committed later."""
    nets: float = 0
    """With their targets and optimisers."""
    update: float = 0
    """The most that a round holds beside the nets."""
    parameters: int = 0
    updates_per_frame: float = 0
    losses: tuple[str, ...] = ()
    """What the round made that a resume could not."""
    mixes_sessions: bool = False
    """Whether one session's numbers reach what another learns."""

    def in_main_memory(self, device: str) -> float:
        """With a copy of the nets, as a checkpoint takes."""
        return max(1, self.memories + 2 * self.nets + (self.update if device == "cpu" else 0))

    def address_space(self, device: str) -> float:
        return self.in_main_memory(device) + max(0, self.reserved - self.memories)

    @property
    def on_gpu(self) -> float:
        return max(1, self.rings + 2 * self.nets + _GPU_SLACK * self.update)


def measure(spec: Spec, spaces: Spaces) -> Footprint:
    """It never raises. Whatever is wrong with a spec is for others to tell."""
    if (key := (pack_key(spec), repr(spaces))) not in _known:
        _known[key] = Footprint()
        with contextlib.suppress(RunError):  # it crashed
            _known[key] = processes.apart(lambda: _measure(spec, spaces), f"agent.algorithm: {spec.algorithm.name}")
    return _known[key]


def require_room(
    spec: Spec, spaces: Spaces, needed: Callable[[Footprint], float], room: float, who: str, where: str
) -> None:
    """Raises SpecError, with the key to lower, unless the bytes that are `needed` fit into `room`."""
    if (size := needed(measure(spec, spaces))) > room:
        raise _too_much(spec, spaces, needed, room, f"{who} {size / 1e9:,.1f} GB, and {where} {room / 1e9:,.1f} GB")


def require_an_end(spec: Spec, spaces: Spaces) -> None:
    """Raises SpecError, with the key to lower, if the run would make too many updates ever to end."""
    most = max(_MOST_UPDATES_PER_FRAME, _MOST_UPDATES / spec.session_frames)
    if (rate := measure(spec, spaces).updates_per_frame) > most:
        total = f"{rate * spec.session_frames:,.0f}" if rate < math.inf else f"rounds of over {MOST_CALLS:,}"
        problem = f"a session would make {total} updates, so the run could not finish"
        raise _too_much(spec, spaces, lambda one: one.updates_per_frame, most, problem)


def _too_much(spec: Spec, spaces: Spaces, cost: Callable[[Footprint], float], most: float, problem: str) -> SpecError:
    """It names the size whose lowering helps the most."""
    path, least = "agent", 0.9 * cost(measure(spec, spaces))
    for suspect, smaller in itertools.islice(_smaller_specs(spec), _MOST_SUSPECTS):
        if (footprint := measure(smaller, spaces)).nets and cost(footprint) < least:
            path, least = suspect, cost(footprint)
            if least <= most:
                break
    what = "the size of its nets, its memory or its rounds" if path == "agent" else "it"
    return SpecError(f"{path}: {problem}. Lower {what}.")


def _smaller_specs(spec: Spec) -> Iterator[tuple[str, Spec]]:
    """For each size, its path and the spec with that one lowered. Those furthest above their defaults come first."""

    def total(value: Any) -> int:
        """0 for what is neither a whole number nor a list of them."""
        items = flatten_deep([value])
        return max(1, sum(items)) if set(map(type, items)) == {int} else 0

    sizes = [
        (total(value) / max(1, total(usual)), total(value), f"{at}.{key}", value, usual)
        for at, block in spec.blocks()
        for key, value, usual in ((key, value, type(block).model_fields[key].default) for key, value in block)
        if total(value) and (at.startswith("agent") or key in ("num_envs", "frame_op_len"))
    ]
    for excess, _, path, value, usual in sorted(sizes, key=lambda size: size[:2], reverse=True):
        if total(usual) and usual and excess > 1:
            yield path, spec.adjusted({path: usual})
        elif isinstance(value, int) and value > 1:
            yield path, spec.adjusted({path: min(value // 2, 64)})


def _measure(spec: Spec, spaces: Spaces) -> Footprint:
    # Only a process of its own can be held to a budget.
    forked = processes.process_context().get_start_method() == "fork"
    for device, budget in (*[(CPU, BUDGET_BYTES)] * forked, (_META, _META_BUDGET_BYTES if forked else math.inf)):
        footprint = Footprint()
        try:
            with offstage(), _Tally(device) as tally, device if device == _META else contextlib.nullcontext():
                _measure_storage(spec, spaces, device, budget, footprint)
                _measure_round(spec, spaces, tally, budget, footprint)
            break
        except (Exception, SystemExit) as error:
            if not devices.ran_out_of_memory(error):
                break
        gc.collect()
    if spec.net and 0 < footprint.nets + footprint.update < BUDGET_BYTES / 4:
        with contextlib.suppress(Exception, SystemExit), offstage():
            footprint.mixes_sessions = not _stays_finite(spec, spaces, math.nan) and _stays_finite(spec, spaces, 1)
    return footprint


def _measure_storage(spec: Spec, spaces: Spaces, device: torch.device, budget: float, footprint: Footprint) -> None:
    torch.ones(1, device=device).add_(1)  # whatever this imports is no part of the agent
    before = resources.address_space()
    try:
        with resources.allowing(budget if device == CPU else math.inf):
            agent = Agent(spec, spaces, [0], device)
        footprint.nets = sum(values.nbytes for values in tensors_in(agent.nets.state_dict()))
        footprint.parameters = agent.nets.parameter_count
        footprint.memories = sum(memory.nbytes for memory in agent.memories)
        footprint.rings = sum(ring.span * ring.step_bytes for ring in agent.rings if ring.doubled)
        footprint.updates_per_frame = agent.algorithm.updates_per_frame
        for memory in () if spec.offline else agent.memories:  # zeroed pages cost nothing until they are written to
            memory.add(_made_up_step(agent))
    except MemoryError:
        if device == CPU and not footprint.nets:
            raise
        # It is more than there was room for, even if the array that was refused is only one of several.
        footprint.reserved = 1.02 * resources.reservable(math.inf) + resources.address_space() - before
    else:
        footprint.reserved = resources.address_space() - before


def _measure_round(spec: Spec, spaces: Spaces, tally: "_Tally", budget: float, footprint: Footprint) -> None:
    if not spec.net:
        return
    short, scale = _with_short_rounds(spec), 1.0
    if spec.memory and spec.memory.cls.kind == "rollout":
        short, scale = _widened(spec, short, spaces)
    with resources.allowing(budget):
        agent = Agent(short, spaces, [0], tally.device)
    rehearsal, step = Rehearsal(agent), _made_up_step(agent)
    tally.restart(tensors_in(agent.nets.state_dict()))
    try:
        with resources.allowing(budget + sum(memory.nbytes for memory in agent.memories)):
            _learn_from(step, agent, rehearsal)
        footprint.losses = tuple(f"agent.algorithm: {loss}" for loss in agent.links.losses(agent.links.changes()))
    finally:
        update = max(0, tally.peak - footprint.nets)
        footprint.update = update + (scale - 1) * max(0, update - footprint.nets)  # gradients do not grow with a batch
        footprint.updates_per_frame += math.inf if rehearsal.endless else 0


def _stays_finite(spec: Spec, spaces: Spaces, factor: float) -> bool:
    """Of one session's weights after a round, beside a session whose weights and rewards are multiplied by `factor`."""
    agent = Agent(_with_short_rounds(capped(spec, {"env.num_envs": 2})), spaces, [0, 1], CPU)
    step, weights = _made_up_step(agent), [net.stack.params.view(2, -1) for net in agent.nets.built]
    step.reward[1] *= factor
    for values in weights:
        values[1] *= factor
    _learn_from(step, agent, Rehearsal(agent))
    return all(values[0].isfinite().all() for values in weights)


def _with_short_rounds(spec: Spec) -> Spec:
    return hastened(spec, 1024 if spec.memory and spec.memory.cls.kind == "sequences" else _ROLLOUT_STEPS)


def _learn_from(step: Transition[np.ndarray], agent: Agent, rehearsal: Rehearsal) -> None:
    """Repeats one step, in short episodes, until the agent has learned."""
    times = itertools.count()

    def observe() -> None:
        time, flags = next(times) % _EPISODE_STEPS, step.first
        agent.observe(step._replace(first=flags & (time == 0), truncated=flags & (time == _EPISODE_STEPS - 1)))

    agent.act(step.obs, step.first)
    if not rehearsal.play_round(agent.learn_offline if agent.spec.offline else observe):
        rehearsal.skip_ahead()
        rehearsal.play_round(observe)


def _widened(spec: Spec, short: Spec, spaces: Spaces) -> tuple[Spec, float]:
    """More envs make up for the steps that `short` lacks. A large rollout is scaled down, by the factor returned."""
    keys, layout = ("num_step_returns", "time_horizon", "training_frequency"), spaces.observations
    steps, fewer = (next(filter(None, map(one.algorithm.get, keys)), 1) for one in (spec, short))
    wanted, frame_bytes = spec.env.num_envs * steps / fewer, layout.blank(1).nbytes + 16
    envs = math.ceil(min(wanted, ROLLOUT_BYTES / (fewer * frame_bytes * spaces.agents)))
    scale, batch = max(1, wanted / envs), spec.algorithm.get("minibatch_size")
    rows = math.ceil(batch / scale) if isinstance(batch, int) else batch
    return short.adjusted({"env.num_envs": envs, "agent.algorithm.minibatch_size": rows}), scale


def _made_up_step(agent: Agent) -> Transition[np.ndarray]:
    layout, actions = agent.spaces.observations, agent.spaces.actions
    shape = (agent.algorithm.setup.sessions, agent.spec.env.num_envs * agent.spaces.agents)
    frames, no = layout.blank(math.prod(shape)).reshape(*shape, -1), np.zeros(shape, np.bool_)
    layout.floats(frames)[:] = 1  # so that a mask allows everything
    return Transition(frames, np.zeros((*shape, *actions.shape), actions.dtype), np.ones(shape), no, no, frames, ~no)


class _Tally(DispatchMode):
    """Counts the bytes of the live tensors on a device. Where code asks `meta` for values, it gets zeros."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.sizes, self.live, self.peak = device, dict[int, int](), 0, 0

    def restart(self, tensors: Any) -> None:
        self.sizes, self.live, self.peak = {}, 0, 0
        self._note(list(tensors))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, aten = kwargs or {}, torch.ops.aten
        if operation is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device=CPU).item()
        if operation is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == CPU:
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=CPU)
        result = operation(*args, **kwargs)
        self._note((args, result))
        return result

    def _note(self, values: Any) -> None:
        for storage in (one.untyped_storage() for one in found_in(values, Tensor) if one.device == self.device):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self._forget, id(storage))
        self.peak = max(self.peak, self.live)

    def _forget(self, key: int) -> None:
        self.live -= self.sizes.pop(key, 0)
