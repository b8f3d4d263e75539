"""Settings that another block, the env's spaces or the nets as they were built leave without effect."""

from collections.abc import Iterator

from torch import nn

from lab.agent import Agent
from lab.core.errors import warn
from lab.env.array import find_array_env
from lab.env.options import is_atari
from lab.net.arc import ArcOptions
from lab.net.base import ACTIVATIONS
from lab.net.heads import GaussianHead, StateDependentHead
from lab.net.mlp import LayerOptions
from lab.net.renorm import BatchRenorm1d
from lab.spec.search_space import warn_of_unused_dimensions
from lab.spec.unused import Reasons, unused_in, warn_of_unused

_Rules = Iterator[tuple[str, object, str]]
"""Paths with spaces between them, whether they are unused, and why."""
_NORMS: dict[str, tuple[type[nn.Module], ...]] = {
    "batch_norm": (nn.BatchNorm1d, nn.BatchNorm2d),
    "batch_renorm": (BatchRenorm1d,),
    "layer_norm": (nn.LayerNorm,),
}


def warn_of_unused_settings(agent: Agent) -> None:
    """Loading a spec has already warned of what a block can tell alone."""
    warn_of_unused(agent.spec, _unused(agent))
    for text in agent.algorithm.cautions():
        warn(agent.spec.source, text)
    warn_of_unused_dimensions(agent.spec, lambda trial: _unused(Agent(trial, agent.spaces, [0])))


def _unused(agent: Agent) -> Reasons:
    """The settings that could have no effect, whatever their values."""
    rules = (*_observation_rules(agent), *_env_rules(agent), *_head_rules(agent), *_body_rules(agent))
    reasons = {path: why for paths, unused, why in rules if unused for path in paths.split()}
    known = unused_in(agent.spec.blocks())
    return {path: why for path, why in (reasons | agent.algorithm.idle_settings()).items() if path not in known}


def _observation_rules(agent: Agent) -> _Rules:
    spec, layout = agent.spec, agent.spaces.observations
    yield "env.normalize_obs env.clip_obs", not layout.feature_count, "the observations hold only pixels"
    only_flags = layout.feature_count and not agent.observer.moments and spec.env.normalize_obs
    yield "env.clip_obs", only_flags, "the observations hold only flags"
    yield "agent.net.normalize", not layout.pixel_count, "the observations hold no pixels"
    shapes = [leaf.env_shape for leaf in layout.leaves if leaf.kind == "pixels"]
    grey = all(len(shape) == 2 or 1 in (shape[0], shape[-1]) for shape in shapes)
    yield "env.grayscale", grey and not is_atari(spec.env.name), "the observations hold no colour image"
    window = any(net.get("seq_len") for net in (spec.net, spec.critic_net) if net)
    yield "env.frame_op env.frame_op_len", window, "the window of seq_len takes its place"
    single = spec.env.frame_op == "concat" and (spec.env.frame_op_len or 1) == 1
    yield "env.frame_op", single and not window, "frame_op_len is 1"


def _env_rules(agent: Agent) -> _Rules:
    env = agent.spec.env
    positive = isinstance(env.reward_scale, float) and env.reward_scale > 0
    yield "env.reward_scale", positive and env.normalize_reward, "normalize_reward divides it out again"
    low, high = (-env.clip_reward, env.clip_reward) if isinstance(env.clip_reward, float) else env.clip_reward or (0, 0)
    within = env.reward_scale == "sign" and not env.normalize_reward and low <= -1 and high >= 1
    yield "env.clip_reward", within, "the signs of rewards lie within it"
    if not env.array_env:
        array = find_array_env(env.model_copy(update={"array_env": True}))
        yield "env.array_env", not array and agent.spaces.form != "vector", "the env as it is set has no array version"
    yield "env.action_mask", not agent.spaces.gives_mask, "the env gives no action mask"


def _head_rules(agent: Agent) -> _Rules:
    spec, built = agent.spec, agent.nets.built
    if not spec.net:
        return
    heads = {name.partition("_")[0]: head for net in built for name, head in net.models(0)[0].heads.items()}
    yield "agent.net.log_std_init", not agent.spaces.actions.continuous, "the actions are not a Box"
    read = any(isinstance(head, GaussianHead | StateDependentHead) for head in heads.values())
    own = agent.spaces.actions.continuous and not read
    yield "agent.net.log_std_init", own, "the policy's head is the algorithm's own"
    has_policy = heads.keys() & {"policy", "action"}
    yield "agent.net.actor_init_std agent.net.log_std_init", not has_policy, "no net has a policy"
    yield "agent.net.critic_init_std", not heads.keys() & {"q", "value"}, "no net gives values"
    has_critic = any(net.name == "critic" for net in built)
    yield "agent.critic_net agent.net.critic_optim_spec", not has_critic, "there is no separate critic"
    following = "agent.net.update_type agent.net.update_frequency agent.net.polyak_coef"
    yield following, not any(net.targets for net in built), "there is no target net"
    options, critic_has_own = spec.net.added, getattr(spec.net.added, "critic_optim_spec", None)
    yield "agent.critic_net.optim_spec", critic_has_own, "agent.net.critic_optim_spec takes its place"
    # A critic_net takes from net's optimiser whatever it does not say itself.
    inherited = spec.critic_net and not critic_has_own and spec.critic_net.added.optim_spec.name
    used = any(net.stepper and net.stepper.optimizer is options.optim_spec for net in built)
    yield "agent.net.optim_spec", not used and inherited != options.optim_spec.name, "each net has its own optimiser"


def _body_rules(agent: Agent) -> _Rules:
    spec = agent.spec
    critics = [net for net in agent.nets.built if spec.critic_net and net.name == "critic"]
    for block, choice in (("net", spec.net), ("critic_net", spec.critic_net)):
        if not (choice and isinstance(choice.options, LayerOptions | ArcOptions)):  # which say what these keys mean
            continue
        nets = [net for net in agent.nets.built if (net in critics) == (block == "critic_net")]
        layers = [layer for net in nets for layer in net.models(0)[0].body.modules()]
        for key, kind in _NORMS.items():
            missing = choice.get(key) and not any(isinstance(layer, kind) for layer in layers)
            follows = "second convolution" if key == "batch_norm" and "Conv" in choice.name else "hidden linear layer"
            yield f"agent.{block}.{key}", missing, f"the net has no {follows} for it to follow"
        activation = ACTIVATIONS[choice.get("hid_layers_activation")]
        applied = choice.get("arc") is None and any(isinstance(layer, activation) for layer in layers)
        why = "no layer takes it, and init_fn is not set"
        yield f"agent.{block}.hid_layers_activation", not applied and not choice.added.init_fn, why
