"""Where rendered frames go: a window, a video or a transcript. None of them keeps more than one frame."""

import os
from fractions import Fraction
from typing import IO, Any, Protocol

import numpy as np
from PIL import GifImagePlugin, Image, ImageChops

WINDOW_SIDE = 480
"""Smaller pictures are enlarged by a whole factor towards this."""


class Screen(Protocol):
    def show(self, frame: Any) -> None: ...
    def close(self) -> None: ...


class WindowClosed(BaseException):
    """The viewer has seen enough."""


class ScreenWindow:
    def __init__(self, title: str, fps: float) -> None:
        """Raises RuntimeError if the display cannot be reached."""
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        import pygame

        pygame.display.init()
        if (driver := pygame.display.get_driver()) in ("dummy", "offscreen"):
            raise RuntimeError(f"only the {driver} video driver works")
        self.pygame, self.title, self.fps, self.clock = pygame, title, fps, pygame.time.Clock()
        self.surface: Any = None

    def show(self, frame: Any) -> None:
        pygame, image = self.pygame, _picture(frame)
        if self.surface is None:
            zoom = max(1, WINDOW_SIDE // max(image.size))
            self.surface = pygame.display.set_mode((image.width * zoom, image.height * zoom))
            pygame.display.set_caption(self.title)
        picture = pygame.image.frombytes(image.tobytes(), image.size, "RGB")
        self.surface.blit(pygame.transform.scale(picture, self.surface.get_size()), (0, 0))
        pygame.display.flip()
        for event in pygame.event.get():
            if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                raise WindowClosed
        self.clock.tick(self.fps)

    def close(self) -> None:
        self.pygame.display.quit()


class Gif:
    """Written frame by frame, since `Image.save` holds them all. Each frame stores only the area that changed."""

    def __init__(self, file: IO[bytes], fps: float) -> None:
        self.file, self.fps, self.count = file, fps, 0
        self.previous: Image.Image | None = None

    def show(self, frame: Any) -> None:
        image = _picture(frame, self.previous.size if self.previous else None)
        changed = ImageChops.difference(image, self.previous).getbbox() if self.previous else (0, 0, *image.size)
        box = changed or (0, 0, 1, 1)
        patch = image.crop(box).quantize(method=Image.Quantize.FASTOCTREE)
        if not self.previous:
            self.file.writelines(GifImagePlugin.getheader(patch.copy(), info={"loop": 0})[0])
        # A GIF counts in hundredths of a second, so round the clock and not each interval.
        start, end = (round(100 * count / self.fps) for count in (self.count, self.count + 1))
        chunks = GifImagePlugin.getdata(patch, box[:2], duration=10 * (end - start), include_color_table=True)
        self.file.writelines(chunks)
        chunks.clear()  # Pillow keeps this list on a class, which only the cycle collector frees
        self.previous, self.count = image, self.count + 1

    def close(self) -> None:
        self.file.write(b";")


class Mp4:
    def __init__(self, file: IO[bytes], fps: float) -> None:
        import av

        self.av, self.container = av, av.open(file, "w", format="mp4")
        self.stream = self.container.add_stream("libx264", Fraction(fps).limit_denominator(1000), {"preset": "faster"})
        self.stream.pix_fmt = "yuv420p"
        self.size: tuple[int, int] | None = None

    def show(self, frame: Any) -> None:
        pixels = np.asarray(image := _picture(frame, self.size))
        pixels = np.pad(pixels, ((0, image.height % 2), (0, image.width % 2), (0, 0)), "edge")  # H.264 needs even sides
        if self.size is None:
            self.size = image.size
            self.stream.height, self.stream.width = pixels.shape[:2]
        self.container.mux(self.stream.encode(self.av.VideoFrame.from_ndarray(pixels, "rgb24")))

    def close(self) -> None:
        with self.container:
            if self.size:
                self.container.mux(self.stream.encode())


class Transcript:
    def __init__(self, file: IO[bytes], fps: float) -> None:
        self.file = file

    def show(self, frame: Any) -> None:
        text = frame if isinstance(frame, str) else frame.getvalue()
        self.file.write((text.rstrip("\n") + "\n\n").encode())

    def close(self) -> None:
        pass


FILE_SCREENS: dict[str, type[Gif | Mp4 | Transcript]] = {"gif": Gif, "mp4": Mp4, "txt": Transcript}


def _picture(frame: Any, size: tuple[int, int] | None = None) -> Image.Image:
    if not isinstance(frame, np.ndarray):
        raise TypeError(f"render() gave {type(frame).__name__} in place of an array")
    pixels = frame[..., 0] if frame.shape[2:] == (1,) else frame
    image = Image.fromarray(pixels.astype(np.uint8)).convert("RGB")
    return image.resize(size) if size and size != image.size else image
