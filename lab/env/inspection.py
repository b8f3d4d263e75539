"""Tries an env before any work starts: its spaces, its masks, its results and its speed."""

import contextlib
import copy
import itertools
import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode
from pydash import partition

from lab.core.errors import RunError, SpecError, describe_with_place, suggest
from lab.core.objects import Unsavable
from lab.core.secrecy import scrubbed
from lab.env import boundary
from lab.env.array import find_array_env, first_step
from lab.env.attributes import Change, EnvAttributes
from lab.env.boundary import EnvFault
from lab.env.curriculum import follows_progress
from lab.env.generators import GLOBAL_GENERATORS, GlobalDraws, OwnGlobals
from lab.env.goals import with_goal_facts
from lab.env.info import UNASKED, numbers_in, value_in
from lab.env.layers import in_processes, owner_of, parts
from lab.env.make import decoded, form_of, hint_for, is_factory, make_env, takes_width
from lab.env.options import EnvOptions, SelfPlayOptions
from lab.env.shared import SharedState, named
from lab.env.statistics import watch_wrappers
from lab.env.tensors import TensorEnv
from lab.env.vector import DECLARE, OneCopy, lane
from lab.ops.streams import Streams
from lab.spaces.actions import Actions
from lab.spaces.leaves import Leaf
from lab.spaces.masks import mask_flags, mask_in, mask_path, random_action, require_known_order
from lab.spaces.observations import GOALS, Observations, in_frame_order
from lab.spaces.spaces import Spaces

_MOST_STEPS, _MOST_SECONDS = 10_000, 20.0
"""How far an inspection follows an episode that does not end."""
_FIRST_READINGS = 9
_LARGE_BOUND = 1e6


@dataclass
class Findings:
    spaces: Spaces
    step_seconds: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Warnings, each of which starts with the key that it concerns."""
    doubts: list[str] = field(default_factory=list)
    """Likewise, where the env might be misread. A new run is refused, and a stored one goes on as it began."""
    has_gaps: bool = False
    """Whether an agent was seen to leave early, or to join late."""
    time_limit: int | None = None
    """The steps after which an episode is cut, if that is declared or was seen."""


def inspect_env(
    options: EnvOptions,
    *,
    convolutional: bool = False,
    goals: bool = False,
    seed: int = 0,
    steps: int = 0,
    thorough: bool = False,
    keys: Sequence[str] = (),
    watched: int = 0,
) -> Findings:
    """Resets one env and takes `steps` random steps, or if `thorough`, plays into its second episode.
    It goes on until it has seen these `keys` of `info`. With `goals`, it is tried for hindsight too. If it
    declares no time limit, it is `watched` for one over this many steps.

    Raises SpecError at a result in the wrong form. What may be one seed's bad luck, an exception in a step or a value
    that is not finite, is left to fail that session, unless `thorough`.
    """
    with _refusing(options), OwnGlobals(GLOBAL_GENERATORS, seed):
        draws = GlobalDraws()
        with contextlib.closing(make_env(options)) as env:
            if form_of(env) == "single" and is_factory(options.name):
                with contextlib.closing(make_env(options)) as other:
                    if other.unwrapped is env.unwrapped:
                        text = "gives the same env each time, and each session needs its own. Make the env inside it."
                        raise SpecError(f"env.name: {options.name} {text}")
            shared = SharedState()
            findings = (tryout := _Tryout(env, options, convolutional, keys, thorough)).run(seed, steps, GOALS * goals)
            findings.time_limit = findings.time_limit or tryout.steps_to_a_cut(watched)
            findings.spaces = spaces = findings.spaces.drawing_from(draws.take())
            if isinstance(batched := getattr(env.unwrapped, "adapted", None), TensorEnv):
                findings.spaces = spaces = _with_tensor_facts(spaces, options, batched.device.type)
            try:
                findings.spaces = with_goal_facts(env, spaces) if goals else spaces
            except SpecError as error:
                findings.doubts.append(str(error))
            findings.doubts += _losses(parts(env), partial(boundary.reset, env, None))
        if steps and (changes := shared.all_changes(large=False)):
            _try_shared_state(shared, changes, findings, options, seed, steps)
        if dynamics := find_array_env(options, findings.spaces):
            draws.take()
            with contextlib.suppress(Exception):  # its sessions will say what is wrong
                first_step(own := dynamics(), spaces)
                findings.doubts += _losses([own], lambda: None)
            for name in draws.take():
                findings.doubts.append(
                    f"env.name: the array env of {options.name} draws from the global generator of {name}, which its "
                    "sessions would share. Draw from the generators that it is given."
                )
    return findings


def _losses(layers: list[Any], reset: Callable[[], object]) -> list[str]:
    """A message if some attribute cannot be saved, and no reset makes it anew."""
    (watch := EnvAttributes(dict(enumerate(layers)))).changes()
    try:
        if watch.taken:
            with contextlib.suppress(EnvFault):
                reset()
                watch.load(watch.outlasting())
    except Unsavable as error:
        return [f"env.name: {error}"]
    return []


def _try_shared_state(
    shared: SharedState, changes: list[Change], findings: Findings, options: EnvOptions, seed: int, steps: int
) -> None:
    """The env has changed globals or classes. That is harmless unless another copy then plays otherwise."""

    def played(put_back: list[Change]) -> list[Any]:
        with OwnGlobals(GLOBAL_GENERATORS, seed), contextlib.closing(make_env(options)) as env:
            shared.load(put_back)
            (tryout := _Tryout(env, options, False, (), False)).play(seed, steps)
            return tryout.results

    generators, others = partition(changes, lambda change: change[1] == "state")
    for name in filter(None, [named(generators)]):
        text = "which all its copies share, so results will depend on the cores and on resumes. Use self.np_random."
        findings.notes.append(f"env.name: {options.name} draws from {name}, {text}")
    with contextlib.suppress(Exception):  # its sessions will say what is wrong
        if others and (first := played(changes)) != played(generators) and first == played(changes):
            findings.doubts.append(
                f"env.name: the results of {options.name} depend on {named(others)}, which it changes, and which all "
                "its copies share, in every session and in evaluation. Keep that in an attribute of self. To share "
                "it on purpose, name it in a tuple unsaved of its class or module."
            )


def _with_tensor_facts(spaces: Spaces, options: EnvOptions, device: str) -> Spaces:
    """Call it while one such env is open, since it tries whether a process can hold a second."""
    spaces = replace(spaces.drawing_from(("cuda",) * (device == "cuda")), tensors=device)
    try:
        make_env(options).close()
    except Exception:
        return replace(spaces, one_in_a_process=True)
    return spaces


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
            key, problem = "env.log_info" if error.field == "info" else "env.name", f": {error}"
        else:
            key = "env.kwargs" if options.kwargs and isinstance(error, TypeError) else "env.name"
            hint = hint_for(decoded(options.kwargs, "env.kwargs"))
            problem = f" could not be made: {describe_with_place(error)}{hint}"
        raise SpecError(scrubbed(f"{key}: {options.name}{problem}", options.model_dump())) from error


class _Tryout:
    def __init__(self, env: Any, options: EnvOptions, convolutional: bool, keys: Sequence[str], thorough: bool) -> None:
        layout = Observations.of(env.observation_space, options.image_downsize, options.grayscale, convolutional)
        if (options.image_downsize or options.grayscale) and not layout.pixel_count:
            key = "image_downsize" if options.image_downsize else "grayscale"
            raise SpecError(f"env.{key}: {options.name} has no uint8 images. Remove it, or set env.from_pixels.")
        if (form := form_of(env)) != "turn_based" and options.self_play != SelfPlayOptions():
            raise SpecError(f"env.self_play: {options.name} is no turn-based PettingZoo game. Remove it.")
        self.env, self.options, self.thorough, self.team = env, options, thorough, form == "team"
        self.layout, self.actions, self.frame = layout, Actions.of(env.action_space), layout.blank(1)[0]
        seats, adapts = len(env.unwrapped.names) if self.team else 1, follows_progress(env, options)
        self.spaces = Spaces(layout, self.actions, form=form, agents=seats, adapts=adapts, has_absences=self.team)
        limit = options.time_limit or (env.spec and env.spec.max_episode_steps)
        self.findings = Findings(self.spaces, time_limit=limit and limit // options.frame_skip)
        self.unseen, self.seen_keys, self.flags = list(keys), set[str](), set[str]()
        self.readings: list[list[np.ndarray]] = []
        self.began, self.blank = False, layout.pixel_count > 0
        self.mask_path, self.mask_problem = mask_path(layout.leaves), ""
        self.gives_mask = owner_of(env, "action_masks") is not None

    def run(self, seed: int, steps: int, as_they_are: Sequence[str]) -> Findings:
        """The parts of the observation named in `as_they_are` get no origin."""
        env, options, actions, findings = self.env, self.options, self.actions, self.findings
        changing = watch_wrappers(env)
        try:
            self.play(seed, _MOST_STEPS if self.thorough else steps)
        except EnvFault as fault:
            if self.thorough or not fault.raised or not self.began:
                raise
        if self.mask_problem:
            findings.doubts.append(f"env.action_mask: {options.name} cannot be obeyed, since {self.mask_problem}")
        if self.blank and findings.step_seconds:
            text = "gave only blank pictures. Check that it can draw here, and SDL_VIDEODRIVER if that is set."
            self._note("env.from_pixels" if options.from_pixels else "env.name", text)
        bound = max(map(abs, actions.low + actions.high), default=0)
        if actions.continuous and actions.bounded and bound >= _LARGE_BOUND:
            self._note("env.name", f"has an action bound of {bound:g}, which its actions will span. For none, use inf.")
        leaves = in_frame_order(
            leaf if leaf.path[:1] in zip(as_they_are) else self._for_normalising(leaf, own)
            for leaf, *own in zip(self.layout.leaves, *self.readings, strict=True)
        )
        masked = options.action_mask and self.gives_mask and not self.mask_problem
        layout = Observations(leaves, actions.size, self.mask_path) if masked else Observations(leaves)
        spaces = replace(self.spaces, observations=layout, gives_mask=self.gives_mask, flags=tuple(sorted(self.flags)))
        if isinstance(core := env.unwrapped, OneCopy):
            spaces = self._try_vector(core, spaces)
        findings.spaces = replace(spaces, observation_wrappers=tuple(sorted(changing)))
        return findings

    def _for_normalising(self, leaf: Leaf, readings: list[np.ndarray]) -> Leaf:
        if self.options.normalize_obs == "auto" and not self.options.from_pixels and leaf.holds_codes(readings):
            return replace(leaf, kind="floats")
        return leaf.centred_on(readings) if self.options.normalize_obs else leaf

    def play(self, seed: int, steps: int) -> None:
        self.random, self.results = Streams([seed]), list[Any]()
        boundary.seed_what_reset_may_not(self.env, seed)
        self._see(*boundary.reset(self.env, seed))
        self.began, until, episodes = True, time.monotonic() + _MOST_SECONDS, 0
        whole = self.team and steps > 0  # agents may leave late in an episode
        for step in range(_MOST_STEPS):
            if (step >= steps and (episodes or not whole) and not self.unseen) or (self.unseen and episodes >= 20):
                break
            action, began = self._random_action(), time.perf_counter()
            observation, reward, terminated, truncated, info = boundary.step(self.env, action)
            self.findings.step_seconds.append(time.perf_counter() - began)
            if self.thorough and not math.isfinite(reward):
                raise EnvFault("reward", f"the reward is {reward}. Return a finite number.")
            self._see(observation, info)
            self.results.append((reward, terminated, zlib.crc32(self.frame)))
            self.findings.has_gaps |= self.team and not info["seats"].acted.all()
            for own in info["seats"].infos if self.team else [info]:
                self._read(own or {})
            if episodes and self.thorough and not self.unseen:
                return
            if terminated or truncated:
                episodes += 1
                self._see(*boundary.reset(self.env, None))
            elif time.monotonic() > until:
                break
        for key in self.unseen if episodes else ():
            fix = suggest(key, self.seen_keys) if self.seen_keys else "Give it in each episode."
            block = "constraints" if key in self.options.constraints else "log_info"
            raise SpecError(
                f"env.{block}.{key}: {self.options.name} did not put it in the info of any step, in {episodes} "
                f"episodes of random play. {fix}"
            )
        if self.thorough and not episodes:
            text = f"had not ended an episode after {len(self.findings.step_seconds):,} random steps, so its end was"
            self._note("env.max_t", f"{text} not checked. If it never ends, set this key.")

    def steps_to_a_cut(self, most: int) -> int | None:
        """Of the first episode of random play, if it is truncated. No clock ends this, so the answer never varies."""
        with contextlib.suppress(Exception):  # its sessions will say what is wrong
            for step in range(most):
                observation, _, terminated, truncated, info = boundary.step(self.env, self._random_action())
                if terminated or truncated:
                    return None if terminated else step + 1
                self._see(observation, info)
        return None

    def _random_action(self) -> Any:
        actions = [random_action(self.actions, mask, self.random) for mask in self.masks]
        return actions if self.team else actions[0]

    def _see(self, observation: Any, info: dict[str, Any]) -> None:
        seats = zip(observation, info["infos"], strict=True) if self.team else [(observation, info)]
        self.masks = [self._see_seat(*seat) for seat in seats]

    def _see_seat(self, observation: Any, info: dict[str, Any]) -> np.ndarray | None:
        """Returns its mask."""
        boundary.write(self.spaces, observation, None, self.frame)
        if self.thorough and not np.isfinite(self.layout.floats(self.frame)).all():
            raise EnvFault("observation", "the observation is not finite. Return finite numbers, within float32.")
        if len(self.readings) < _FIRST_READINGS:
            self.readings.append([leaf.conform(leaf.pick(observation)).copy() for leaf in self.layout.leaves])
        pixels = self.frame[: self.layout.pixel_count]
        self.blank = self.blank and bool((pixels == pixels[0]).all())
        mask, flags = observation[self.mask_path[0]] if self.mask_path else mask_in(info), None
        self.gives_mask |= mask is not None
        if mask is not None and self.options.action_mask and not self.mask_problem:
            try:
                flags = mask_flags(self.actions, mask)
                if not self.began:
                    require_known_order(self.actions, mask, flags)
            except ValueError as error:
                self.mask_problem = str(error)
        return flags

    def _read(self, info: dict[str, Any]) -> None:
        given = [key for key in (*UNASKED, *self.unseen, *self.options.log_info) if value_in(info, key) is not None]
        given = [key for key in given if numbers_in(info, key, self.options) is not None]
        self.unseen = [key for key in self.unseen if key not in given]
        self.flags.update(key for key in given if key in UNASKED or np.asarray(value_in(info, key)).dtype == bool)
        self.seen_keys.update(map(str, info))

    def _try_vector(self, core: OneCopy, spaces: Spaces) -> Spaces:
        name, width, mode = self.options.name, core.adapted.num_envs, core.lanes.mode or self._reset_mode(core)
        fixed = None if takes_width(self.options) else width
        if fixed not in (None, self.options.num_envs):
            self._note("env.num_envs", f"has {width} copies, of which only one is used. Set this key to {width}.")
        if in_processes(core.adapted.unwrapped, "obs_rms"):
            self.findings.doubts.append(
                f"env.name: {name} normalises observations in other processes, whose statistics cannot be saved with "
                "a policy. Use env.normalize_obs in its place."
            )
        return replace(spaces, has_absences=mode in (None, AutoresetMode.NEXT_STEP), fixed_width=fixed)

    def _reset_mode(self, core: OneCopy) -> AutoresetMode | None:
        """Of a vector env that declares none, from the steps around an episode's end. None if that shows nothing."""
        (observation, info), until = core.lanes.reset(0), time.monotonic() + _MOST_SECONDS
        start, first_pays, ended, looked_new = copy.deepcopy(lane(observation, 0)), False, False, False
        for count in itertools.takewhile(lambda _: time.monotonic() < until, range(_MOST_STEPS)):
            self._see(lane(observation, 0), lane(info, 0))
            step = core.lanes.step(core.batch_of(self._random_action()))
            observation, info, ends = step.obs, step.info, bool(step.terminated[0] or step.truncated[0])
            looks_new = data_equivalence(lane(observation, 0), start, exact=True)
            first_pays |= count == 0 and bool(step.reward[0])
            if 0 in step.endings or (ended and (ends or step.reward[0] or looked_new > looks_new)):
                return AutoresetMode.SAME_STEP
            if ended and (first_pays or looks_new > looked_new):
                return AutoresetMode.NEXT_STEP
            if ended:
                self.findings.doubts.append(f"env.name: {self.options.name} does not say when it resets. {DECLARE}")
                break
            ended, looked_new = ends, looks_new
        return None

    def _note(self, key: str, text: str) -> None:
        self.findings.notes.append(f"{key}: {self.options.name} {text}")
