"""What `dev` mode reports: the nets, the shapes, the gradients, and where the time goes."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lab.net.network import Network
from lab.train.group import SessionGroup


@contextlib.contextmanager
def diagnosing(group: SessionGroup, say: Callable[[str], None]) -> Iterator[None]:
    agent = group.agent
    say(_describe(group))
    seconds: dict[str, float] = defaultdict(float)
    parts = {"acting": (agent, "act"), "envs": (group.envs, "step"), "storing and learning": (agent, "observe")}
    for label, (owner, method) in ({"learning": (agent, "learn_offline")} if group.offline else parts).items():
        setattr(owner, method, _timed(getattr(owner, method), seconds, label))
    watches = [_GradientWatch(net) for net in agent.nets.built if net.stepper]
    began = time.perf_counter()
    yield
    if group.sessions[0].failure and not any(watch.norms for watch in watches):
        return  # the failure is the finding
    total = time.perf_counter() - began
    seconds["reports and evaluation"] = total - sum(seconds.values())
    lines = ["Gradients, before clipping:", *(watch.verdict() for watch in watches)] if watches else []
    lines.append(f"Time for {group.frame:,} frames ({group.frame / total:,.0f} frames/s):")
    say("\n".join(lines + [f"  {label}: {spent:.2f} s ({spent / total:.0%})" for label, spent in seconds.items()]))


def _describe(group: SessionGroup) -> str:
    observations, actions, inputs = group.spaces.observations, group.spaces.actions, group.agent.actor.net.reader.inputs
    leaves = ", ".join(
        f"{'.'.join(map(str, leaf.path))} {leaf.env_dtype}{list(leaf.env_shape)}".strip()
        for leaf in observations.leaves
    )
    mask = ", with an action mask" if observations.mask_size else ""
    sizes = f"{actions.size} dimension(s)" if actions.continuous else f"choices {list(actions.choices)}"
    lines = [f"Observations: {leaves}{mask} -> net input {list(inputs.shape)}", f"Actions: {actions.kind}, {sizes}"]
    for net in group.agent.nets.built:
        model, twins = net.models(0)[0], f" (x{net.copies})" if net.copies > 1 else ""
        lines.append(f"Net {net.name}{twins}: {net.stack.params.shape[1]:,} parameters, heads {', '.join(model.heads)}")
        lines += [f"  {line}" for layer in model.layers() for line in repr(layer).splitlines()]
    return "\n".join(lines)


def _timed(function: Callable[..., Any], seconds: dict[str, float], label: str) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments)
        seconds[label] += time.perf_counter() - began
        return result

    return timed


class _GradientWatch:
    def __init__(self, net: Network) -> None:
        self.net, self.step = net, net.step
        self.norms: list[Tensor] = []
        net.step = self._record  # type: ignore[method-assign]

    def _record(self, grad: Tensor, where: Tensor | None = None) -> Tensor:
        sizes = list(map(math.prod, self.net.stack.shapes.values()))
        self.norms.append(torch.stack([part.norm() for part in grad.split(sizes, 1)]))
        return self.step(grad, where)

    def verdict(self) -> str:
        if not self.norms:
            return f"  {self.net.name}: PROBLEM: it was never updated"
        norms = torch.stack(self.norms).cpu()
        whole, silent = norms.norm(dim=1), int((norms == 0).all(0).sum())
        problem = f"{silent} parameter tensor(s) never got one" if silent else ""
        problem = problem if norms.isfinite().all() else "some are not finite"
        finding = f"PROBLEM: {problem}" if problem else "all finite, and every parameter tensor got one"
        lines = [f"    {name}: {_spread(own)}" for name, own in zip(self.net.stack.shapes, norms.T, strict=True)]
        return "\n".join([f"  {self.net.name}: {len(whole):,} updates, norm {_spread(whole)}; {finding}", *lines])


def _spread(norms: Tensor) -> str:
    return f"median {norms.median():.3g}, largest {norms.max():.3g}"
