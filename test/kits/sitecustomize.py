"""Ray's processes and spawned workers inherit this folder's place on the path, and so what the tests put here."""

import os
import sys
import time
from pathlib import Path

command = " ".join(sys.orig_argv)
if "lab.search.tuner" in command or "monitor.py" in command:
    import ray_guard

    ray_guard.guards.append(True)

if "lab.search.tuner" in command and (mishaps := sorted(Path(os.environ.get("RAY_MISHAPS", __file__)).glob("*"))):
    mishaps[0].unlink()  # each file in that folder spoils one start
    time.sleep(600 * (mishaps[0].suffix == ".hang"))
    os._exit(1)

is_worker = "default_worker.py" in command and "setup_worker.py" not in command  # which only goes on to run that
if "PRETEND_GPU_BYTES" in os.environ and (is_worker or "spawn_main" in command):
    import pretend_gpu

    pretend_gpu.install()
