import numpy as np
import pytest
import torch
from group_kit import (
    BOX,
    DISCRETE,
    RAW,
    advance,
    assert_close,
    finish,
    gym_envs,
    hasty,
    reports,
    sampler,
    start,
    weights,
)
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from lab import SpecError
from lab.ops.streams import Streams
from lab.spaces.actions import Actions
from lab.spaces.observations import Observations

PIXELS = Box(0, 255, (7, 6, 3), np.uint8)
MIXED = Dict(camera=PIXELS, depth=Box(0, 1, (2, 5, 5)), rest=Tuple([Discrete(3), Box(-1, 1, (2, 2))]))
CONV = {"type": "ConvNet", "conv_hid_layers": [[2, 3]], "fc_hid_layers": [8]}
EVALUATED = {"eval": {"episodes": 2, "frequency": 1000}, "log_frequency": 1000}


def assert_trains(algorithm, env, **agent):
    group = start(hasty(algorithm), {"num_envs": 3, "max_frame": 48} | env, meta=EVALUATED, **agent)
    before, events = weights(group), finish(group)
    assert [(session.status, session.failure) for session in group.sessions] == [("done", None)] * 2
    assert len(reports(events, "eval")) == 1
    assert weights(group).isfinite().all()
    assert (weights(group) != before).any(1).all()
    return group


def seen(space, *observations, net=None, **env):
    """What a net receives for these consecutive observations."""
    agent = start("DQN", sampler(space, **RAW | env), 1, net=net).agent
    layout = agent.spaces.observations
    frames = np.zeros((len(observations), layout.frame_size), layout.dtype)
    for observation, frame in zip(observations, frames, strict=True):
        layout.write(observation, frame)
    return agent.algorithm.actor.reader(torch.from_numpy(frames).view(1, 1, -1))[0][0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "net"),
    [
        (Box(-1, 1, (), np.float64), {}),
        (Box(-5, 5, (2, 3, 2, 2), np.int16), {}),
        (Box(0, 1, (4,), bool), {}),
        (Box(0, 255, (5,), np.uint8), {}),
        (Discrete(4, start=-2), {}),
        (MultiDiscrete([[2, 3], [4, 2]]), {}),
        (MultiBinary([2, 2]), {}),
        (Box(0, 1, (5, 6)), CONV),
        (Box(0, 255, (5, 6), np.uint8), CONV),
        (PIXELS, CONV),
        (MIXED, {}),
        (MIXED, CONV),
        (MIXED, CONV | {"type": "RecurrentNet", "seq_len": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("PPO", {"frame_op": "stack"}), ("TD3", {"actions": BOX, "frame_op": "concat", "normalize_obs": True})],
    ids=["PPO", "TD3"],
)
def test_every_kind_of_observation_trains(space, net, algorithm, env):
    assert_trains(algorithm, sampler(space, **env), net=net)


@pytest.mark.parametrize(
    ("space", "observation", "expected"),
    [
        (Discrete(2, start=10), 11, [0, 1]),
        (MultiDiscrete([2, 3], start=[-1, 5]), np.array([-1, 7]), [1, 0, 0, 0, 1]),
        (MultiBinary(3), np.array([1, 0, 1], np.int8), [1, 0, 1]),
        (
            Dict(a=Tuple([Discrete(2), Box(0, 9, (1, 2))]), b=Box(0, 9, ())),
            {"a": (1, [[3, 4]]), "b": 7},
            [0, 1, 3, 4, 7],
        ),
        (Tuple([Box(0, 1e5, (1,)), Box(0, 255, (1, 2), np.uint8)]), ([70_000.5], [[51, 255]]), [0.2, 1, 70_000.5]),
    ],
)
def test_observations_are_encoded(space, observation, expected):
    assert_close(seen(space, observation), expected, 1e-7)


def test_images_are_turned_channels_first_and_scaled():
    image = np.random.default_rng(0).integers(256, size=PIXELS.shape, dtype=np.uint8)
    assert_close(seen(PIXELS, image), image.transpose(2, 0, 1) / 255)
    assert_close(seen(PIXELS, image, net={"normalize": False}), image.transpose(2, 0, 1))


def test_resizing_averages_areas_and_greying_weighs_colours():
    space = Box(0, 255, (8, 18, 3), np.uint8)
    image = np.random.default_rng(0).integers(256, size=space.shape, dtype=np.uint8)
    blocks = image.repeat(2, 1).reshape(4, 2, 12, 3, 3).mean((1, 3))
    colour, grey = (255 * seen(space, image, image_downsize=[12, 4], grayscale=grey) for grey in (False, True))
    assert np.abs(colour.numpy() - blocks.transpose(2, 0, 1)).max() <= 0.501
    assert np.abs(grey.numpy() - (blocks @ [0.299, 0.587, 0.114])[None]).max() <= 1.5


def test_greying_leaves_frames_that_a_wrapper_stacked():
    assert Observations.of(Box(0, 255, (4, 20, 20), np.uint8), resize=[10, 10], grey=True).parts == ((4, 10, 10),)


def test_frames_are_joined_or_stacked_oldest_first():
    space = Dict(image=Box(0, 255, (1, 1), np.uint8), speed=Box(0, 9, (2,)))
    steps = ({"image": [[0]], "speed": [2, 3]}, {"image": [[255]], "speed": [4, 5]})
    assert seen(space, *steps, frame_op="concat", frame_op_len=2).tolist() == [0, 1, 2, 3, 4, 5]
    assert seen(space, *steps, frame_op="stack", frame_op_len=2).tolist() == [[0, 2, 3], [1, 4, 5]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "algorithms"),
    [
        (Discrete(3, start=-1), ["DQN", "SAC", "PPO"]),
        (MultiDiscrete([[2, 3]], start=[[-4, 1]], dtype=np.int32), ["Reinforce", "PPOSIL"]),
        (MultiBinary([2, 2]), ["A2C"]),
        (Box(np.float32([[0, -2]]), np.float32([[1, 6]])), ["PPO", "SAC", "DDPG"]),
        (Box(0.1, 0.3, (), np.float64), ["PPO", "TD3"]),
        (Box(-3, 4, (2,), np.int64), ["A2C", "CrossQ"]),
        (Box(np.float32([0, -np.inf]), np.inf), ["PPO"]),
    ],
    ids=str,
)
def test_every_kind_of_action_trains_and_stays_inside_its_space(space, algorithms):
    for algorithm in algorithms:
        assert_trains(algorithm, sampler(actions=space))
    received = gym_envs(advance(start("Random", sampler(actions=space)), 30))[0].received
    assert len(np.unique(received, axis=0)) > 2


def test_warm_up_covers_a_shifted_discrete_space():
    assert set(gym_envs(advance(start("SAC", sampler(actions=Discrete(3, start=-1))), 50))[0].received) == {-1, 0, 1}


def test_box_actions_span_their_bounds():
    actions = Actions.of(Box(np.float32([0, -2]), np.float32([1, 6])))
    result = actions.to_env(np.float32([[-1, -1], [0, 0], [0.5, -0.5], [9, -9]]))
    assert (result.tolist(), result.dtype) == ([[0, -2], [0.5, 2], [0.75, 0], [1, -2]], np.float32)


@pytest.mark.parametrize("algorithm", ["SAC", "TD3"])
def test_replay_holds_actions_in_the_critics_unit_from_warm_up_on(algorithm):
    group = advance(start(hasty(algorithm), sampler(actions=Box(10, 30, (2,))), 1), 16)
    stored = group.agent.algorithm.memory.read(np.arange(16)[None]).action[0]
    assert_close(20 + 10 * stored, gym_envs(group)[0].received)


@pytest.mark.parametrize(
    ("algorithm", "env", "message"),
    [
        ("PPO", sampler(spaces.Text(5)), "Text observations are not supported"),
        ("PPO", sampler(Dict(a=spaces.Sequence(Discrete(2)))), "Sequence observations are not supported"),
        ("PPO", sampler(spaces.Graph(BOX, None)), "Graph observations are not supported"),
        ("PPO", sampler(spaces.OneOf([BOX, Discrete(2)])), "OneOf observations are not supported"),
        ("DQN", sampler(actions=Dict(a=BOX)), "DQN takes .* are Dict or Tuple"),
        ("TD3", sampler(actions=Tuple([BOX])), "TD3 takes .* are Dict or Tuple"),
        ("SARSA", sampler(actions=MultiBinary(2)), "SARSA takes Discrete actions, .* are MultiBinary"),
        ("TD3", sampler(), "TD3 takes Box actions, .* are Discrete"),
        ("SAC", sampler(actions=Box(0, np.inf, (1,))), "squashes actions between their bounds"),
    ],
)
def test_other_spaces_are_refused_by_name(algorithm, env, message):
    with pytest.raises(SpecError, match=message):
        start(algorithm, env)


TAXI = {"name": "Taxi-v4", "max_t": 7, "wrappers": ["known_envs:ObeyMask"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm", [*DISCRETE, *({"name": "DQN", "action_policy": name} for name in ("boltzmann", "ez_greedy"))], ids=str
)
def test_no_forbidden_action_is_taken_in_training_or_evaluation(algorithm):
    assert_trains(algorithm, TAXI, net={"hid_layers": [8]})


def test_random_actions_obey_the_mask_unless_it_is_turned_off():
    advance(start("Random", TAXI), 30)
    with pytest.raises(AssertionError, match="a forbidden action"):
        advance(start("Random", TAXI | {"action_mask": False}), 30)


def test_a_forbidden_action_is_never_bootstrapped_from():
    algorithm = advance(start("VanillaDQN", TAXI, 1), 1).agent.algorithm
    output = algorithm.actor.models(0)[0].output
    with torch.no_grad():
        output.weight.zero_()
        output.bias.copy_(torch.tensor([1.0, 1, 1, 1, 1, 50]))  # no drop-off is allowed before a pick-up
    batch = algorithm.memory.sample(Streams([0]))
    assert_close(algorithm.train(batch)["td_error"], (batch.reward + 0.99 - 1).abs())
