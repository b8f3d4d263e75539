"""The functions that `import lab` offers."""

import logging
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, Unpack, cast

from lab.core.waiting import importing
from lab.search.own_ray import loading_ray
from lab.store.files import reachable

if TYPE_CHECKING:
    import pandas as pd

    from lab.policy.modes import Used
    from lab.policy.policy import Policy
    from lab.report.run import Run
    from lab.train.events import Callback

AnyPath = str | PathLike[str]
AnySpec = AnyPath | Mapping[str, Any]
AnyRun: TypeAlias = "AnyPath | Run"
AnyPolicy: TypeAlias = "AnyRun | Policy"
Overrides = Mapping[str, Any] | None
Which = Literal["best", "last"]


class PolicyChoice(TypedDict, total=False):
    """Which of a run's policies to use, as on the command line, and changes to its env."""

    trial: int | None
    session: int | Literal["all"] | None
    which: Which
    overrides: Overrides


def load_spec(path: AnySpec, name: str | None = None, overrides: Overrides = None) -> dict[str, Any]:
    """One spec of a file or a dict, a shipped spec or Auto's for an env, with every default filled in.

    `overrides` maps dotted spec paths, or the names of `${variables}`, to values. Raises `SpecError`.
    """
    with importing():
        from lab.spec import load
        from lab.spec.study import study_cells
        from lab.train.checks import check, completed
        from lab.train.console import logging_to_stderr

    spec = completed(given := load.load_spec(path, name, overrides))
    check(study_cells(spec)[0].spec if spec.study else spec, depth="reset")
    if spec.choices and not spec.study:
        with logging_to_stderr():
            logging.getLogger("lab").info("%s", spec.explanation)
    return dict(_with_names(spec.to_dict(), {name: name for name in given.names}))


def _with_names(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_names(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_names(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value


def check(spec: AnySpec, name: str | None = None, overrides: Overrides = None) -> str:
    """The `check` mode: builds all, plays an episode and rehearses an update. Returns its verdict, or raises."""
    with importing():
        from lab.experiment.checking import verdict
        from lab.spec import load

    return verdict(load.load_spec(spec, name, overrides))


def run(
    spec: AnySpec,
    mode: Literal["dev", "train", "search", "study"] = "train",
    data_dir: AnyPath | None = None,
    *,
    callback: "Callback | None" = None,
    ray_address: str | None = None,
    run_dir: AnyPath | None = None,
) -> "Run":
    """Runs one spec into a new folder under `data_dir`, or ./data. If sessions fail, `status` and `errors` say so.

    `callback` receives each `Report`, and stops that trial by returning False. `run_dir` fixes the folder, within
    `data_dir` if that is given, and resumes it if it holds this run.
    """
    with loading_ray(mode, ray_address):
        with importing():
            from lab.experiment.run import start_run
            from lab.spec import load

        return _opened(start_run(load.load_spec(spec), mode, data_dir, callback, ray_address, run_dir))


def resume(
    path: AnyRun,
    overrides: Mapping[str, Any] | None = None,
    *,
    callback: "Callback | None" = None,
    ray_address: str | None = None,
    edited_code: bool = False,
    trial: int | None = None,
) -> "Run":
    """Continues a run or a search from its checkpoints. A larger `env.max_frame` in `overrides` extends a run.

    It runs the code that the run began with, unless `edited_code` asks for your files and classes as they are now.
    With a `trial` of a search, that one goes on as a new run.
    """
    with importing():
        from lab.experiment.run import resume_run

    folder = _path(path) if trial is None else _path(path) / f"t{trial}"
    return _opened(resume_run(folder, overrides, callback, ray_address, edited_code=edited_code))


def stop(run: AnyRun) -> bool:
    """Makes a live run checkpoint and end, and waits for that. Says whether it was live."""
    from lab.store import housekeeping

    return housekeeping.stop(_path(run))


def clean(run: AnyRun, *, dry_run: bool = False) -> int:
    """Removes the checkpoints of a finished run, and returns their size in bytes. Raises `SpecError` for any other."""
    from lab.store.housekeeping import needless, remove, size_of

    size = sum(map(size_of, folders := needless(_path(run))))
    if not dry_run:
        remove(_path(run), folders)
    return size


def write_report(run: AnyRun, *, labels: Mapping[str, str] | None = None, math: bool = False) -> Path:
    """The `report` mode. `labels` renames a study's variants, and orders them. Returns the path of report.html."""
    with importing():
        from lab.report import report

    return report.write_report(_path(run), labels=labels, math=math)


def load_policy(
    path: AnyRun, trial: int | None = None, session: int | None = None, which: Which = "best", *, env: Any = None
) -> "Policy":
    """A saved policy, from a run folder or a policy file. None picks the best trial, and its best session.

    A `.zip` of Stable-Baselines3 needs the `env` that it was trained on.
    """
    with importing():
        from lab.policy.choosing import find_policy, read_policy
        from lab.policy.policy import Policy

    return Policy(read_policy(find_policy(_path(path), trial, session, which), env))


def evaluate(run: AnyPolicy, episodes: int | None = None, **choice: Unpack[PolicyChoice]) -> "pd.DataFrame":
    """The `eval` mode. It has a row for each episode: `session`, `return`, `length` and each `info.<key>`."""
    import pandas as pd

    table = pd.DataFrame(_use("eval", run, episodes=episodes, **choice).episodes)
    return table.fillna({"info.is_success": 0.0})


def enjoy(
    run: AnyPolicy,
    episodes: int | None = None,
    format: str | None = None,
    *,
    seed: int | None = None,
    **choice: Unpack[PolicyChoice],
) -> Path:
    """The `enjoy` mode. Returns the path of the video, or else of the episodes' scores."""
    return _use("enjoy", run, episodes=episodes, format=format, seed=seed, **choice).path


def record(
    run: AnyPolicy,
    episodes: int | None = None,
    format: str | None = None,
    *,
    baseline: str | None = None,
    **choice: Unpack[PolicyChoice],
) -> Path:
    """The `record` mode, of a policy or of a `baseline`. Returns the path of the dataset."""
    if baseline is None:
        return _use("record", run, episodes=episodes, format=format, **choice).path
    from lab.policy.modes import record_rule

    source = run if isinstance(run, Mapping) else _path(cast(AnyPath, run))
    return record_rule(source, baseline, episodes, format, choice.get("overrides"), Path("data"))


def export(run: AnyPolicy, format: str | None = None, **choice: Unpack[PolicyChoice]) -> Path:
    """The `export` mode. Returns the path of the program."""
    return _use("export", run, format=format, **choice).path


def list_components() -> "pd.DataFrame":
    """The `list` mode. It has a row for each thing that a spec can name: `kind`, `name`, `doc` and `options`."""
    with importing():
        import pandas as pd

        from lab.spec.publish import catalog

    entries = ((kind, entry) for kind, own in catalog().items() for entry in own)
    rows = [(kind, x.names[0], x.doc, {one.key: one.default for one in x.options}) for kind, x in entries]
    return pd.DataFrame(rows, columns=["kind", "name", "doc", "options"])


def _use(mode: str, run: AnyPolicy, **options: Any) -> "Used":
    with importing():
        from lab.policy.modes import use_policies
        from lab.policy.policy import Policy

    return use_policies(mode, run.saved if isinstance(run, Policy) else _path(run), **options)


def _path(run: AnyRun) -> Path:
    return reachable(getattr(run, "path", run))  # type: ignore[arg-type]


def _opened(path: Path) -> "Run":
    from lab.report.run import load_run

    return load_run(path)
