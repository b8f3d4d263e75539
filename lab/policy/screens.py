"""Where rendered frames go: a window, a video or a transcript. None of them keeps more than one frame.

Each has `show` and `close`. But for the transcript, they take RGB pictures that are all of one size.
"""

import os
from fractions import Fraction
from typing import IO

import numpy as np
from PIL import GifImagePlugin, Image, ImageChops

WINDOW_SIDE = 480
"""Smaller pictures are enlarged by a whole factor towards this."""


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
        pygame.display.set_caption(title)
        pygame.display.set_mode((WINDOW_SIDE, WINDOW_SIDE))  # Windows has a driver even where it has no desktop
        self.pygame, self.fps, self.clock = pygame, fps, pygame.time.Clock()

    def show(self, image: Image.Image) -> None:
        pygame, zoom = self.pygame, max(1, WINDOW_SIDE // max(image.size))
        size = image.width * zoom, image.height * zoom
        if not (surface := pygame.display.get_surface()) or surface.get_size() != size:
            surface = pygame.display.set_mode(size)
        picture = pygame.image.frombytes(image.tobytes(), image.size, "RGB")
        surface.blit(pygame.transform.scale(picture, size), (0, 0))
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

    def show(self, image: Image.Image) -> None:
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
        self.begun = False

    def show(self, image: Image.Image) -> None:
        to_even = (0, image.height % 2), (0, image.width % 2), (0, 0)  # as H.264 needs
        pixels = np.pad(np.asarray(image), to_even, "edge")
        if not self.begun:
            self.begun, (self.stream.height, self.stream.width) = True, pixels.shape[:2]
        self.container.mux(self.stream.encode(self.av.VideoFrame.from_ndarray(pixels, "rgb24")))

    def close(self) -> None:
        with self.container:
            if self.begun:
                self.container.mux(self.stream.encode())


class Transcript:
    def __init__(self, file: IO[bytes], fps: float) -> None:
        self.file = file

    def show(self, text: str) -> None:
        self.file.write((text.rstrip("\n") + "\n\n").encode())

    def close(self) -> None:
        pass


FILE_SCREENS: dict[str, type[Gif | Mp4 | Transcript]] = {"gif": Gif, "mp4": Mp4, "txt": Transcript}
