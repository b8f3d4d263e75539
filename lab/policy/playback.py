"""Shows a saved policy at play: in a window, or in a video."""

import contextlib
import importlib.util
import logging
import math
import numbers
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lab.core.errors import SpecError, describe
from lab.policy.choosing import find_policy, read_policy
from lab.policy.episodes import Env, PlayedEpisode, open_env, play, with_overrides
from lab.policy.saved import SavedPolicy
from lab.policy.screens import FILE_SCREENS, Screen, ScreenWindow, WindowClosed
from lab.spec.env_options import is_atari
from lab.store.files import replacing

log = logging.getLogger("lab")
MAX_FPS = 50
"""The fastest that a GIF plays. Of a faster env, only some steps are drawn."""
VIDEO_SECONDS = 300
PREVIEW_SECONDS = 15


class _Camera:
    """Sends an env's frames to a screen. If they cannot be drawn, the episodes go on without."""

    def __init__(self, env: Env, screen: Screen, stride: int, limit: float) -> None:
        self.env, self.screen, self.stride, self.limit = env, screen, stride, limit
        self.steps = self.shown = 0
        self.failure: str | None = None
        self.blank = True

    def __call__(self) -> None:
        if not self.failure and self.steps % self.stride == 0 and self.shown < self.limit:
            try:
                frame = self.env.render()
            except Exception as error:
                self.failure = describe(error)
                return
            try:
                self.screen.show(frame)
                self.shown += 1
                self.blank = self.blank and isinstance(frame, np.ndarray) and bool((frame == frame[:1, :1]).all())
            except (TypeError, ValueError, AttributeError) as error:  # not a picture
                self.failure = describe(error)
        self.steps += 1


class _NothingDrawn(Exception):
    pass


class Playback:
    """Making one checks the env and writes nothing. Problems with drawing do not stop the episodes: see `notes`."""

    def __init__(self, saved: SavedPolicy) -> None:
        self.saved, self.name = saved, saved.spec["env"]["name"]
        with open_env(saved) as env:
            metadata = env.metadata if isinstance(env.metadata, dict) else {}
        # The second name of each is the old Gym's.
        self.modes = metadata.get("render_modes") or metadata.get("render.modes") or ()
        native = 60 if is_atari(self.name) else metadata.get("render_fps") or metadata.get("video.frames_per_second")
        native = float(native) if isinstance(native, numbers.Real) and 0 < float(native) < math.inf else 30
        self.steps_per_second = native / saved.spec["env"]["frame_skip"]
        self.stride = math.ceil(self.steps_per_second / MAX_FPS)
        self.fps = self.steps_per_second / self.stride
        self.notes: list[str] = []

    def in_window(self, count: int, tell: Callable[[PlayedEpisode], None]) -> bool:
        """False, with nothing played, if no window can be had."""
        if "rgb_array" not in self.modes:
            if "human" in self.modes:  # the env has a window of its own
                with open_env(self.saved, "human") as env:
                    self._play(env, count, tell)
            return "human" in self.modes
        try:
            window = ScreenWindow(f"{self.saved.spec['name']}: {self.name}", self.fps)
        except RuntimeError as error:
            self.notes.append(f"No window could be opened ({error}).")
            return False
        with contextlib.suppress(WindowClosed):
            self._film(window, "rgb_array", self.stride, math.inf, count, tell)
        return True

    def into_file(self, stem: Path, form: str, count: int, tell: Callable[[PlayedEpisode], None]) -> Path | None:
        """The video written, or for an env that draws only text, the transcript. None if it draws nothing."""
        mode, stride, limit = "rgb_array", self.stride, VIDEO_SECONDS * self.fps
        if mode not in self.modes and "ansi" in self.modes:
            self.notes.append(f"{self.name} draws only text, so there is a transcript in place of a video.")
            mode, form, stride, limit = "ansi", "txt", 1, math.inf
        if mode not in self.modes:
            self.notes.append(f"{self.name} has no rgb_array render mode, so there is no video.")
            with open_env(self.saved) as env:
                self._play(env, count, tell)
            return None
        path = stem.with_name(f"{stem.name}.{form}")
        with contextlib.suppress(_NothingDrawn), replacing(path) as file:
            if not self._film(FILE_SCREENS[form](file, self.fps), mode, stride, limit, count, tell):
                raise _NothingDrawn
            return path
        return None

    def _film(
        self, screen: Screen, mode: str, stride: int, limit: float, count: int, tell: Callable[[PlayedEpisode], None]
    ) -> int:
        """Returns the number of frames shown."""
        with contextlib.closing(screen):
            try:
                env = open_env(self.saved, mode)
            except SpecError as error:
                self.notes.append(f"{self.name} could not be drawn: {describe(error.__cause__ or error)}")
                env, limit = open_env(self.saved), 0
            with env:
                self._play(env, count, tell, camera := _Camera(env, screen, stride, limit))
        if camera.failure:
            self.notes.append(f"{self.name} could not be drawn: {camera.failure}")
        elif camera.shown and camera.blank:
            self.notes.append(f"{self.name} drew only blank frames. Check SDL_VIDEODRIVER, if that is set.")
        elif camera.shown and camera.steps > camera.shown * stride:
            self.notes.append(f"The video ends after {VIDEO_SECONDS} seconds. The returns are those of whole episodes.")
        return camera.shown

    def _play(
        self, env: Env, count: int, tell: Callable[[PlayedEpisode], None], watch: Callable[[], None] = lambda: None
    ) -> None:
        for episode in play(self.saved, [env], count, watch):
            tell(episode)


def show_if_possible(run: Path) -> None:
    """The start of one episode of a run's policy, in a window."""
    try:
        playback = Playback(read_policy(find_policy(run)))
        steps = math.ceil(PREVIEW_SECONDS * playback.steps_per_second)
        playback.saved = with_overrides(playback.saved, {"meta.eval.max_t": steps})
        playback.in_window(1, lambda episode: None)
        for note in playback.notes:
            log.warning("%s", note)
    except Exception as error:
        log.warning("The policy could not be shown: %s", describe(error))


def record_evaluation(content: dict[str, Any], session_folder: Path) -> None:
    """Writes one episode of a policy file's content to video/<frame>. Raises RuntimeError if nothing can be drawn."""
    saved = SavedPolicy.from_content(content, str(session_folder))
    form = "mp4" if importlib.util.find_spec("av") else "gif"
    playback = Playback(saved)
    if not playback.into_file(session_folder / "video" / f"{saved.frame:012d}", form, 1, lambda episode: None):
        raise RuntimeError(" ".join(playback.notes))
