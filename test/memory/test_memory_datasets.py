"""Demonstrations in the forms that people record them in. Each must give the steps that were played."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from lab.core.errors import SpecError
from lab.memory.datasets import read_dataset
from lab.spaces.actions import Actions
from lab.spaces.observations import Observations
from lab.spaces.spaces import Spaces

SIZE, LENGTHS, TERMINATES = 11, [4, 6, 3, 6], [True, False, True, False]
random = np.random.default_rng(0)
SEEN = [np.float32(random.normal(size=(n + 1, SIZE)).cumsum(0)) for n in LENGTHS]
EPISODE = np.repeat(np.arange(4), LENGTHS)
STEP = np.concatenate([np.arange(n) for n in LENGTHS])
LAST = np.append(np.diff(EPISODE) > 0, True)
OBS, NEXT = (np.concatenate([seen[part] for seen in SEEN]) for part in (slice(-1), slice(1, None)))
ACTIONS, REWARDS = np.float32(random.uniform(-1, 1, (len(OBS), 2))), np.arange(len(OBS)) / 4
TERMINATED = LAST & np.repeat(TERMINATES, LENGTHS)
TRUNCATED = LAST & ~TERMINATED
D4RL = {"observations": OBS, "actions": ACTIONS, "rewards": REWARDS, "terminals": TERMINATED, "timeouts": TRUNCATED}
WHOLE = D4RL | {"next_observations": NEXT}


def spaces_for(observations=None, actions=None):
    actions = Box(-1, 1, (2,)) if actions is None else actions
    return Spaces(Observations.of(Box(-99, 99, (SIZE,)) if observations is None else observations), Actions.of(actions))


@pytest.fixture
def read(tmp_path):
    def read(data, name="demos.csv", spaces=None, rewarded=True, **how):
        path = tmp_path / ("demos.npz" if isinstance(data, dict) else name)
        if isinstance(data, dict):
            np.savez(path, **{key: values for key, values in data.items() if values is not None})
        elif isinstance(data, pd.DataFrame):
            data.to_parquet(path) if name.endswith("parquet") else data.to_csv(path)
        else:
            path.write_bytes(data.encode() if isinstance(data, str) else data)
        return read_dataset(str(path), spaces or spaces_for(), rewarded, **how)

    return read


def assert_played(steps, whole=True):
    """Without their final observations, episodes that were cut short lose their last step."""
    kept = np.ones_like(LAST) if whole else ~TRUNCATED
    truncated = TRUNCATED if whole else np.roll(TRUNCATED, -1)
    wanted = (OBS, ACTIONS, REWARDS, TERMINATED, truncated, NEXT, STEP == 0)
    if not whole:
        wanted = (*wanted[:5], np.where(TERMINATED[:, None], OBS, NEXT), wanted[6])
    for name, found, values in zip(steps._fields, steps, wanted, strict=True):
        np.testing.assert_array_equal(found, values[kept], err_msg=name)


def padded(values, fill=0.0):
    episodes = values if isinstance(values, list) else [values[n == EPISODE] for n in range(4)]
    most, how = max(map(len, episodes)), {"mode": "edge"} if fill == "edge" else {"constant_values": fill}
    return np.stack([np.pad(x * 1.0, [(0, most - len(x))] + [(0, 0)] * (x.ndim - 1), **how) for x in episodes])


def by_episode(data, fill=0.0):
    return {name: padded(values, fill) for name, values in data.items()}


def table(obs="obs_{}", action="action_{}", **more):
    columns = {obs.format(i): OBS[:, i] for i in range(SIZE)} | {action.format(i): ACTIONS[:, i] for i in range(2)}
    return pd.DataFrame(columns | {"reward": REWARDS, "terminated": TERMINATED, "truncated": TRUNCATED} | more)


def with_final_rows():
    finals = pd.DataFrame([seen[-1] for seen in SEEN], np.flatnonzero(LAST) + 0.5, [f"obs_{i}" for i in range(SIZE)])
    return pd.concat([table(), finals]).sort_index()


SB3 = {"obs": OBS, "next_obs": NEXT, "acts": ACTIONS, "rews": REWARDS, "dones": LAST, "timeouts": TRUNCATED}
WITH_FINAL_OBSERVATIONS = {
    "whole": WHOLE | {"infos": np.array([{}] * 3), "states": np.zeros(3), "episode": 4},
    "dones beside timeouts": SB3,
    "dones beside terminals": SB3 | {"timeouts": None, "terminals": TERMINATED},
    "a buffer of one env": {name: values[:, None] for name, values in SB3.items()},
    "one more observation in each episode": D4RL | {"observations": np.concatenate(SEEN)},
    "by episode": by_episode(WHOLE),
    **{f"padded with {fill}": by_episode(D4RL | {"observations": SEEN}, fill) for fill in (0.0, np.nan, "edge")},
    "lengths": by_episode(D4RL | {"observations": SEEN}, 7.0) | {"lengths": LENGTHS},
    "a flag for each episode": by_episode({"obs": SEEN, "acts": ACTIONS, "rews": REWARDS}) | {"terminal": TERMINATES},
    "final rows": with_final_rows(),
    "next columns": table(**{f"next_obs_{i}": NEXT[:, i] for i in range(SIZE)}),
}
WITHOUT = {
    "D4RL": D4RL,
    "starts": D4RL | {"timeouts": None, "episode_starts": STEP == 0},
    "by episode": by_episode(D4RL),
    "valid": by_episode(D4RL, 7.0) | {"valid": padded(np.ones(len(OBS)))},
    "columns in text order": table().sort_index(axis=1),
    "brackets": table("Observation[{}]", "Act {}", action_prob=0.5, obs_time=1, note="a, b"),
    "named columns": table().rename(columns={f"obs_{i}": f"obs_{name}" for i, name in enumerate("zyxwvutsrqp")}),
    "an episode column": table(episode=np.array(list("dcba"))[EPISODE]).drop(columns="truncated"),
    "a step column": table(t=STEP).drop(columns="truncated"),
    "episodes in turns": table(episode=EPISODE).iloc[np.argsort(STEP, kind="stable")],
    "steps backwards": table(episode=EPISODE, step=STEP).iloc[np.lexsort([-STEP, EPISODE])],
    "files joined": table(episode=EPISODE % 2, step=STEP).drop(columns="truncated"),
    "envs in turns": table(env=EPISODE // 2).iloc[np.argsort(np.arange(len(OBS)) % 10, kind="stable")],
    "empty for false": table(terminated=np.where(TERMINATED, "TRUE", "")),
}


@pytest.mark.parametrize("form", WITH_FINAL_OBSERVATIONS)
def test_data_with_final_observations_gives_every_step(read, form):
    assert_played(read(WITH_FINAL_OBSERVATIONS[form]))


@pytest.mark.parametrize("form", WITHOUT)
def test_data_without_them_gives_no_step_across_an_episodes_end(read, form):
    assert_played(read(WITHOUT[form]), whole=False)
    np.testing.assert_array_equal(read(WITHOUT[form], rewarded=False).obs, OBS)


def test_imitations_trajectories_end_at_their_indices(read):
    data = {"obs": np.concatenate(SEEN), "acts": ACTIONS, "rews": REWARDS, "terminal": np.ones(4, bool)}
    assert_played(read(data | {"indices": np.cumsum(LENGTHS)[:-1]}, time_limit=lambda: 6))


def test_a_vector_envs_buffer_is_read_along_each_env(read):
    buffer = {name: np.stack([values[:9], values[10:]], 1) for name, values in SB3.items()}
    steps = read(buffer)
    np.testing.assert_array_equal(steps.next_obs, np.delete(NEXT, 9, 0))
    assert np.flatnonzero(steps.first).tolist() == [0, 4, 9, 12]
    with pytest.raises(SpecError, match=r"does not look like padding.*\[step, env"):
        read(buffer | {"next_obs": None})


def test_d4rls_own_file_is_read(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "demos.hdf5", "w") as file:
        file.update(D4RL | {"infos/qpos": OBS, "metadata/algorithm": "SAC"})
    assert_played(read_dataset(str(tmp_path / "demos.hdf5"), spaces_for(), rewarded=True), whole=False)


@pytest.mark.parametrize(
    "rounded",
    [lambda x: x.round(6), lambda x: x.round(1), np.float16, lambda x: x + np.sin(x * 999) / 1e4],
    ids=["6 places", "1 place", "float16", "noise"],
)
def test_rounding_ends_no_episode_and_hides_no_jump(read, rounded):
    for flags in ({}, {"timeouts": None}):
        steps = read(WHOLE | {"next_observations": rounded(NEXT.astype(float))} | flags)
        np.testing.assert_array_equal(steps.first, STEP == 0)


def test_rounding_may_exceed_a_slow_envs_steps(read):
    steps = read(WHOLE | {"observations": OBS / 300, "next_observations": (NEXT / 300).round(2)})
    np.testing.assert_array_equal(steps.first, STEP == 0)


def test_steps_that_were_thinned_out_keep_their_own_outcomes(read):
    steps = read({name: values[::2] for name, values in WHOLE.items()})
    assert steps.first.all() and (steps.next_obs == NEXT[::2]).all()


def test_actions_a_little_out_of_bounds_are_clipped(read):
    np.testing.assert_array_equal(read(WHOLE | {"actions": ACTIONS * 1.4}).action, (ACTIONS * 1.4).clip(-1, 1))


def test_minari_actions_may_have_another_precision_but_no_other_bounds(tmp_path):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    storage = MinariStorage.new(tmp_path / "data", Box(-99, 99, (SIZE,)), Box(-1.1, 1.1, (2,), np.float64))
    storage.update_metadata({"dataset_id": "test/wide-v0", "minari_version": minari.__version__})
    arrays = {"actions": np.float64(ACTIONS), "rewards": REWARDS, "terminations": TERMINATED, "truncations": TRUNCATED}
    storage.update_episodes(
        EpisodeBuffer(observations=SEEN[n], **{name: x[n == EPISODE] for name, x in arrays.items()}) for n in range(4)
    )
    steps = read_dataset(str(tmp_path), spaces_for(actions=Box(-1.1, 1.1, (2,))), rewarded=True)
    np.testing.assert_allclose(steps.action * 1.1, ACTIONS, rtol=1e-6)
    with pytest.raises(SpecError, match="its actions are Box"):
        read_dataset(str(tmp_path), spaces_for(actions=Box(-2, 2, (2,))), rewarded=True)


CLEAN = table().to_csv(index=False)
EUROPEAN = table().to_csv(index=False, sep=";", decimal=",")


@pytest.mark.parametrize(
    "text",
    [
        EUROPEAN,
        EUROPEAN.replace("True", "WAHR").replace("False", "FALSCH").replace("\n", "\r\n").encode("utf-16"),
        table().to_csv(index=False, decimal=","),
        ("Actions, rewards and states: café\n\n" + CLEAN.upper().replace("\n", "\n,,,\n", 3)).encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-8-sig"),
        "# " + CLEAN.replace(",", " "),
        "sep=,\n" + CLEAN.replace(",", ", ").replace("\n", ",\n"),
    ],
    ids=["semicolons", "UTF-16", "quoted commas", "title", "tabs", "savetxt", "trailing commas"],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text):
    assert_played(read(text), whole=False)


@pytest.mark.parametrize("name", ["demos.parquet", "demos.csv"])
def test_cells_may_hold_lists(read, name):
    rows = with_final_rows()
    actions = [None if np.isnan(x).any() else x.tolist() for x in rows.filter(like="action_").to_numpy()]
    lists = rows[["reward", "terminated", "truncated"]].assign(obs=np.concatenate(SEEN).tolist(), action=actions)
    assert_played(read(lists, name))


def test_parts_and_masks_have_columns_of_their_own(read):
    spaces = spaces_for(Dict(goal=Box(-9, 9, (2,)), goal_cell=Discrete(2, start=5)), Discrete(2))
    spaces = replace(spaces, observations=replace(spaces.observations, mask_size=2))
    text = "observation.goal.1,observation.goal.0,observation.goal_cell,action,action_mask_0,action_mask_1\n2,1,6,1,0,1"
    nested = pd.DataFrame({"obs": [{"goal": [1, 2], "goal_cell": 6}], "action": 1, "action_mask": [[False, True]]})
    for data, name in ((text, "demos.csv"), (nested, "demos.parquet")):
        assert read(data, name, spaces, rewarded=False).obs.tolist() == [[1, 2, 0, 1, 0, 1]]


def changed(values, row, value):
    values = values.copy()
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (D4RL | {"actions": changed(ACTIONS, 7, [0, 30])}, r"action 7 is \[0, 30\], and the env's run from \[-1, -1\]"),
        (by_episode(D4RL | {"actions": changed(ACTIONS, 7, 3)}), r"the action in entry \[1, 3\] is \[3, 3\]"),
        (
            D4RL | {"observations": changed(OBS, 5, np.inf)},
            "observations should hold finite numbers, and row 5 has inf",
        ),
        (D4RL | {"observations": np.concatenate(SEEN)[1:]}, r"22 observations for 19 actions in 4 episode\(s\)"),
        (D4RL | {"timeouts": None, "terminals": 0 * LAST}, "marks no episode's end.*Add truncations"),
        (D4RL | {"timeouts": None}, "no end in 9 steps, though the env's episodes stop at 6"),
        (table("sensor_{}"), "no column for observations.*name the 11 columns observations_0 to observations_10"),
        (table().drop(columns="obs_4"), "a column between obs_3 and obs_5 is missing"),
        (CLEAN.replace("obs_4", "obs_3"), "'obs_3' and 'obs_3' name the same thing"),
        (CLEAN.split("\n", 1)[1], "no header with names that the lab knows"),
        ("Title\n\n" + CLEAN.replace(",0.5,", ",n.a.,"), r"in row 6, reward is 'n\.a\.', which is not a number"),
        (CLEAN.replace(",0.5,", ",(0.5),"), r"in row 4, reward is '\(0\.5\)', which is not a number"),
        (CLEAN.replace(",0.5,", ",,"), "rewards should hold finite numbers, and row 4 has no number"),
        (CLEAN.replace(",0.5,", ',"1,500",'), "row 4, reward is '1,500', which has a comma that may mark thousands"),
        (CLEAN.replace(",0.5,", ",0,5,"), "row 4 has more cells than the header"),
        (EUROPEAN.replace(";", ","), "does not fit the header .*line 2.*decimal commas"),
        (EUROPEAN.replace(";0,5;", ";1.500;"), "row 4, reward is '1.500', which has a point"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_refusal_names_the_file_the_place_and_the_cause(read, data, message):
    with pytest.raises(SpecError, match=rf"agent\.demos: .*demos\.(npz|csv): .*{message}"):
        read(data, time_limit=lambda: 6)


def test_stacks_need_the_ends_of_episodes(read):
    data = {"obs": OBS, "acts": ACTIONS}
    assert len(read(data, rewarded=False).obs) == len(OBS)
    np.testing.assert_array_equal(read(data | {"episode": EPISODE}, rewarded=False, stacked=True).first, STEP == 0)
    with pytest.raises(SpecError, match="marks no episode's end"):
        read(data, rewarded=False, stacked=True)


def test_an_observation_outside_its_space_is_named_by_its_row_alone(read):
    data = {"obs": changed(np.zeros(500, int), 321, 9), "acts": np.zeros((500, 2))}
    with pytest.raises(SpecError, match=r"observations is \[9\] in row 321, which is outside its space\.$"):
        read(data, spaces=spaces_for(Discrete(3)), rewarded=False)


@pytest.mark.parametrize("name", ["demos.npz", "demos.parquet"])
def test_damage_anywhere_in_a_file_gives_one_message(tmp_path, name):
    path, messages = tmp_path / name, []
    np.savez_compressed(path, **D4RL) if name.endswith("npz") else table().to_parquet(path)
    sound = path.read_bytes()
    for at in range(0, len(sound), len(sound) // 40):
        path.write_bytes(sound[:at] + b"\xff" * 24 + sound[at + 24 :])
        try:
            read_dataset(str(path), spaces_for(), rewarded=True)
        except SpecError as error:
            messages.append(str(error))
    assert sum("cannot be read" in message for message in messages) > 10
