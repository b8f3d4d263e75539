"""The functions that `import lab` offers."""

import logging
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lab.core.waiting import importing
from lab.search.own_ray import loading_ray

if TYPE_CHECKING:
    from lab.policy.policy import Policy
    from lab.report.run import Run
    from lab.train.events import Callback

AnyPath = str | PathLike[str]


def load_spec(path: AnyPath, name: str | None = None, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """One spec of a file, a shipped spec or Auto's for an env, with every default filled in. Raises `SpecError`.

    `overrides` maps dotted spec paths, or the names of `${variables}`, to values.
    """
    with importing():
        from lab.spec import load
        from lab.spec.study import study_cells
        from lab.train.checks import check, completed
        from lab.train.console import logging_to_stderr

    spec = completed(load.load_spec(path, name, overrides))
    check(study_cells(spec)[0].spec if spec.study else spec, depth="reset")
    if spec.choices and not spec.study:
        with logging_to_stderr():
            logging.getLogger("lab").info("%s", spec.explanation)
    return spec.to_dict()


def run(
    spec: Mapping[str, Any],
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
            from lab.spec.load import spec_from_dict

        return _opened(start_run(spec_from_dict(spec), mode, data_dir, callback, ray_address, run_dir))


def resume(
    path: AnyPath,
    overrides: Mapping[str, Any] | None = None,
    *,
    callback: "Callback | None" = None,
    ray_address: str | None = None,
    edited_code: bool = False,
) -> "Run":
    """Continues a run or a search from its checkpoints. A larger `env.max_frame` in `overrides` extends a run.

    It runs the code that the run began with, unless `edited_code` asks for your files and classes as they are now.
    """
    with importing():
        from lab.experiment.run import resume_run

    return _opened(resume_run(Path(path), overrides, callback, ray_address, edited_code=edited_code))


def load_policy(
    path: AnyPath, trial: int | None = None, session: int | None = None, which: Literal["best", "last"] = "best"
) -> "Policy":
    """A saved policy, from a run folder or a policy file. None picks the best trial, and its best session."""
    with importing():
        from lab.policy.choosing import find_policy, read_policy
        from lab.policy.policy import Policy

    return Policy(read_policy(find_policy(Path(path), trial, session, which)))


def _opened(path: Path) -> "Run":
    from lab.report.run import load_run

    return load_run(path)
