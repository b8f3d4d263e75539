"""The study block: the spec that each cell gets, and what is refused."""

import json

import pytest

import lab
from lab.spec.load import load_spec, spec_from_dict
from lab.spec.study import study_cells

LR = "agent.net.optim_spec.lr"


def raw(variants, envs=("CartPole-v1",), meta=None, search=None, **study):
    block = {"variants": variants, "envs": envs if isinstance(envs, dict) else list(envs), **study}
    return {"agent": {"algorithm": {"name": "PPO", "gamma": 0.9}}, "meta": meta or {}, "search": search, "study": block}


@pytest.mark.parametrize("filled_in", [False, True])
def test_a_cell_gets_the_spec_that_one_would_write_for_it_alone(filled_in):
    variants = {"PPO": None, "DQN": {"agent": {"algorithm": {"name": "DQN"}}, LR: 0.5}}
    envs = {"CartPole-v1": {}, "long": {"env.name": "Acrobot-v1", "env.max_frame": 5e5, "env.num_envs": 8, LR: 0.1}}
    spec = spec_from_dict(raw(variants, envs))
    spec = spec_from_dict(spec.to_dict()) if filled_in else spec
    cells = study_cells(spec)
    assert [(cell.variant, cell.env) for cell in cells] == [(v, e) for e in envs for v in variants]
    for cell, algorithm, rate in ((cells[2], "PPO", 0.1), (cells[3], "DQN", 0.5)):
        agent = {"algorithm": {"name": algorithm, "gamma": 0.9}, "net": {"optim_spec": {"lr": rate}}}
        alone = {"agent": agent, "env": {"name": "Acrobot-v1", "max_frame": 5e5, "num_envs": 8}}
        assert cell.spec.to_dict() == spec_from_dict(alone).to_dict()


def test_an_env_that_a_study_names_is_found_beside_the_spec(tmp_path):
    (tmp_path / "studied_env.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv as Own")
    (tmp_path / "s.json").write_text(json.dumps(raw({"a": {}}, ["CartPole-v1", "studied_env:Own"])))
    assert load_spec(tmp_path / "s.json").meta.imports == [str(tmp_path / "studied_env.py")]


GRID = {f"{LR}__grid_search": [0.1, 0.2]}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (raw({}) | {"study": None, "env": {"name": "CartPole-v1"}}, "nothing to study"),
        (raw({"a": 3}), "study.variants.a: should be a block of overrides"),
        (raw({"a": {}}, variant={}), "study.variant: unknown key"),
        (raw({"a": {"gamma": 1}}), "study.variants.a: 'gamma' should be search, or a dotted path"),
        (raw({"a": {"agent.algorithm.gama": 1}}), r"\(a on CartPole-v1\): agent.algorithm.gama.*'gamma'"),
        (raw({"a": {"meta.seed": 1}}), "meta.seed is the same for the whole study"),
        (raw({"a": {}, "b": {"env.max_t": 9}}), r"\(b on CartPole-v1\): env.max_t: changes the task"),
        (raw({"a": {"agent.algorithm.name": "TD3"}}), r"\(a on CartPole-v1\).*TD3 takes Box"),
        (raw({"a": {}}, ["CartPole-v1", "CartPol-v1"]), r"\(a on CartPol-v1\): env.name"),
        (raw({"a": {}}, meta={"reference_scores": {"CartPole": [0, 1]}}), "is no env of the study"),
        (raw({"a": {}, "b": {"search": {f"{LR}__choice": [0.1]}}}, search=GRID), r"unequal .* \(a 2 and b 1\)"),
        (raw({"a": {}}, search=GRID, meta={"search_time_budget": 9}), "unequal tuning"),
        (raw({"a": {}}, search=GRID, meta={"search_sampler": "tpe"}, tuning="once"), "needs the random sampler"),
    ],
)
def test_a_study_that_cannot_run_or_would_be_unfair_is_refused_before_anything_is_written(spec, message, tmp_path):
    with pytest.raises(lab.SpecError, match=message):
        lab.run(spec, "study", tmp_path)
    assert not list(tmp_path.iterdir())
