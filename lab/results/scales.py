"""What 0 and 1 are on each task, so that scores can be aggregated over tasks."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from pydash import get

from lab.results.settings import differing
from lab.results.tasks import task_settings
from lab.results.trial import TrialResult
from lab.results.variants import RunEntry

References = Mapping[str, Sequence[float]]

# A uniformly random policy's mean over 100 episodes (benchmarks/random_scores.py), and Gymnasium's reward_threshold.
_GYMNASIUM = {
    "CartPole-v1": (23.68, 475),
    "Acrobot-v1": (-497.1, -100),
    "MountainCar-v0": (-200, -110),
    "MountainCarContinuous-v0": (-33.25, 90),
    "FrozenLake-v1": (0.01, 0.7),
    "Taxi-v4": (-777.5, 8),
    "LunarLander-v3": (-192, 200),
    "LunarLanderContinuous-v3": (-212.7, 200),
    "BipedalWalker-v3": (-102.8, 300),
}
_D4RL = {
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "Ant": (-325.6, 3879.7),
}
_ATARI = """
    Alien 227.8 7127.7  Amidar 5.8 1719.5  Assault 222.4 742.0  Asterix 210.0 8503.3  Asteroids 719.1 47388.7
    Atlantis 12850.0 29028.1  BankHeist 14.2 753.1  BattleZone 2360.0 37187.5  BeamRider 363.9 16926.5
    Berzerk 123.7 2630.4  Bowling 23.1 160.7  Boxing 0.1 12.1  Breakout 1.7 30.5  Centipede 2090.9 12017.0
    ChopperCommand 811.0 7387.8  CrazyClimber 10780.5 35829.4  Defender 2874.5 18688.9  DemonAttack 152.1 1971.0
    DoubleDunk -18.6 -16.4  Enduro 0.0 860.5  FishingDerby -91.7 -38.7  Freeway 0.0 29.6  Frostbite 65.2 4334.7
    Gopher 257.6 2412.5  Gravitar 173.0 3351.4  Hero 1027.0 30826.4  IceHockey -11.2 0.9  Jamesbond 29.0 302.8
    Kangaroo 52.0 3035.0  Krull 1598.0 2665.5  KungFuMaster 258.5 22736.3  MontezumaRevenge 0.0 4753.3
    MsPacman 307.3 6951.6  NameThisGame 2292.3 8049.0  Phoenix 761.4 7242.6  Pitfall -229.4 6463.7  Pong -20.7 14.6
    PrivateEye 24.9 69571.3  Qbert 163.9 13455.0  Riverraid 1338.5 17118.0  RoadRunner 11.5 7845.0  Robotank 2.2 11.9
    Seaquest 68.4 42054.7  Skiing -17098.1 -4336.9  Solaris 1236.3 12326.7  SpaceInvaders 148.0 1668.7
    StarGunner 664.0 10250.0  Surround -10.0 6.5  Tennis -23.8 -8.3  TimePilot 3568.0 5229.2  Tutankham 11.4 167.6
    UpNDown 533.4 11693.2  Venture 0.0 1187.5  VideoPinball 16256.9 17667.9  WizardOfWor 563.5 4756.5
    YarsRevenge 3092.9 54576.9  Zaxxon 32.5 9173.3
"""


class Scale(NamedTuple):
    zero: float
    one: float
    source: str
    fixed: bool = True
    """Whether it stays as it is when a run is added."""

    def normalised(self, score: Any) -> Any:
        return (score - self.zero) / (self.one - self.zero or 1.0)


def scale_of(task: str, entries: Sequence[RunEntry], given: References) -> Scale:
    """The user's own, or else a published one if the env is as usual, or else one from the scores of `entries`."""
    first, names = entries[0].trial, (task, *(entry.study_env for entry in entries))
    for references in (given, *(get(entry.run.spec, "meta.reference_scores") or {} for entry in entries)):
        if found := _given(first, references, names):
            return found
    if found := _published(first):
        return found
    scores = sorted(score for entry in entries for score in entry.trial.scores)[:: first.sign]
    random = [entry.trial.random_return for entry in entries if entry.trial.random_return is not None]
    if random and first.sign > 0 and fmean(random) < scores[-1]:
        return Scale(fmean(random), scores[-1], "a random policy, and the best session here", fixed=False)
    return Scale(scores[0], scores[-1], "the worst and the best session here", fixed=False)


def reference_of(trial: TrialResult) -> tuple[float, float] | None:
    """Its task's poor score and its good one, if the user or a paper has said."""
    found = _given(trial, get(trial.spec, "meta.reference_scores") or {}, [trial.record.get("env", "")]) or _published(
        trial
    )
    return found and found[:2]


def _given(trial: TrialResult, references: References, names: Sequence[str]) -> Scale | None:
    name = next((name for name in (*names, trial.env) if name in references), None)
    return None if name is None else Scale(*references[name][:: trial.sign], "meta.reference_scores")  # type: ignore[call-arg,arg-type]


def _published(trial: TrialResult) -> Scale | None:
    changes = set(differing([task_settings(trial.spec), task_settings({"env": {"name": trial.env}})]))
    usual = changes <= {"env.frame_skip", "env.from_pixels", "meta.eval.max_t"}
    known = known_scores(trial.env) if usual and not (trial.wrappers and trial.scored_by == "return") else None
    return known and Scale(*known)


def known_scores(env: str) -> tuple[float, float, str] | None:
    if env in _GYMNASIUM:
        return *_GYMNASIUM[env], "a random policy, and Gymnasium's reward threshold"
    if env == "Pendulum-v1":
        return -1208, -157, "a random policy, and SAC in RL Baselines3 Zoo"
    if (body := re.fullmatch(r"(\w+)-v[45]", env)) and body[1] in _D4RL:
        return *_D4RL[body[1]], "D4RL's random and expert policies (Fu et al. 2020), on v2 of the env"
    game = re.fullmatch(r"(?:ale_py:)?(?:ALE/(\w+)-v5|(\w+)NoFrameskip-v4)", env)
    if game and (found := re.search(rf"\s{game[1] or game[2]} (\S+) (\S+)", _ATARI)):
        return float(found[1]), float(found[2]), "random and human play, as DeepMind's DQN Zoo lists them"
    return None
