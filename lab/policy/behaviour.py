"""What a policy does, for the report: traces of episodes beside the rules', its worst episodes, and what it heeds."""

import math
import operator
from collections.abc import Iterator, Mapping
from functools import partial, reduce
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from lab.core.limits import excess
from lab.env.info import value_in
from lab.policy.episodes import Env, Moment, driven, open_env, play
from lab.policy.saved import SavedPolicy
from lab.policy.standalone import Standalone
from lab.results.settings import score_sign
from lab.spaces.leaves import Leaf
from lab.spaces.masks import mask_flags, mask_in

EPISODES, WORST = 30, 5
MOST_STEPS, MOST_TRACES, MOST_INPUTS = 1000, 12, 64
"""The steps that are traced of an episode, the numbers that are traced of its observation and of its action each, and
the numbers that an array may have for each to be judged as an input of its own."""
MASK = ""
"""Where a taped `info` has the mask. No logged key is empty."""
Moments = list[Moment]


def behaviour(saved: SavedPolicy, rules: Mapping[str, str]) -> dict[str, Any]:
    """On the evaluation env, from the seeds of the eval mode. It is plain JSON."""
    limits, sign = saved.spec["env"].get("constraints", {}), score_sign(saved.spec)
    scores = {one.seed: {"return": one.score, "length": one.length} | one.info for one in play(saved, EPISODES)}
    column = saved.spec["meta"]["score"]["name"]
    ordered = sorted(scores, key=lambda seed: (-excess(limits, scores[seed]), sign * scores[seed].get(column, 0), seed))
    with open_env(saved) as env:
        names = _feature_names(saved, env)
    samples, tapes = [], []
    for title, seed in (("A typical episode", ordered[len(ordered) // 2]), ("The worst episode", ordered[0])):
        played = {label: _taped(saved, seed, rule) for label, rule in {"": None, **rules}.items()}
        samples.append(
            {
                "title": title,
                "seed": seed,
                "traces": {label: _traces(saved, names, tape) for label, tape in played.items()},
            }
        )
        tapes.append(played[""])
    worst = [{"seed": seed, **scores[seed]} for seed in ordered[:WORST]]
    return {
        "session": saved.session,
        "of": EPISODES,
        "samples": samples,
        "worst": worst,
        "inputs": _dependence(saved, names[0], tapes),
    }


def _feature_names(saved: SavedPolicy, env: Env) -> tuple[dict[Leaf, list[str]], list[str]]:
    """Of the numbers of each part of the observation, and of the action. An env may give them in its `metadata`."""

    def named(side: str, parts: list[tuple[tuple[Any, ...], int]]) -> list[list[str]]:
        given = (env.metadata if isinstance(env.metadata, dict) else {}).get(f"{side}_names") or ()
        stems = [(".".join(map(str, path)) or side, size) for path, size in parts]
        usual = [[f"{stem}[{at}]" if size > 1 else stem for at in range(size)] for stem, size in stems]
        own = iter(map(str, given))
        return [[next(own) for _ in part] for part in usual] if len(given) == sum(map(len, usual)) else usual

    order, actions = list(_paths(env.observation_space)), saved.spaces.actions
    leaves = sorted(
        saved.spaces.observations.leaves, key=lambda leaf: order.index(leaf.path) if leaf.path in order else 0
    )
    sizes = [(leaf.path, 1 if leaf.kind == "pixels" else math.prod(leaf.env_shape)) for leaf in leaves]
    parts = [(path, math.prod(part.env_shape)) for path, part in actions.all_parts]
    return dict(zip(leaves, named("observation", sizes), strict=True)), [
        x for part in named("action", parts) for x in part
    ]


def _paths(space: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        yield path
        return
    for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
        yield from _paths(part, (*path, key))


def _taped(saved: SavedPolicy, seed: int, rule: str | None) -> Moments:
    tape: Moments = []

    def watch(moment: Moment) -> None:
        if len(tape) <= MOST_STEPS:
            action = moment.env.get_wrapper_attr("taken") if rule and tape else moment.action
            info = {key: value_in(moment.info, key) for key in saved.spec["env"].get("log_info", {})}
            seen = {leaf: np.array(leaf.pick(moment.observation)) for leaf in saved.spaces.observations.leaves}
            mask = saved.masked and mask_flags(saved.spaces.actions, mask_in(moment.info)) != 0
            tape.append(moment._replace(observation=seen, action=action, info=info | {MASK: mask}))

    list(play(saved, 1, watch, partial(driven, rule=rule), seed))
    return tape


def _traces(saved: SavedPolicy, names: tuple[dict[Leaf, list[str]], list[str]], tape: Moments) -> dict[str, Any]:
    """By kind and name, a value for each step."""

    def by_name(labels: list[str], rows: list[Any]) -> list[tuple[str, list[float | None]]]:
        columns = np.array(rows, float).reshape(len(rows), len(labels)).T[:MOST_TRACES].tolist()
        return [
            (label, [float(f"{x:.5g}") if math.isfinite(x) else None for x in own])
            for label, own in zip(labels, columns, strict=False)
        ]

    def flat(action: Any) -> np.ndarray:
        paths = [path for path, _ in saved.spaces.actions.parts] or [()]
        return np.hstack([np.ravel(reduce(operator.getitem, path, action)) for path in paths])

    steps, keys = tape[1:], [key for key in tape[0].info if key != MASK]
    leaves = [leaf for leaf in names[0] if leaf.kind != "pixels"]
    seen = [pair for leaf in leaves for pair in by_name(names[0][leaf], [one.observation[leaf] for one in tape[:-1]])]
    infos = [[math.nan if one.info[key] is None else np.asarray(one.info[key]).item() for key in keys] for one in steps]
    return {
        "observation": dict(seen[:MOST_TRACES]),
        "action": dict(by_name(names[1], [flat(one.action) for one in steps])),
        "outcome": dict(
            by_name(["reward"], [one.reward for one in steps]) + by_name([f"info.{key}" for key in keys], infos)
        ),
    }


@torch.no_grad()
def _dependence(saved: SavedPolicy, names: dict[Leaf, list[str]], tapes: list[Moments]) -> dict[str, float]:
    """How much the action changes when an input is taken from another step, as a share of that when all are."""
    module = Standalone(saved)
    if not module.algorithm.has_greedy:
        return {}
    moments = [moment for tape in tapes for moment in tape[:-1]]
    inputs = [
        torch.tensor(np.stack([one.observation[leaf].reshape(leaf.env_shape) for one in moments]))
        for leaf in module.leaves
    ]
    masks = [torch.tensor(np.stack([one.info[MASK] for one in moments]))] * saved.masked
    states = [torch.zeros(1, module.state_size)]
    for at, moment in enumerate(moments[1:] if module.state_size else ()):
        states.append(
            module(*(x[at : at + 1] for x in (*inputs, *masks)), states[-1])[-1] * (moment.action is not None)
        )

    def acted(given: list[Tensor]) -> Tensor:
        by_leaf = dict(zip(module.leaves, given, strict=True))
        outputs, _ = module.outputs(by_leaf, next(iter(masks), None), torch.cat(states) if module.state_size else None)
        return module.actions.features(module.algorithm.greedy(outputs))[0].reshape(len(moments), -1)

    def change(given: list[Tensor]) -> float:
        return float((acted(given) - usual).abs().mean())

    order, usual, shares = torch.tensor(np.random.default_rng(0).permutation(len(moments))), acted(inputs), {}
    whole = change([values[order] for values in inputs])
    for index, leaf in enumerate(module.leaves if whole else ()):
        labels = names[leaf] if len(names[leaf]) <= MOST_INPUTS else [leaf.label]
        for at, label in enumerate(labels):
            mixed = inputs[index].clone().reshape(len(moments), len(labels), -1)
            mixed[:, at] = mixed[order, at]
            shares[label] = round(
                change([*inputs[:index], mixed.view_as(inputs[index]), *inputs[index + 1 :]]) / whole, 3
            )
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
