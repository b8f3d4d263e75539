"""Installs the lab into a virtual environment, and runs its demo or its checks there. It needs only Python."""

import argparse
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTEST = "-m pytest -n auto --maxprocesses 4 --dist loadfile"
PORTABLE = ["-m", "not slow or everywhere"]
"""The other slow tests fork, signal and limit processes as only Linux can."""
TASKS: dict[str, list[list[str]]] = {
    "install": [],
    "demo": [["run_lab.py", "demo", "train"]],
    "test": [[*PYTEST.split(), "--no-loadscope-reorder", *PORTABLE * (sys.platform != "linux")]],
    "quick": [[*PYTEST.split(), "-m", "not slow"]],
    "lint": [["-m", "ruff", "check", "."], ["-m", "ruff", "format", "--check", "."], ["-m", "mypy"]],
    "site": [["-m", "mkdocs", "serve"]],
}
"""The arguments of each Python command that a task runs."""


def would_fetch_cuda_in_vain(python: str) -> bool:
    """torch's usual build for Linux needs gigabytes of CUDA. A source that pip has been given decides for itself."""
    aloud = os.environ | {"PIP_QUIET": "0"}
    settings = subprocess.run([python, "-m", "pip", "config", "list"], capture_output=True, env=aloud).stdout
    has_own_source = b"index-url" in settings or b"find-links" in settings
    return sys.platform == "linux" and not shutil.which("nvidia-smi") and not has_own_source


def install(folder: Path, extras: list[str]) -> str:
    """Returns the environment's Python. It does nothing if the same was installed there since the last change."""
    python = str(folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    stamp = folder / f".installed-{'-'.join(extras)}"
    changed = max((ROOT / name).stat().st_mtime for name in ("pyproject.toml", "setup.py", "constraints.txt"))
    if stamp.exists() and stamp.stat().st_mtime >= changed:
        return python
    if not Path(python).exists():
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    pip, pinned = [python, "-m", "pip", "install", "--no-compile"], ["-c", "constraints.txt"]
    if would_fetch_cuda_in_vain(python):
        subprocess.run([*pip, "uv"], check=True)  # it knows where torch keeps its build for the CPU
        uv = [python, "-m", "uv", "pip", "install", "--python", python, "--torch-backend", "cpu"]
        subprocess.run([*uv, *pinned, "torch"], cwd=ROOT)
    subprocess.run([*pip, *pinned, "-e", f".[{','.join(['test', 'lint', *extras])}]"], cwd=ROOT, check=True)
    stamp.touch()
    return python


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--extras", default="", help="optional dependencies, such as box2d,mujoco")
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv", help="the environment's folder (default: .venv)")
    arguments = parser.parse_args()
    if not (3, 11) <= sys.version_info[:2] < (3, 15):
        parser.error(f"Python 3.11 to 3.14 is needed, and this is {sys.version.split()[0]}.")
    try:
        python = install(arguments.venv.absolute(), sorted(filter(None, arguments.extras.split(","))))
        for command in TASKS[arguments.task]:
            subprocess.run([python, *command], cwd=ROOT, check=True)
    except subprocess.CalledProcessError as error:
        return error.returncode
    return 0


if __name__ == "__main__":
    sys.exit(main())
