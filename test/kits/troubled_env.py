"""CartPole that misbehaves on cue. The cues are in a file, so that a troubled run and a sound one share a spec."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from gymnasium.envs.classic_control import CartPoleEnv


class Troubled(CartPoleEnv):
    """A cue is `{"seed", "call", "count", "do"}`: the env with that seed does it at that count of steps or resets."""

    def __init__(self, cues):
        super().__init__()
        self.file, self.cues, self.counts = Path(cues), [], {"step": 0, "reset": 0}

    def reset(self, *, seed=None, options=None):
        if seed is not None and self.file.exists():
            self.cues = [cue for cue in json.loads(self.file.read_text("utf-8")) if cue["seed"] == seed]
        observation, info = super().reset(seed=seed, options=options)
        return self.trouble("reset", observation, 0.0)[0], info

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return *self.trouble("step", observation, reward), *rest

    def trouble(self, call, observation, reward):
        self.counts[call] += 1
        for cue in self.cues:
            if (cue["call"], cue["count"]) == (call, self.counts[call]):
                spoiled = {
                    "nan_observation": (observation * np.nan, reward),
                    "nan_reward": (observation, np.nan),
                    "huge_reward": (observation, 1e30),
                }
                if cue["do"] in spoiled:
                    return spoiled[cue["do"]]
                getattr(self, cue["do"])()
        return observation, reward

    def raise_error(self):
        raise ValueError("the pole fell off")

    def exit_process(self):
        os._exit(9)

    def be_killed_once(self):
        self.file.unlink(missing_ok=True)
        psutil.Process().kill()

    def call_exit(self):
        sys.exit(3)

    def interrupt(self):
        signal.raise_signal(signal.SIGTERM)

    def chatter(self):
        print("chatter from the env")

    def pause(self):
        """Until the test removes the file."""
        (paused := self.file.with_name("paused")).touch()
        while paused.exists():
            time.sleep(0.01)

    def hold_the_gil(self):
        self.file.with_name("paused").touch()
        sum(range(10**11))

    def pause_in_next_write(self):
        def halfway(descriptor):
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            self.pause()

        os.fsync = halfway

    def die_in_next_write(self):
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)

    def fill_disk(self):
        limit_file_size(500)

    def free_disk(self):
        limit_file_size(None)


def limit_file_size(size):
    """Writes past `size` then fail part of the way, as on a full disk, in this process alone."""
    import resource  # not on Windows

    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard if size is None else size, hard))


class Unrepeatable(CartPoleEnv):
    """Starts each episode from the system's entropy."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int.from_bytes(os.urandom(4)), options=options)
