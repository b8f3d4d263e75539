"""NumPy arrays as tensors. On the CPU the two share their memory. On a GPU the tensor is a mirror of the array.

Once an array has a mirror, compiled code works on the mirror alone. The host calls `fetch` before it reads the array,
and `send` after it has written to it. Both do nothing for an array that has no mirror.
"""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

mirrors: dict[int, Tensor] = {}
"""The bytes on the device, by the id of the array that owns those on the host."""


def tensor_of(array: np.ndarray, device: torch.device, known: dict[int, Tensor] | None = None) -> Tensor:
    """Views of one array become views of one tensor. On the CPU, that holds among the calls that share `known`."""
    root, dtype = _root(array), getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device=device)
    known = mirrors if device.type != "cpu" else {} if known is None else known
    if id(root) not in known:
        whole = torch.from_numpy(root.ravel("K").view(np.uint8))
        known[id(root)] = whole if device.type == "cpu" else _mirror(root, whole.to(device))
    offset, strides = array.ctypes.data - root.ctypes.data, [stride // array.itemsize for stride in array.strides]
    place = known[id(root)].untyped_storage(), offset // array.itemsize, array.shape, strides
    return torch.empty(0, dtype=dtype, device=device).set_(*place)


def array_of(values: Tensor) -> np.ndarray:
    """The reverse, for a tensor that has its storage to itself."""
    if values.device.type == "cpu":
        return values.numpy()
    array = np.zeros(values.shape, str(values.dtype).removeprefix("torch."))
    _mirror(array, values)
    return array


def mirror_of(array: Any) -> Tensor | None:
    whole = mirrors.get(id(_root(array))) if mirrors and isinstance(array, np.ndarray) else None
    return None if whole is None else tensor_of(array, whole.device)


def fetch(array: np.ndarray) -> np.ndarray:
    """It waits for the device."""
    if mirrors and (mirror := mirror_of(array)) is not None:
        array[...] = mirror.numpy(force=True)
    return array


def send(array: np.ndarray) -> None:
    if mirrors and (mirror := mirror_of(array)) is not None:
        mirror.copy_(torch.from_numpy(array), non_blocking=True)  # memory that is not pinned is read at once


def _mirror(root: np.ndarray, whole: Tensor) -> Tensor:
    mirrors[id(root)] = whole
    weakref.finalize(root, mirrors.pop, id(root))
    return whole


def _root(array: np.ndarray) -> np.ndarray:
    return array.base if isinstance(array.base, np.ndarray) else array
