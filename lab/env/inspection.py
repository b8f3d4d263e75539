"""Tries an env before any work starts: its spaces, its masks, its results and its speed."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from lab.env import arguments, boundary
from lab.env.boundary import EnvFault
from lab.env.carried import GLOBAL_GENERATORS, OwnGlobals
from lab.env.copy import seed_what_reset_may_not
from lab.env.curriculum import follows_progress
from lab.env.info import numbers_in
from lab.env.make import form_of, make_env
from lab.env.team import FirstSeat
from lab.env.vector import reset_mode
from lab.errors import RunError, SpecError, describe_with_place, suggest
from lab.ops.streams import Streams
from lab.spaces.actions import Actions
from lab.spaces.masks import flat_mask, given_mask
from lab.spaces.observations import Observations
from lab.spaces.spaces import Spaces
from lab.spec.env_options import EnvOptions, SelfPlayOptions
from lab.spec.spec import Spec

MOST_STEPS, MOST_SECONDS = 10_000, 20.0
"""How far a thorough inspection follows an episode that does not end."""
LARGE_BOUND = 1e6


@dataclass
class Findings:
    spaces: Spaces
    step_seconds: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Warnings, each of which starts with the key that it concerns."""
    has_gaps: bool = False
    """Whether an agent was seen to leave early, or to join late."""


def spaces_of(spec: Spec) -> Spaces:
    return inspect_env(spec.env, convolutional=spec.convolutional, steps=4).spaces


def inspect_env(
    options: EnvOptions,
    *,
    convolutional: bool = False,
    seed: int = 0,
    steps: int = 0,
    thorough: bool = False,
    keys: Sequence[str] = (),
) -> Findings:
    """Resets one env and takes `steps` random steps, or if `thorough`, plays into its second episode.
    It goes on until it has seen these `keys` of `info`.

    Raises SpecError at a result in the wrong form. What may be one seed's bad luck, an exception in a step or a value
    that is not finite, is left to fail that session, unless `thorough`.
    """
    own_globals = OwnGlobals(GLOBAL_GENERATORS, seed)
    with _refusing(options), own_globals, contextlib.closing(make_env(options)) as env:
        actions, images = Actions.of(env.action_space), (options.image_downsize, options.grayscale, convolutional)
        layout = Observations.of(env.observation_space, *images)
        if (options.image_downsize or options.grayscale) and not layout.pixel_count:
            key = "image_downsize" if options.image_downsize else "grayscale"
            raise SpecError(f"env.{key}: {options.name} has no uint8 images. Remove it, or set env.from_pixels.")
        form, core = form_of(env), cast(Any, env.unwrapped)
        if options.self_play != SelfPlayOptions() and form != "duel":
            raise SpecError(f"env.self_play: {options.name} is no turn-based PettingZoo game. Remove it.")
        idles = form == "team" or (form == "vector" and reset_mode(core.adapted) == AutoresetMode.NEXT_STEP)
        adapts = follows_progress(env, options)
        agents = len(core.names) if form == "team" else 1
        trial = _Tryout(FirstSeat(env) if form == "team" else env, options, Spaces(layout, actions), keys)
        try:
            trial.play(seed, MOST_STEPS if thorough else steps, thorough, whole=form == "team" and steps > 0)
        except EnvFault as fault:
            if thorough or not fault.raised or not trial.began:
                raise
    findings = trial.conclude()
    findings.spaces = replace(
        findings.spaces,
        global_generators=own_globals.drawn_from(seed),
        form=form,
        agents=agents,
        idles=idles,
        adapts=adapts,
    )
    findings.has_gaps = isinstance(trial.env, FirstSeat) and trial.env.has_gaps
    return findings


@contextlib.contextmanager
def _refusing(options: EnvOptions) -> Iterator[None]:
    try:
        yield
    except SpecError:
        raise
    except (Exception, SystemExit) as error:
        cause = error.__cause__ if isinstance(error, EnvFault) else error
        if isinstance(cause, SystemExit):
            raise RunError(f"env.name: {options.name} ended the program: {describe_with_place(cause)}") from None
        if isinstance(error, EnvFault):
            raise SpecError(f"env.{'log_info' if error.field == 'info' else 'name'}: {options.name}: {error}") from None
        key = "env.kwargs" if options.kwargs and isinstance(error, TypeError) else "env.name"
        problem = describe_with_place(error) + arguments.hint_for(arguments.decoded(options.kwargs, "env.kwargs"))
        raise SpecError(f"{key}: {options.name} could not be made: {problem}") from error


class _Tryout:
    def __init__(self, env: gym.Env[Any, Any], options: EnvOptions, spaces: Spaces, keys: Sequence[str]) -> None:
        self.env, self.options, self.findings = env, options, Findings(spaces)
        self.unseen, self.seen_keys = list(keys), set[str]()
        self.layout, self.actions = spaces.observations, spaces.actions
        self.frame: np.ndarray = np.zeros(self.layout.frame_size, self.layout.dtype)
        self.began, self.blank = False, self.layout.pixel_count > 0
        self.mask: np.ndarray | None = None
        self.mask_path: tuple[str | int, ...] = ()
        self.gives_mask, self.mask_problem = env.has_wrapper_attr("action_masks"), ""

    def play(self, seed: int, steps: int, thorough: bool, whole: bool) -> None:
        """With `whole`, at least to the end of an episode."""
        seed_what_reset_may_not(self.env, seed)
        self._see(*boundary.reset(self.env, seed), thorough)
        self.began, random, until, episodes = True, Streams([seed]), time.monotonic() + MOST_SECONDS, 0
        for step in range(MOST_STEPS):
            if (step >= steps and (episodes or not whole) and not self.unseen) or (self.unseen and episodes >= 20):
                break
            outputs = torch.zeros(1, 1, self.actions.size)
            if self.mask is not None:
                outputs[0, 0, self.mask == 0] = -math.inf
            (action,) = self.actions.each(self.actions.to_env(self.actions.uniform(outputs, random).numpy()[0]))
            began = time.perf_counter()
            observation, reward, terminated, truncated, info = boundary.step(self.env, self.actions.nested(action))
            self.findings.step_seconds.append(time.perf_counter() - began)
            if thorough and not math.isfinite(reward):
                raise EnvFault("reward", f"the reward is {reward}. Return a finite number.")
            self._see(observation, info, thorough)
            self.unseen = [key for key in self.unseen if numbers_in(info, key, self.options) is None]
            self.seen_keys.update(map(str, info))
            if episodes and thorough and not self.unseen:
                return
            if terminated or truncated:
                episodes += 1
                self._see(*boundary.reset(self.env, None), thorough)
            elif time.monotonic() > until:
                break
        for key in self.unseen if episodes else ():
            fix = suggest(key, self.seen_keys) if self.seen_keys else "Give it in each episode."
            raise SpecError(
                f"env.log_info.{key}: {self.options.name} did not put it in the info of any step, in {episodes} "
                f"episodes of random play. {fix}"
            )
        if thorough and not episodes:
            self._note(
                "env.max_t",
                f"had not ended an episode after {len(self.findings.step_seconds):,} random steps, so its end was not "
                "checked. If it never ends, set this key.",
            )

    def conclude(self) -> Findings:
        actions, masked = self.actions, self.options.action_mask and self.gives_mask and not self.mask_problem
        if self.mask_problem:
            self._note("env.action_mask", f"gives a mask that cannot be obeyed, since {self.mask_problem}")
        if self.blank and self.findings.step_seconds:
            key = "env.from_pixels" if self.options.from_pixels else "env.name"
            self._note(
                key, "gave only blank pictures. Check that it can draw here, and SDL_VIDEODRIVER if that is set."
            )
        if (
            actions.bounded
            and (bound := max(map(abs, actions.low + actions.high))) >= LARGE_BOUND
            and actions.continuous
        ):
            self._note("env.name", f"has an action bound of {bound:g}, which its actions will span. For none, use inf.")
        layout = replace(self.layout, mask_size=actions.size, mask_path=self.mask_path) if masked else self.layout
        self.findings.spaces = Spaces(layout, actions, gives_mask=self.gives_mask)
        return self.findings

    def _see(self, observation: Any, info: dict[str, Any], thorough: bool) -> None:
        boundary.write(self.layout, observation, info, self.frame)
        if thorough and not np.isfinite(self.layout.floats(self.frame)).all():
            raise EnvFault("observation", "the observation is not finite. Return finite numbers, within float32.")
        pixels = self.frame[: self.layout.pixel_count]
        self.blank = self.blank and bool((pixels == pixels[0]).all())
        path, mask = given_mask(self.layout.leaves, observation, info)
        self.mask = None
        self.gives_mask |= mask is not None
        if mask is not None and self.options.action_mask and not self.mask_problem:
            self.mask_path = path
            try:
                if not self.actions.choices:
                    raise ValueError("its actions are a Box. Set this key to false.")
                self.mask = flat_mask(mask, self.actions.size)
            except ValueError as error:
                self.mask_problem = str(error)

    def _note(self, key: str, text: str) -> None:
        self.findings.notes.append(f"{key}: {self.options.name} {text}")
