"""Finds out whether a spec can run, before anything is trained or written."""

import itertools
from dataclasses import replace
from functools import partial
from typing import Literal

from torch import nn

from lab.agent import CANNOT_SKIP, Agent
from lab.core.errors import SpecError, blaming, warn
from lab.core.processes import apart, torch_threads
from lab.env.inspection import Findings, inspect_env
from lab.env.make import load_env_code
from lab.env.options import EnvOptions
from lab.env.rules import try_rule
from lab.ops.streams import Purpose, env_seed
from lab.spaces.spaces import Spaces
from lab.spec.meta_options import PBT
from lab.spec.packing import at_frame, check_value_schedule
from lab.spec.spec import Spec
from lab.train import resources
from lab.train.evaluation import spare_steps
from lab.train.footprint import measure, require_room
from lab.train.opponents import check_self_play
from lab.train.overlap import check_overlap
from lab.train.plan import Plan, find_room, make_plan
from lab.train.unused import warn_of_unused_settings

_MAX_WORKERS, _MAX_ENVS, _RULE_STEPS = 64, 2**20, 1000


def check(
    spec: Spec,
    cores: int | None = None,
    resuming: bool = False,
    depth: Literal["reset", "steps", "episode"] = "steps",
    here: bool = False,
    trials: int = 1,
) -> tuple[Spaces, Plan]:
    """Builds one session's env and agent, without training or writing. Raises SpecError if the spec cannot run.

    `depth` is how far the env is tried. That happens in a process of its own, unless `here`.
    """
    with blaming(spec.source), torch_threads(1):
        findings = _check_env(spec, resuming, depth, here)
        device = find_room(spec, findings.spaces)  # before anything large is built
        return findings.spaces, make_plan(_check_agent(spec, findings, resuming), findings, device, cores, trials)


def completed(spec: Spec) -> Spec:
    """With the defaults that follow from `meta.init_from`."""
    if not spec.meta.init_from:
        return spec
    from lab.train.warm_start import following_its_source

    return following_its_source(spec)


def spaces_of(spec: Spec) -> Spaces:
    """Looks at the env, and checks nothing else."""
    return inspect_env(spec.env, convolutional=spec.convolutional, goals=spec.relabels, steps=4).spaces


def check_for_cluster(spec: Spec, resuming: bool = False) -> Spaces:
    """Like `check`, but this machine has only to hold the nets, since others will train them."""
    with blaming(spec.source), torch_threads(1):
        findings, memory = _check_env(spec, resuming, "steps", False), resources.usable_memory()
        require_room(spec, findings.spaces, lambda one: one.nets, memory, "the nets need", "this machine has")
        return _check_agent(spec, findings, resuming).spaces


def _check_env(spec: Spec, resuming: bool, depth: str, here: bool) -> Findings:
    """Tries the env, after the checks that need neither an env nor an agent."""
    _require_within_limits(spec)
    check_value_schedule(spec)
    for tracker in spec.trackers:
        tracker.cls.check(tracker.with_secrets())
    findings = _inspect(spec, depth, here)
    for doubt in () if resuming else findings.doubts:
        raise SpecError(doubt)
    return findings


def _check_agent(spec: Spec, findings: Findings, resuming: bool) -> Agent:
    spaces = findings.spaces
    try:
        agent = Agent(spec, spaces, [0])
    except MemoryError as error:
        raise SpecError(f"agent.memory.max_size: is more than this machine can hold ({error}). Lower it.") from None
    _check_data(spec, agent)
    if spec.meta.init_from and not resuming:  # a checkpoint takes its place, so it may have gone by then
        from lab.train.warm_start import check_initial_weights

        check_initial_weights(agent)
    if findings.has_gaps and not agent.algorithm.skips_absent:
        raise SpecError(f"agent.algorithm.name: {CANNOT_SKIP}")
    if spaces.form == "turn_based":
        check_self_play(agent)
    if spec.meta.overlap:
        check_overlap(agent)
    if spec.session_frames < (needed := agent.algorithm.first_update_frame):
        text = f"env.max_frame: the first update comes at frame {needed:,}, so this run learns nothing. Raise it."
        warn(spec.source, text)
    agent.state_dict()  # it refuses what a checkpoint cannot hold
    if not resuming:
        for fault in (*agent.algorithm.faults(), *measure(spec, spaces).losses):
            raise SpecError(fault)
        if measure(spec, spaces).mixes_sessions and (spec.meta.max_session > 1 or spec.search):
            raise SpecError(
                f"agent.algorithm: {spec.algorithm.name} lets one session change what another learns, so its seeds are "
                "not independent. The first axis of every tensor is the session. Look for a reduction over it, and "
                "write x.mean(1, keepdim=True) for x.mean(), and likewise for std, sum and max."
            )
        _require_steady_rewards(spec, agent)
        _require_whole_ids(agent)
        warn_of_unused_settings(agent)
        _hint_at_convolutions(spec, agent)
    return agent


def _check_data(spec: Spec, agent: Agent) -> None:
    """Of the demonstrations and the memory."""
    if spec.offline and not spec.demos:
        raise SpecError(
            f"agent.demos: is required, since this {spec.algorithm.name} learns offline. Name a Minari dataset or an "
            ".npz, HDF5, CSV or Parquet file. The record mode makes one."
        )
    online = {
        "meta.overlap": spec.meta.overlap,
        "meta.stop_at_return": spec.meta.stop_at_return is not None,
        "env.normalize_reward": spec.env.normalize_reward is True,
    }
    for key in (key for key, on in online.items() if on and spec.offline):
        raise SpecError(f"{key}: needs training envs, and offline learning steps none. Remove it.")
    if spec.offline and not spec.meta.eval.episodes:
        raise SpecError("meta.eval.episodes: offline learning has no other score than evaluation. Raise it from 0.")
    if agent.algorithm.memory and agent.algorithm.memory.relabels and spec.env.frame_skip > 1:
        raise SpecError("env.frame_skip: a sum of rewards cannot be worked out again for another goal. Remove it.")
    if spec.env.constraints and (spec.relabels or agent.spaces.form in ("team", "turn_based")):
        cause = "hindsight makes up its own rewards" if spec.relabels else "this env has several agents"
        raise SpecError(f"env.constraints: cannot be kept, since {cause}. Take the cost off the env's reward.")
    for memory in agent.memories:
        for note in memory.cautions():
            warn(spec.source, note)


def _require_steady_rewards(spec: Spec, agent: Agent) -> None:
    evolving = str(spec.search) * isinstance(spec.meta.search_scheduler, PBT)
    scheduled = any(
        at_frame(spec, one.frame).env.reward_scale != spec.env.reward_scale for one in spec.meta.value_schedule
    )
    if (scheduled or "reward_scale" in evolving) and any(one.kind in ("replay", "sequences") for one in agent.memories):
        raise SpecError(
            f"{'meta.value_schedule' if scheduled else 'search'}: env.reward_scale cannot change during a run, since "
            "the replay holds rewards in the earlier units. Keep it fixed."
        )


def _require_whole_ids(agent: Agent) -> None:
    for net in agent.nets.built if agent.spec.env.normalize_obs == "auto" else ():
        whole = [leaf for leaf in net.reader.layout.leaves if "int" in leaf.env_dtype and leaf.kind == "floats"]
        embeds = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in net.models(0)[0].modules())
        if embeds and not all(leaf.unitless for leaf in whole):
            raise SpecError(
                "env.normalize_obs: would turn the observation's whole numbers into fractions, and the net has an "
                "Embedding, which may take them as ids. Set it to false if so, or else to true."
            )


def _require_within_limits(spec: Spec) -> None:
    sessions, most = spec.meta.max_session, max(_MAX_WORKERS, 2 * resources.usable_cores())
    if spec.meta.distributed and sessions > most:
        raise SpecError(
            f"meta.max_session: with meta.distributed each session is a process, and the limit here is {most} "
            f"(it is {sessions}). Lower it."
        )
    evaluated = min(spec.meta.eval.num_envs, spec.meta.eval.final_episodes or spec.meta.eval.episodes)
    for key, envs in (("env.num_envs", spec.env.num_envs), ("meta.eval.num_envs", evaluated)):
        if sessions * envs > _MAX_ENVS:
            raise SpecError(
                f"{key}: {sessions} sessions of {envs:,} make {sessions * envs:,} envs, and the limit is "
                f"{_MAX_ENVS:,}. Lower it, or meta.max_session."
            )


def _inspect(spec: Spec, depth: str, here: bool) -> Findings:
    def findings_of(env: EnvOptions, keys: list[str], goals: bool = False) -> Findings:
        load_env_code(env.name)
        inspect = partial(
            inspect_env,
            env,
            convolutional=spec.convolutional,
            goals=goals,
            seed=env_seed(spec.session_seed(0), Purpose.TRAINING_ENV, 0),
            steps=0 if depth == "reset" else spare_steps(spec)[0],
            thorough=depth == "episode",
            keys=[] if depth == "reset" else keys,
        )
        findings = inspect() if here else apart(inspect, f"env.name: {env.name}")
        for note in findings.notes:
            warn(spec.source, note)
        return findings

    score, apart_in_evaluation = spec.meta.score.name, spec.meta.eval.env and spec.meta.eval.episodes
    keys = [*spec.env.log_info, *[score.removeprefix("info.")] * score.startswith("info.")]
    findings = findings_of(spec.env, list(spec.env.log_info) if apart_in_evaluation else keys, spec.relabels)
    others = {"meta.eval": spec.eval_env} if apart_in_evaluation else {}
    for key, env in (others | ({"meta.test": spec.test_env} if spec.meta.test and spec.meta.test.env else {})).items():
        with blaming(key):
            other = findings_of(env, keys)
        ours, theirs = findings.spaces, other.spaces
        if not ours.fits(theirs):
            raise SpecError(
                f"{key}.env: gives an env whose observations, masks, actions or agents are not those of the "
                "training env. One policy has to fit both."
            )
        if key == "meta.eval":  # nothing of the test may reach training
            findings.doubts += [f"meta.eval: {doubt}" for doubt in other.doubts]
            findings.spaces = replace(ours, flags=(*ours.flags, *theirs.flags)).drawing_from(theirs.global_generators)
    if spec.meta.baselines and findings.spaces.tensors:
        raise SpecError("meta.baselines: a rule plays one copy of an env, and one of tensors has many. Remove it.")
    envs = [spec.eval_env, *[spec.test_env] * bool(spec.meta.test and spec.meta.test.env)]
    for name, env in itertools.product(spec.meta.baselines.values(), envs):
        trial = partial(try_rule, env, findings.spaces, name, 1 if depth == "reset" else _RULE_STEPS)
        trial() if here else apart(trial, f"meta.baselines: {name}")
    return findings


def _hint_at_convolutions(spec: Spec, agent: Agent) -> None:
    images = [leaf for leaf in agent.actor.net.reader.layout.leaves if leaf.kind == "pixels" or len(leaf.env_shape) > 2]
    written = spec.written["agent"].get("net") or {}
    named = isinstance(written, str) or "type" in written or bool(spec.choices)
    if images and spec.net and not named and min(images[0].env_shape[:2]) > 1 and images[0].size >= 100:
        text = (
            f"agent.net.type: the observation has an image of shape {images[0].env_shape}, which {spec.net.name} "
            f'flattens. "ConvNet" usually learns better. To keep {spec.net.name} without this warning, name it.'
        )
        warn(spec.source, text)
