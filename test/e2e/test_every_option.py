"""Walks every option of every shipped component: changing it changes the run, or draws a warning or a refusal.

Options are found from their models, and so are other values for switches, choices and most numbers. A new option of
another kind fails here until OTHER has a value for it.
"""

import ast
import itertools
import warnings
from functools import cache
from pathlib import Path
from typing import Literal, get_args, get_origin

import numpy as np
import pydash
import pytest
import torch
from group_kit import BOX, hasty, sampler, shown, weights
from gymnasium.spaces import Box, Discrete

from lab.core import registry
from lab.core.errors import SpecError, SpecWarning
from lab.core.options import Options
from lab.net.optimizers import OPTIMIZERS
from lab.ops.losses import LOSSES
from lab.ops.schedules import RATE_SCHEDULERS, Schedule
from lab.spec.meta_options import MetaOptions
from lab.spec.resolve import resolve
from lab.spec.unused import unused_in, warn_of_unused
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup
from lab.train.unused import warn_of_unused_settings

pytestmark = pytest.mark.slow

STEPS = 16
SGD = {"name": "SGD", "lr": 0.05}
OTHER = {
    **{"training_start_step": 16, "training_frequency": 7, "num_step_returns": 3, "bptt_steps": 2, "max_size": 8},
    **{"clip_eps_spec": 0.001, "trust_region": 0.001, "truncation": 0.5, "target_noise_clip": 0.01, "epsilon": 9},
    **{"target_entropy": 3, "entropy_anneal": {"frames": 20}, "entropy_penalty_coef": 100, "frames": 10},
    **{"log_alpha_min": 1, "log_alpha_max": -1, "alpha_anneal_frames": 20, "update_frequency": 20, "seq_len": 3},
    **{
        "hid_layers": [5],
        "fc_hid_layers": [5],
        "conv_hid_layers": [[2, 2]],
        "arc": [{"LazyLinear": {"out_features": 3}}],
    },
    **{"hid_layers_activation": "identity", "out_layer_activation": "tanh", "init_fn": "kaiming_normal_"},
    **{key: {"name": "SGD", "lr": 0.02} for key in ("optim_spec", "actor_optim_spec", "critic_optim_spec")},
    **{"lr_scheduler_spec": {"name": "LinearToZero", "frame": 40}, "clip_grad_val": 0.01, "loss_spec": "L1Loss"},
    **{"betas": [0.5, 0.6], "eps": 0.1, "milestones": [20], "frame": 20, "T_max": 20, "start_step": 20, "end_step": 20},
    **{"minibatch_size": 16, "clip_obs": 0.3, "clip_reward": 0.3, "target_kl": 1e-9, "clip_vloss_eps": 1e-4},
    **{"reset_frequency": 12, "critic_subset": 1, "sde_sample_freq": 1, "success_reward": -2, "quantiles": 5},
    **{"longest_stride": 1, "temperature": 100, "noise_share_spec": 30},
    **{"max_frame": 24, "max_t": 2, "kwargs": {"observations": Box(-2, 2, (3,))}, "frame_op_len": 3},
    **{"wrappers": [{"name": "ClipReward", "kwargs": {"max_reward": 0.5}}], "image_downsize": [5, 5]},
}
"""By key. Without an entry: the opposite, each other choice, a whole number plus one, or a share of a real one."""
ELSEWHERE = {
    "agent.net.inputs": "test_the_spec_says_which_keys_each_net_reads",
    "agent.critic_net.inputs": "test_the_spec_says_which_keys_each_net_reads",
    "agent.net.gpu": "test_asking_for_a_gpu_where_there_is_none_draws_a_warning",
    "meta.max_session": "test_a3c_workers_split_the_budget_and_end_with_each_others_learning",
    "meta.seed": "test_every_env_starts_differently_and_the_same_on_a_rerun",
    "meta.log_frequency meta.eval.frequency": "test_intervals_fire_at_the_first_step_that_reaches_them_and_at_the_end",
    "meta.eval.episodes meta.eval.num_envs": "test_evaluation_does_not_favour_short_episodes",
    "meta.eval.final_episodes": "test_final_episodes_sets_the_size_of_the_last_evaluation",
    "meta.eval.max_t": "test_an_env_that_never_ends_is_cut_in_evaluation",
    "meta.eval.video": "test_evaluation_videos_leave_training_as_it_was",
    "meta.checkpoint_frequency": "test_a_killed_nodes_trial_goes_on_from_its_checkpoint_with_the_shipped_files",
    "meta.stop_at_return": "test_each_session_stops_when_its_last_hundred_episodes_reach_the_goal",
    "meta.random_baseline": "test_steps_beyond_the_budget_are_at_most_a_tenth_of_it",
    "meta.init_from": "test_a_run_starts_from_the_last_weights_of_anothers_sessions",
    "meta.imports": "test_a_moved_run_opens_in_a_new_process_with_only_the_code_that_it_needs",
    "meta.trackers": "test_a_tracker_gets_each_row_once_across_a_resume",
    "meta.defaults": "test_a_stored_spec_keeps_the_defaults_that_it_began_with",
    "meta.overlap": "test_each_round_is_collected_by_the_policy_before_the_last_and_the_ratio_knows",
    "env.log_info": "test_values_from_info_reach_both_logs",
    "env.curriculum": "test_a_curriculum_is_set_before_each_reset_and_evaluation_plays_its_end_unless_told_otherwise",
    "meta.eval.env": ("test_a_curriculum_is_set_before_each_reset_and_evaluation_plays_its_end_unless_told_otherwise"),
    "meta.score.name meta.score.mode": "test_the_score_picks_the_best_policy",
    "env.constraints": "test_it_finds_the_constrained_optimum_in_any_units",
    "meta.baselines meta.test.env meta.test.episodes": "test_rules_play_the_very_episodes_of_each_session",
    "meta.traces": "test_traces_can_be_asked_for_or_left_out",
    "env.self_play": "test_each_key_of_self_play_counts",
    "meta.compile": "test_auto_compiles_only_a_run_long_enough_to_repay_it",
    "meta.cores": "test_cores_limits_the_processes_of_a_trial",
    "meta.distributed": "test_another_process_moves_the_common_weights_and_optimiser_state",
    "meta.max_trial": "test_nested_and_dotted_keys_make_a_grid_that_is_repeated_for_each_draw",
    "meta.search_sampler": "test_samplers_resume_and_tpe_moves_towards_good_scores_and_away_from_failures",
    "meta.search_scheduler": "test_a_packed_search_prunes_survives_a_kill_and_can_be_extended",
    "meta.tags meta.notes": "test_runs_are_listed_and_filtered",
    "meta.reference_scores": "test_a_studys_tables_hold_its_scores_with_one_label_and_colour_for_each_variant",
    "meta.search_pack": "test_packs_are_as_large_as_pays_and_fits_and_stay_at_a_resume",
    "meta.value_schedule.frame meta.value_schedule.values": (
        "test_a_value_schedule_changes_the_values_of_its_own_trial_from_its_frame_on"
    ),
    "meta.search_resources.cpu meta.search_resources.gpu": "test_cores_and_gpus_are_shared_out",
    "meta.search_time_budget": "test_the_time_budget_ends_a_search_on_the_callers_own_connection",
    "meta.search_retrain": "test_the_best_real_score_wins_and_is_trained_again_on_fresh_seeds",
    "meta.search_keep": "test_only_each_tasks_leader_keeps_its_checkpoint_and_its_normaliser_used_its_own_gamma",
    "TensorBoard.log_dir": "test_tensorboard_writes_under_log_dir",
    "MLflow.tracking_uri MLflow.experiment": "test_mlflow_uses_the_given_store_and_experiment",
    "WandB.mode WandB.project WandB.entity WandB.tags": "test_wandb_is_started_with_its_options",
}
"""Options that act outside a group of sessions, and the test in which each has its effect."""


def shipped(kind):
    return {cls.__name__: cls for cls in registry.shipped(kind).values()}


def spec_of(algorithm, box=None, **changes):
    box = "Discrete" not in shipped("algorithm")[algorithm].kinds_of_action() if box is None else box
    raw = {"agent": {"algorithm": hasty(algorithm)}, "env": sampler(actions=BOX if box else Discrete(3))}
    raw["env"] |= {"num_envs": 2, "max_frame": 2 * STEPS}
    if algorithm != "Random":
        raw["agent"]["net"] = {"optim_spec": dict(SGD)} | changes.pop("net", {"hid_layers": [4]})
    for path, value in changes.items():
        pydash.set_(raw, path if path.startswith("env") else f"agent.{path}", value)
    if "BC" in algorithm:
        raw["agent"]["memory"] = {"batch_size": 4}
    return shown(raw)


def contexts():
    """A spec, and the blocks to walk in it."""
    pixels = {"env.kwargs.observations": Box(0, 255, (6, 6, 3), np.uint8)}
    small = {"conv_hid_layers": [[2, 3]], "fc_hid_layers": [4]}
    cells = {"type": "RecurrentNet", "fc_hid_layers": [4], "rnn_hidden_size": 4}
    for name, cls in shipped("algorithm").items():
        parent = next((base for base in cls.__mro__[1:] if base in shipped("algorithm").values()), None)
        models = {"algorithm": "Options", "net": "NetOptions", "memory": "MemoryOptions"}
        own = [
            block for block, model in models.items() if not parent or getattr(cls, model) is not getattr(parent, model)
        ]
        yield name, spec_of(name), [f"agent.{block}" for block in own]  # the rest is walked in its parent
        if {"Discrete", "Box"} <= set(cls.kinds_of_action()) and name in (
            "Reinforce",
            "PPO",
            "SoftActorCritic",
            "Stride",
        ):
            yield f"{name} on Box", spec_of(name, box=True), ["agent.algorithm", "agent.net"]
    for name, cls in shipped("memory").items():
        learner = {"replay": "DQN", "rollout": "SARSA", "episodes": "Reinforce", "sequences": "ACER"}[cls.kind]
        goals = {"env.name": "goal_envs:Line", "env.kwargs": {}} if name == "HindsightReplay" else {}
        yield name, spec_of(learner, memory={"name": name}, **goals), ["agent.memory"]
    for name, cls in shipped("net").items():
        bodies = small | {"hid_layers": [4], "seq_len": 2, "rnn_hidden_size": 4}
        bodies |= {"arc": ["Flatten", {"LazyLinear": {"out_features": 4}}, "ReLU"]}
        net = {"type": name} | {key: value for key, value in bodies.items() if key in cls.Options.model_fields}
        yield f"{name} on pixels", spec_of("SARSA", net=net, **pixels), ["agent.net"]
    needed = {"step_size": 10, "milestones": [10], "gamma": 0.9}
    for key, models in {"optim_spec": OPTIMIZERS, "lr_scheduler_spec": RATE_SCHEDULERS, "loss_spec": LOSSES}.items():
        for model in models:
            block = {field: needed[field] for field, info in model.model_fields.items() if info.is_required()}
            changes = {f"net.{key}": {"name": model.__name__} | block}
            yield model.__name__, spec_of("VanillaDQN", **changes), [f"agent.net.{key}"]
    for name in get_args(Schedule.model_fields["name"].annotation):
        for end in (0.1, None):
            schedule = {"algorithm.entropy_coef_spec": {"name": name, "start_val": 1, "end_val": end}}
            yield f"{name} to {end}", spec_of("ActorCritic", **schedule), ["agent.algorithm.entropy_coef_spec"]
    scaled = {"env.normalize_obs": True, "env.normalize_reward": True}
    own_optimisers = {f"net.{net}_optim_spec": SGD | {"lr": 0.04} for net in ("actor", "critic")}
    for name, algorithm, changes, blocks in [
        ("vectors", "DQN", {}, "env"),
        ("scaled vectors", "DQN", scaled, "env"),
        ("pixels", "SARSA", pixels, "env"),
        ("grey pixels", "SARSA", {"env.kwargs.observations": Box(0, 255, (6, 6), np.uint8)}, "env"),
        ("stacked pixels", "SARSA", {"net": {"type": "ConvNet", **small}, "env.frame_op": "concat"} | pixels, "env"),
        ("a window", "SARSA", {"net": cells | {"seq_len": 2}}, "env"),
        ("no learner", "Random", pixels, "env"),
        ("a shared net", "PPO", {"net.shared": True}, "algorithm net"),
        ("a shared net with the actor's optimiser", "ACER", {"net.shared": True, "net.actor_optim_spec": SGD}, "net"),
        ("carried state", "PPO", {"net": cells}, "algorithm net"),
        ("no hidden layer", "SARSA", {"net": {"hid_layers": []}}, "net"),
        ("convolutions alone", "SARSA", {"net": {"type": "ConvNet", **small, "fc_hid_layers": []}} | pixels, "net"),
        ("a critic of its own", "TD3", {"critic_net": {"hid_layers": [3]}}, "net critic_net"),
        ("an optimiser for each net", "PPO", {"critic_net": {"hid_layers": [3]}} | own_optimisers, "net critic_net"),
        ("clipped values", "PPO", {"algorithm.clip_vloss": True}, "algorithm net"),
        ("n-step returns", "ActorCritic", {"algorithm.num_step_returns": 2}, "algorithm"),
        ("no value loss", "ActorCritic", {"algorithm.val_loss_coef": 0}, "algorithm"),
        ("no replay", "ACER", {"algorithm.replay_ratio": 0, "algorithm.trust_region": None}, "algorithm memory"),
        ("a fixed temperature", "CrossQ", {"algorithm.fixed_alpha": 1}, "algorithm"),
        ("a numeric entropy target", "CrossQ", {"algorithm.target_entropy": 0.2}, "algorithm"),
        ("an annealed target", "CrossQ", {"algorithm.entropy_anneal.frames": 20}, "algorithm.entropy_anneal"),
        ("correlated noise", "TD3", {"algorithm.action_noise": "ornstein_uhlenbeck"}, "algorithm"),
        ("no target noise", "TD3", {"algorithm.target_noise": 0}, "algorithm"),
        ("replaced targets", "DQN", {"net.update_type": "replace", "net.update_frequency": 6}, "net"),
        ("replayed sequences", "DQN", {"net": cells, "memory.burn_in": 1, "memory.bptt_steps": 1}, "memory"),
        ("held noise", "TQC", {"algorithm.use_sde": True}, "algorithm"),
        ("plain Rainbow", "Rainbow", {"algorithm.noisy": False, "algorithm.distributional": False}, "algorithm net"),
        ("flat priorities", "DQN", {"memory": {"name": "PrioritizedReplay", "alpha": 0}}, "memory"),
    ]:  # fmt: skip
        paths = [block if block == "env" else f"agent.{block}" for block in blocks.split()]
        yield name, spec_of(algorithm, **changes), paths


CONTEXTS = {name: rest for name, *rest in contexts()}
UNCONDITIONAL = {
    *("gamma", "training_start_step", "training_iter", "training_batch_iter", "training_epoch", "time_horizon"),
    *("minibatch_size", "policy_delay", "explore_var_spec", "entropy_coef_spec", "normalize_advantages", "hid_layers"),
    *("lr_scheduler_spec", "clip_grad_val", "out_layer_activation", "actor_init_std", "critic_init_std", "init_fn"),
}
"""Keys of `algorithm` and `net` that no context is about. They are walked only in each algorithm's own."""
RARELY_BINDING = {
    "average_decay": {"agent.algorithm.trust_region": 0.001},
    "clip_vloss": {"agent.net.clip_grad_val": None},
    "explore_var_spec": {"env.max_frame": 400, "agent.algorithm.training_frequency": 1},
    "use_cer": {"agent.algorithm.training_iter": 4},
    "double": {"agent.net.optim_spec.lr": 0.3, "env.normalize_obs": False, "env.normalize_reward": False},
}
"""What an option needs before a run this short can reach the case in which it acts."""


def outcome(raw):
    """The actions, returns and final weights (none if it was refused), and what was said."""
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always", SpecWarning)
        try:
            spec = resolve(raw)
            group = SessionGroup(spec, spaces_of(spec), [0])
        except SpecError as error:
            return None, [str(error)]
        warn_of_unused(spec, unused_in(spec.blocks()))
        warn_of_unused_settings(group.agent)
        group.start()
        while not group.finished:
            group.step()
    assert not group.sessions[0].failure
    learned = weights(group)
    assert learned.isfinite().all(), raw
    actions = [np.array(getattr(copy.env.unwrapped, "received", [])).tolist() for copy in group.envs.pool.adapters]
    return (actions, group.sessions[0].recent, learned.tolist()), [
        str(one.message) for one in caught if one.category is SpecWarning
    ]


def other_values(key, value, annotation):
    if key in OTHER:
        return [OTHER[key]]
    if isinstance(value, bool):
        return [not value]
    if choices := [
        x for kind in (annotation, *get_args(annotation)) if get_origin(kind) is Literal for x in get_args(kind)
    ]:
        return [choice for choice in choices if choice != value]
    if isinstance(value, int):
        return [value + 1]
    assert isinstance(value, float | Schedule | None), f"give OTHER a value for {key}"
    return [0.4 * value if isinstance(value, float) and value else 0.3]


@pytest.mark.parametrize("context", CONTEXTS)
def test_each_option_changes_the_run_or_is_named_but_not_both(context):
    raw, blocks = CONTEXTS[context]
    spec = resolve(raw)
    choices = {key: getattr(spec, key) for key in {*raw["agent"], "memory"} - {"demos"}}
    tops = [
        {"agent": {key: choice and getattr(choice, share) for key, choice in choices.items()}}
        for share in ("options", "added")
    ]

    def with_values(values):
        changed = pydash.clone_deep(raw)
        for path, value in values.items():
            pydash.set_(changed, path, pydash.clone_deep(value))
        return changed

    @cache
    def before(key):
        return outcome(with_values(needs(key)))

    def needs(key):
        return {path: value for path, value in RARELY_BINDING.get(key, {}).items() if pydash.get(raw, path, 1)}

    dead, slandered = [], []
    for block, top in itertools.product(blocks, (tops[0] | {"env": spec.env}, tops[1])):
        options = pydash.get(top, block) or Options()
        for key, field in type(options).model_fields.items():
            path = f"{block}.{key}"
            if path in ELSEWHERE or (key == "name" and not isinstance(options, Schedule)):
                continue
            if (
                key in UNCONDITIONAL
                and block in ("agent.algorithm", "agent.net")
                and context not in shipped("algorithm")
            ):
                continue
            for value in other_values(key, getattr(options, key), field.annotation):
                run, said = outcome(with_values(needs(key) | {path: value}))
                same = run == before(key if key in RARELY_BINDING else None)[0]
                named = any(f"{path}: has no effect, since" in text for text in said)
                if same and not (named or set(said) != set(before(None)[1])):
                    dead.append((path, value))
                if named and not same and (path, context) != ("env.reward_scale", "scaled vectors"):  # by rounding
                    slandered.append((path, value))
    assert (dead, slandered) == ([], [])


def leaves(model, path):
    for key, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Options)]
        yield from leaves(inner[0], f"{path}.{key}") if inner else [f"{path}.{key}"]


def test_each_option_outside_the_agent_and_env_names_a_test_that_exists():
    models = {"meta": MetaOptions} | {name: cls.Options for name, cls in registry.shipped("tracker").items()}
    options = {leaf for path, model in models.items() for leaf in leaves(model, path)}
    options |= {"agent.net.inputs", "agent.critic_net.inputs"}
    assert options | {"agent.net.gpu", "env.self_play", "env.log_info", "env.curriculum", "env.constraints"} == {
        path for paths in ELSEWHERE for path in paths.split()
    }
    trees = (ast.parse(path.read_text("utf-8")) for path in Path(__file__).parents[1].glob("*/test_*.py"))
    assert set(ELSEWHERE.values()) <= {getattr(node, "name", None) for tree in trees for node in tree.body}
