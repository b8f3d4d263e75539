"""Mixed actions, vector envs, array envs and several agents: each learns a known answer, resumes and packs."""

import copy

import numpy as np
import pytest
import torch
from group_kit import RAW, advance, finish, hasty, raw_spec, reports, weights

import lab
from lab.spec.resolve import resolve
from lab.testing import check_isolation, check_probes
from lab.train.checks import check, spaces_of
from lab.train.group import SessionGroup

pytest.importorskip("pettingzoo")
import applied_envs

pytestmark = pytest.mark.filterwarnings("error:meta.compile")
NET = {"hid_layers": [32], "optim_spec": {"name": "Adam", "lr": 0.01}, "lr_scheduler_spec": {"name": "LinearToZero"}}


def env_of(name, frames=3000, num_envs=4, **kwargs):
    name = name if name.startswith("Array") else f"applied_envs:{name}"
    return {"name": name, "num_envs": num_envs, "max_frame": frames, "kwargs": kwargs}


def started(algorithm, env, saved=None, gammas=(0.5,), meta=None, **agent):
    block = hasty(algorithm)
    block |= {"minibatch_size": 32, "time_horizon": 16} if "time_horizon" in block else {}
    block |= {"training_iter": 3} if "training_iter" in block and "Vector" in env["name"] else {}
    meta = {"eval": {"episodes": 20, "frequency": 10**6}} | (meta or {})
    specs = {
        k: resolve(raw_spec(block | {"gamma": gamma}, env, meta, net=NET, **agent)) for k, gamma in enumerate(gammas)
    }
    group = SessionGroup(specs, spaces_of(specs[0]), range(2), compiled=True)
    group.start(saved)
    return group


def final(group, column="return"):
    events = finish(group)
    assert not [session.failure for session in group.sessions if session.failure]
    return [reports(events, "eval", session)[-1].values[column] for session in (0, 1)]


def values_of(group, *observations):
    with torch.no_grad():
        values = group.agent.algorithm.values(torch.tensor([observations] * 2, dtype=torch.float32)).numpy()
    return values * (group.agent.rewards.scale.unit if group.agent.rewards.scale else 1)


@pytest.mark.parametrize("algorithm", ["PPO", "A2C", {"name": "Reinforce", "training_frequency": 16}], ids=str)
def test_a_dict_of_discrete_and_continuous_parts_is_learned_under_its_mask(algorithm):
    assert min(final(started(algorithm, env_of("Guess")))) > 2.75


@pytest.mark.parametrize("name", ["Guess", "ArrayGuess"])
@pytest.mark.parametrize("algorithm", ["DDQN", {"name": "SAC", "fixed_alpha": 0.05}], ids=str)
def test_each_part_of_a_multidiscrete_action_has_a_head(algorithm, name):
    assert final(group := started(algorithm, env_of(name, 2000, kind="parts"))) == [3, 3]
    assert group.envs.pool.setup.kind.__name__ == ("ArrayAdapter" if name == "ArrayGuess" else "SingleAdapter")


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize(
    ("algorithm", "memory"),
    [("PPO", {}), ("DQN", {}), ("DQN", {"name": "PrioritizedReplay", "n_step": 2}), ("SARSA", {})],
    ids=str,
)
def test_a_vector_env_teaches_the_true_values_and_no_reset_step(algorithm, memory, mode):
    env = env_of("StepsVector", 2400, mode=mode, terminates=True) | {"log_info": {"count": "sum", "late.fee": "mean"}}
    env["return_size"] = 2  # so few updates cannot reach the values of the usual size
    group = started(algorithm, env, memory=memory)
    rows = [row.values for row in reports(finish(group), "train") if "return" in row.values]
    assert {(row["return"], row["length"], row["info.count"], row["info.late.fee"]) for row in rows} == {(3, 3, 6, 5)}
    np.testing.assert_allclose(values_of(group, [0], [1], [2]), [[1.75, 1.5, 1]] * 2, atol=0.1)
    one_by_one = (algorithm, mode) == ("SARSA", "NextStep")
    assert group.envs.pool.setup.kind.__name__ == ("SingleAdapter" if one_by_one else "VectorAdapter")
    if algorithm == "DQN":  # the last observation is only ever bootstrapped from
        batch = group.agent.algorithm.memory.sample(group.agent.algorithm.random)
        assert batch.obs.max() == 2 and batch.next_obs.max() == 3


def test_ppo_is_never_given_a_reset_step():
    group, seen = started("PPO", env_of("StepsVector")), []
    algorithm, assess = group.agent.algorithm, group.agent.algorithm.policy_value.assess
    algorithm.policy_value.assess = lambda rollout: seen.append((rollout.steps.obs, assess(rollout))) or seen[-1][1]
    advance(group, 16)
    assert seen[0][0].max() == 3 and seen[0][1].obs.max() == 2


def test_an_id_with_only_a_vector_entry_point_trains_and_resumes_exactly(monkeypatch):
    import gymnasium as gym

    entry = "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"
    monkeypatch.setitem(
        gym.registry, "Many-v0", gym.envs.registration.EnvSpec("Many-v0", None, vector_entry_point=entry)
    )
    group = advance(started("PPO", env := {"name": "Many-v0", "num_envs": 4, "max_frame": 4000}), 300)
    resumed = started("PPO", env, copy.deepcopy(group.state_dict()))
    assert not resumed.envs.inexact and min(final(resumed)) > 40
    assert final(group) and torch.equal(weights(resumed), weights(group))


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_agents_that_come_and_go_share_a_policy(algorithm):
    group = started(algorithm, env_of("Relay") | {"log_info": {"alive": "sum", "own.b": "sum"}})
    row = reports(finish(group), "eval")[-1].values
    assert row == {"return": 2.5, "length": 4, "info.alive": 3, "info.own.b": 2} and group.frame == 3000
    np.testing.assert_allclose(values_of(group, [0, 1], [1, 2], [0, 3]), [[1, 1.5, 1.75]] * 2, atol=0.15)


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_self_play_finds_the_winning_moves(algorithm):
    group = started(algorithm, env_of("Nim", 4000, 8), gammas=(0.99,))
    row = reports(finish(group), "eval")[-1].values
    assert row["info.win"] == 1 - row["info.loss"] > 0.7 and row["return_vs_earlier"] < row["return"]
    sticks = torch.tensor([2, 4, 5, 7])
    frames = torch.cat([torch.ones(4, 2), torch.eye(8)[sticks], torch.ones(4, 2)], 1).expand(2, -1, -1)
    with torch.no_grad():
        assert (group.agent.algorithm.actor(frames).argmax(-1) + 1 == sticks % 3).all()
    assert len({stack.params[0].sum().item() for stack in group.opponents.stacks}) == 5


def test_a_game_that_is_cut_short_ends_on_the_learners_own_turn():
    ring = advance(
        started("DQN", env_of("Nim") | {"max_t": 2, "self_play": {"random_share": 0}}), 30
    ).agent.algorithm.memory.ring
    steps = ring.transitions(ring.latest_rows(29))
    taken = (steps.obs[..., 2:10].argmax(-1) - steps.next_obs[..., 2:10].argmax(-1) - steps.action - 1)[
        steps.truncated & ~steps.terminated
    ]
    assert len(taken) and taken.min() >= 1  # by the opponent


def test_a_vector_env_that_adapts_is_told_the_progress():
    events = finish(started("DQN", env_of("AdaptingVector", 48)))
    assert [reports(events, "train")[2].values["return"], reports(events, "eval")[-1].values["return"]] == [6, 3]


def test_each_key_of_self_play_counts():
    blocks = [{}, {"copies": 1}, {"interval": 16}, {"random_share": 1}]
    groups = [advance(started("PPO", env_of("Nim", 2000) | {"self_play": block}), 100) for block in blocks]
    assert len({weights(group).sum().item() for group in groups}) == len(blocks)


def test_every_copy_in_self_play_is_renewed_when_a_step_spans_several_intervals():
    group = started("PPO", env_of("Nim") | {"self_play": {"copies": 2, "interval": 2}})
    actor = group.agent.algorithm.actor.stack.params
    for frame in (4, 8):
        actor.data += 1
        group.opponents.keep_up(frame)
        assert all(torch.equal(stack.params, actor) for stack in group.opponents.stacks)


KINDS = {
    "dict": ("PPO", env_of("Guess", 400)),
    "parts": ("SAC", env_of("ArrayGuess", 400, kind="parts")),
    "array": ("DQN", env_of("ArraySteps", 400, pay=2) | {"log_info": {"count": "mean"}}),
    "one copy of a vector env": ("DQN", env_of("StepsVector", 400) | {"array_env": False}),
    "team": ("PPO", env_of("Relay", 400)),
    "turn-based": ("PPO", env_of("Nim", 400) | {"self_play": {"interval": 40}}),
    "curriculum": ("DQN", env_of("Steps", 400) | {"curriculum": {"level": {"start_val": -1, "end_val": 1}}}),
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_trial_leaves_a_pack_and_goes_on_exactly_as_it_would_alone(kind, overlap):
    meta = {"overlap": overlap, "log_frequency": 400, "eval": {"episodes": 2, "frequency": 400}}
    pack = advance(started(*KINDS[kind], gammas=(0.5, 0.25), meta=meta), 41)
    resumed = started(*KINDS[kind], copy.deepcopy(dict(pack.trial_states())[1]), gammas=(0.25,), meta=meta)
    alone = started(*KINDS[kind], gammas=(0.25,), meta=meta)
    ours, theirs = (
        [event.values | {"wall_t": 0} for event in finish(g) if hasattr(event, "kind")] for g in (resumed, alone)
    )
    assert not resumed.envs.inexact and ours == theirs and torch.equal(weights(resumed), weights(alone))


def test_an_array_env_takes_kwargs_and_gives_truncations_and_info():
    group = started("DQN", env_of("ArraySteps", 40, pay=2) | {"log_info": {"count": "max"}})
    assert reports(finish(group), "eval")[-1].values == {
        "return": 6,
        "length": 3,
        "info.is_success": 1,
        "info.count": 3,
    }
    columns = group.agent.algorithm.memory.ring.columns
    assert group.envs.pool.adapters[0].programs and columns["truncated"].any() and not columns["terminated"].any()


def test_an_array_env_that_lacks_a_logged_key_gives_way_to_the_ordinary_one():
    group = started("DQN", env_of("ArraySteps", 40) | {"log_info": {"level": "last"}})
    assert reports(finish(group), "train")[2].values["info.level"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["DQN", "SAC"])
def test_a_recurrent_net_learns_from_replayed_sequences(algorithm):
    net = {"type": "RecurrentNet", "fc_hid_layers": [16], "rnn_hidden_size": 16}
    agent = {"algorithm": algorithm, "net": net, "memory": {"burn_in": 1, "bptt_steps": 3}}
    check_probes(agent, probes=["memory", "best_action"], frames=3000)
    check_isolation(agent, frames=80)


def test_a_replayed_sequence_gives_what_acting_through_the_episode_gave():
    spec = resolve(
        raw_spec(
            {"name": "DQN", "training_start_step": 999}, {"name": "CartPole-v1", "max_t": 6} | RAW, net="RecurrentNet"
        )
    )
    (group := SessionGroup(spec, spaces_of(spec), range(2))).start()
    agent, actor, acted = group.agent, group.agent.new_actor(1), []
    with torch.no_grad():
        for _ in range(15):
            acted.append(actor.outputs(group.envs.obs, group.envs.first))
            group.step()
        batch = agent.algorithm.memory.read(np.tile(np.arange(14), (2, 1)))
        torch.testing.assert_close(agent.algorithm.actor(batch.obs), torch.cat(acted[:14], 1))
        torch.testing.assert_close(agent.algorithm.actor(batch.next_obs)[:, :5], torch.cat(acted[1:6], 1))


@pytest.mark.parametrize(
    ("algorithm", "env", "message"),
    [
        ("PPO", env_of("Relay", unlike=True), "the observation_space of 'b' is"),
        ("SARSA", env_of("Relay"), "agents come and go"),
        ("DQN", env_of("Guess"), "those of applied_envs:Guess are Dict or Tuple. Try PPO"),
        ("PPO", env_of("Nim") | {"frame_op": "concat"}, "an opponent in self-play remembers nothing"),
        ("PPO", env_of("Steps") | {"self_play": {"copies": 2}}, "env.self_play: .* is no turn-based"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, env, message):
    with pytest.raises(lab.SpecError, match=message):
        check(resolve(raw_spec(algorithm, env)), here=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dict", "parts", "one copy of a vector env", "team", "turn-based"])
def test_each_kind_trains_plays_and_exports(kind, tmp_path, monkeypatch, capsys):
    from lab.cli import main

    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)
    algorithm, env = KINDS[kind]
    run = lab.run(raw_spec(hasty(algorithm), env, {"max_session": 1, "eval": {"episodes": 1}}), data_dir=tmp_path)
    assert (
        run.status == "done"
        and main([str(run.path), "eval", "--episodes", "3"]) == main([str(run.path), "export"]) == 0
    )
    program, policy = torch.export.load(capsys.readouterr().out.splitlines()[-1]).module(), lab.load_policy(run.path)
    observation, info = (game := policy.make_env()).reset(seed=0)
    action = policy.act(observation, action_mask=info.get("action_mask"))
    game.step(action)
    if kind == "dict":
        flag, pick, amount = program(
            torch.tensor([observation["bit"]]), torch.zeros(1, 2), torch.tensor([[1, 1, 1, 1, 0]]) > 0
        )
        assert (flag, pick, amount.item()) == (action["more"][1], action["pick"], pytest.approx(action["more"][0][0]))
        assert applied_envs.Guess().action_space.contains(action)
