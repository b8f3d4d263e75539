"""Greying and resizing, in whole-number arithmetic so that training and an exported policy see the same pixels."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor


def convert_image(image: Tensor, shape: tuple[int, ...]) -> Tensor:
    """[N, C, H, W] pixels, as floats, made to fit `shape` = (channels, height, width)."""
    channels, height, width = shape
    if channels == 1 and image.shape[1] > 1:
        image = ((77 * image[:, :1] + 150 * image[:, 1:2] + 29 * image[:, 2:3] + 128) / 256).floor()
    if image.shape[2:] != (height, width):
        rows, columns = _overlaps(image.shape[2], height), _overlaps(image.shape[3], width)
        total = torch.from_numpy(rows) @ image.reshape(-1, rows.shape[1], image.shape[3])
        total = total.reshape(-1, columns.shape[1]) @ torch.from_numpy(columns).T
        area = float(rows.shape[1] * columns.shape[1])
        image = (total / area + 0.5).floor().reshape(-1, image.shape[1], height, width)
    return image


@cache
def _overlaps(source: int, target: int) -> np.ndarray:
    """[new, old]: how much of each old pixel lies under each new one, for the shortest stretch that then repeats."""
    repeats = math.gcd(source, target)
    source, target = source // repeats, target // repeats
    old, new = np.arange(source + 1) * target, np.arange(target + 1)[:, None] * source
    return (np.minimum(old[1:], new[1:]) - np.maximum(old[:-1], new[:-1])).clip(0).astype(np.float32)
