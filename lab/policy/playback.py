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
from PIL import Image

from lab.core.errors import SpecError, describe
from lab.env.options import is_atari
from lab.policy.choosing import find_policy, read_policy
from lab.policy.episodes import Env, Moment, PlayedEpisode, open_env, play, with_overrides
from lab.policy.saved import SavedPolicy
from lab.policy.screens import FILE_SCREENS, ScreenWindow, WindowClosed
from lab.store.files import replacing

log = logging.getLogger("lab")
MAX_FPS = 50
"""The fastest that a GIF plays. Of a faster env, only some steps are drawn."""
VIDEO_SECONDS = 300
PREVIEW_SECONDS = 15


class Playback:
    """Making one checks the env and writes nothing. Problems with drawing do not stop the episodes: see `notes`."""

    def __init__(
        self,
        saved: SavedPolicy,
        count: int = 1,
        tell: Callable[[PlayedEpisode], None] = lambda _: None,
        seed: int | None = None,
    ) -> None:
        """It plays `count` episodes, the first from any `seed`, and calls `tell` after each."""
        self.count, self.tell, self.seed = count, tell, seed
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

    def in_window(self) -> bool:
        """False, with nothing played, if no window can be had."""
        if "rgb_array" not in self.modes:
            if "human" in self.modes:  # the env has a window of its own
                self._film(None, "human")
            return "human" in self.modes
        try:
            window = ScreenWindow(f"{self.saved.spec['name']}: {self.name}", self.fps)
        except RuntimeError as error:
            self.notes.append(f"No window could be opened ({error}).")
            return False
        with contextlib.suppress(WindowClosed), contextlib.closing(window):
            self._film(window, "rgb_array")
        return True

    def into_file(self, stem: Path, form: str) -> Path | None:
        """The video written, or for an env that draws only text, the transcript. None if it draws nothing."""
        mode, limit = "rgb_array", VIDEO_SECONDS * self.fps
        if mode not in self.modes and "ansi" in self.modes:
            self.notes.append(f"{self.name} draws only text, so there is a transcript in place of a video.")
            mode, form, self.stride, limit = "ansi", "txt", 1, math.inf
        if mode not in self.modes:
            self.notes.append(f"{self.name} has no rgb_array render mode, so there is no video.")
            self._film(None, None)
            return None
        path = stem.with_name(f"{stem.name}.{form}")
        with replacing(path) as file, contextlib.closing(FILE_SCREENS[form](file, self.fps)) as screen:
            drawn = self._film(screen, mode, limit)
        if not drawn:
            path.unlink()
        return path if drawn else None

    def _film(self, screen: Any, mode: str | None, limit: float = math.inf) -> int:
        """Plays the episodes, and sends at most `limit` frames to any screen. Returns how many it sent."""
        steps, drawn, size, blank, failure = 0, 0, None, mode != "ansi", ""

        def make(saved: SavedPolicy) -> Env:
            nonlocal failure
            try:
                return open_env(saved, mode)
            except SpecError as error:
                failure = describe(error.__cause__ or error)
                return open_env(saved)

        def draw(moment: Moment) -> None:
            nonlocal steps, drawn, size, blank, failure
            steps += 1
            if failure or not screen or (steps - 1) % self.stride or drawn >= limit:
                return
            try:
                frame = _text(moment.env.render()) if mode == "ansi" else _picture(moment.env.render(), size)
            except Exception as error:
                failure = describe(error)
                return
            if isinstance(frame, Image.Image):
                size, blank = frame.size, blank and bool(frame.getcolors(1))
            screen.show(frame)
            drawn += 1

        for episode in play(self.saved, self.count, draw, make, self.seed):
            self.tell(episode)
        if failure:
            self.notes.append(f"{self.name} could not be drawn: {failure}")
        elif drawn and blank:
            self.notes.append(f"{self.name} drew only blank frames. Check SDL_VIDEODRIVER, if that is set.")
        elif drawn and steps > drawn * self.stride:
            self.notes.append(f"The video ends after {VIDEO_SECONDS} seconds. The returns are those of whole episodes.")
        return drawn


def _text(frame: Any) -> str:
    return frame if isinstance(frame, str) else frame.getvalue()


def _picture(frame: Any, size: tuple[int, int] | None) -> Image.Image:
    if not isinstance(frame, np.ndarray):
        raise TypeError(f"render() gave {type(frame).__name__} in place of an array")
    pixels = frame[..., 0] if frame.shape[2:] == (1,) else frame
    image = Image.fromarray(pixels.astype(np.uint8)).convert("RGB")
    return image.resize(size) if size and size != image.size else image


def show_if_possible(run: Path) -> None:
    """The start of one episode of a run's policy, in a window."""
    try:
        playback = Playback(read_policy(find_policy(run)))
        steps = math.ceil(PREVIEW_SECONDS * playback.steps_per_second)
        playback.saved = with_overrides(playback.saved, {"meta.eval.max_t": steps})
        playback.in_window()
        for note in playback.notes:
            log.warning("%s", note)
    except Exception as error:
        log.warning("The policy could not be shown: %s", describe(error))


def record_evaluation(content: dict[str, Any], session_folder: Path) -> None:
    """Writes one episode of a policy file's content to video/<frame>. Raises RuntimeError if nothing can be drawn."""
    playback = Playback(saved := SavedPolicy.from_content(content, str(session_folder)))
    form = "mp4" if importlib.util.find_spec("av") else "gif"
    if not playback.into_file(session_folder / "video" / f"{saved.frame:012d}", form):
        raise RuntimeError(" ".join(playback.notes))
