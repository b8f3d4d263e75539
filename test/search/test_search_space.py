"""The search block: what it refuses, and what is drawn from it."""

import math
import statistics
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

import lab
from lab.search.sampling import Sampler, random_values
from lab.spec.load import spec_from_dict
from lab.spec.search_space import parse_search

GAMMA, LR = "agent.algorithm.gamma", "agent.net.optim_spec.lr"


def raw(search, **meta):
    return {"agent": {"algorithm": {"name": "PPO"}}, "env": {"name": "CartPole-v1"}, "meta": meta, "search": search}


def space_of(search, **meta):
    return parse_search(spec_from_dict(raw(search, **meta)))


def draws(suffix, arguments, seed=0):
    space = space_of({f"env.kwargs.x__{suffix}": arguments})
    return [random_values(space, seed, trial)["env.kwargs.x"] for trial in range(2000)]


@pytest.mark.parametrize(
    ("suffix", "arguments", "values"),
    [
        ("randint", [2, 5], [2, 3, 4]),
        ("qrandint", [1, 9, 3], [3, 6, 9]),
        ("quniform", [0.1, 0.3, 0.1], [0.1, 0.2, 0.3]),
        ("choice", [1, "a", None], [1, "a", None]),
    ],
)
def test_discrete_draws_are_even_and_of_the_right_type(suffix, arguments, values):
    counts = Counter(map(repr, draws(suffix, arguments)))
    assert counts == pytest.approx(dict.fromkeys(map(repr, values), 2000 / 3), rel=0.1)


@pytest.mark.parametrize(
    ("suffix", "arguments", "low", "median", "high", "step"),
    [
        ("uniform", [2, 4], 2, 3, 4, None),
        ("loguniform", ["1e-4", 1], 1e-4, 1e-2, 1, None),
        ("lograndint", [10, 1000], 10, 100, 999, 1),
        ("qloguniform", [1, 100, 0.5], 1, 9, 100, 0.5),
        ("qlograndint", [16, 1024, 8], 16, 112, 1024, 8),
    ],
)
def test_ranges_keep_their_bounds_scale_and_step(suffix, arguments, low, median, high, step):
    values = draws(suffix, arguments)
    assert low <= min(values) < low * 1.1 and high * 0.9 < max(values) <= high
    assert statistics.median(values) == pytest.approx(median, rel=0.25)
    assert step is None or all(value % step == 0 for value in values)


@pytest.mark.parametrize(("suffix", "arguments"), [("normal", [10, 2]), ("randn", [10, 2]), ("qrandn", [10, 2, 0.5])])
def test_normal_draws_have_their_mean_and_spread(suffix, arguments):
    values = draws(suffix, arguments)
    assert (statistics.mean(values), statistics.stdev(values)) == pytest.approx((10, 2), abs=0.15)
    assert all(value % 0.5 == 0 for value in values) == (suffix == "qrandn")


def test_draws_follow_the_seed():
    assert draws("uniform", [0, 1], seed=3) == draws("uniform", [0, 1], seed=3) != draws("uniform", [0, 1], seed=4)


def test_nested_and_dotted_keys_make_a_grid_that_is_repeated_for_each_draw():
    block = {"agent": {"net": {"hid_layers__grid_search": [[8], [8, 8]]}}, f"{GAMMA}__grid_search": [0.5, 0.9]}
    space = space_of(block, max_trial=2)
    points = [list(random_values(space, 0, trial).values()) for trial in range(space.trials)]
    assert points == 2 * [[[8], 0.5], [[8], 0.9], [[8, 8], 0.5], [[8, 8], 0.9]]


def test_a_value_that_is_valid_only_beside_another_searched_value_is_accepted():
    block = {"env.frame_op_len__choice": [2, 3], "env.frame_op__choice": ["stack"], "meta.max_session__choice": [1, 2]}
    assert len(space_of(block).dimensions) == 3


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"agent": {"net": {}}}, "nothing to search"),
        ({"agent.algorithm.gama__uniform": [0.5, 0.9]}, "Did you mean 'gamma'"),
        ({f"{GAMMA}__uniform": [0.5, 1.5]}, "gamma: cannot be 1.5"),
        ({f"{GAMMA}__choice": [0.5, -1]}, "gamma: cannot be -1"),
        ({"env.num_envs__uniform": [1, 8]}, "num_envs: cannot be"),
        ({f"{GAMMA}_choice": [0.5]}, "gamma__choice"),
        ({f"{GAMMA}__unifrom": [0.5, 0.9]}, "Did you mean 'uniform'"),
        ({f"{GAMMA}__uniform": [0.9, 0.5]}, "low should be below"),
        ({f"{GAMMA}__uniform": [0.5, True]}, r"\[low, high\]"),
        ({f"{GAMMA}__quniform": [0.5, 0.9]}, r"\[low, high, step\]"),
        ({f"{GAMMA}__quniform": [0.5, 0.9, 2]}, "no multiple"),
        ({f"{GAMMA}__randn": [0.5, 0]}, "std"),
        ({f"{GAMMA}__choice": []}, "one or more"),
        ({f"{LR}__loguniform": [0, 1]}, "above 0"),
        ({"env.num_envs__randint": [1, 2.5]}, "whole numbers"),
        ({"name__choice": ["a"]}, "inside agent, env or meta"),
        ({"meta.max_trial__choice": [1]}, "same for every trial"),
        ({f"{GAMMA}__choice": [0.5], f"{GAMMA}__uniform": [0.5, 0.9]}, "overlaps"),
        ({f"env.kwargs.{key}__grid_search": list(range(100)) for key in "abc"}, "1,000,000 trials.*100,000"),
    ],
)
def test_a_bad_block_is_refused_before_anything_is_written(block, message, tmp_path):
    with pytest.raises(lab.SpecError, match=message):
        lab.run(raw(block), "search", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_preparing_a_search_does_not_load_ray():
    code = "import sys, lab.experiment.run, lab.experiment.search, lab.search.placement; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=lab.__path__[0] + "/..").returncode == 0


def test_samplers_resume_and_tpe_moves_towards_good_scores_and_away_from_failures():
    space = space_of({f"{LR}__loguniform": [1e-6, 1], "agent.net.hid_layers__choice": [[8], [16]]})

    def result(values):
        score = -abs(math.log10(values[LR]) + 4)
        sound = values["agent.net.hid_layers"] == [8]
        return SimpleNamespace(
            searched=values,
            scored=sound,
            finished=True,
            merit=score,
            mean_return=0,
            unwrapped=False,
            excess=0,
        )

    def drawn(sampler, recorded=(), count=60):
        spec, results = spec_from_dict(raw({}, search_sampler=sampler)), []
        sampler = Sampler(space, spec)
        for draw in range(count):
            results.append(result(sampler.ask(draw, recorded[draw].searched if draw < len(recorded) else None)))
            sampler.tell(draw, results[-1])
        return results

    results = drawn("tpe")
    assert results[0].searched == random_values(space, 0, 0)
    assert drawn("tpe", results[:20], 30) == results[:30]
    for other in ("QMCSampler", {"name": "nsgaii", "population_size": 4}):
        assert drawn(other, (own := drawn(other, count=12))[:7], 12) == own != results[:12]
    # Random draws miss by a median of 1.5, and half of them fail.
    assert statistics.median(-late.merit for late in results[30:]) < 0.75
    assert sum(late.scored for late in results[30:]) > 20


@pytest.mark.parametrize(
    ("meta", "message"),
    [
        ({"search_sampler": "tep"}, "search_sampler.*TPE"),
        ({"search_sampler": {"name": "tpe", "multivariat": True}}, "search_sampler.*multivariat"),
        ({"search_sampler": "grid"}, "GridSampler cannot be used"),
        ({"search_scheduler": "pbt", "max_trial": 1}, "max_trial.*population"),
        ({"search_scheduler": {"name": "pbt", "interval": 1e5}}, "interval.*less than env.max_frame"),
        ({"search_scheduler": "pbt", "stop_at_return": 9}, "stop_at_return: does not go with pbt"),
        ({"search_scheduler": "pbt"}, "search.env.num_envs: pbt changes values"),
    ],
)
def test_a_sampler_or_scheduler_that_cannot_work_is_refused(meta, message, tmp_path):
    block = {f"{GAMMA}__uniform": [0.5, 0.9], "env.num_envs__choice": [1, 2]}
    with pytest.raises(lab.SpecError, match=message):
        lab.run(raw(block, **{"max_trial": 4} | meta), "search", tmp_path)
    assert not list(tmp_path.iterdir())


def test_derived_defaults_follow_a_searched_key_and_written_values_stay():
    block = {"env.num_envs__choice": [8], "env.max_frame__choice": [5000], "agent.net.hid_layers[0]__choice": [5]}
    values = {"env.num_envs": 8, "env.max_frame": 5000, "agent.net.hid_layers[0]": 5, LR: 0.1}
    written = spec_from_dict(raw(block), {"agent.critic_net.hid_layers": [3]})
    for spec in (written, spec_from_dict(written.to_dict())):
        trial = parse_search(spec).applied(spec, values)
        assert (trial.algorithm.options.time_horizon, trial.meta.log_frequency) == (128, 50)
        assert (trial.net.get("hid_layers")[0], trial.critic_net.added.optim_spec.lr) == (5, 0.1)
    pinned = spec_from_dict(raw(block), {"agent.algorithm.time_horizon": 1024})
    assert parse_search(pinned).applied(pinned, values).algorithm.options.time_horizon == 1024
