"""Whether to use a GPU, and how. The sizes here are reasoned from the work, and have not been measured on one."""

import os
import re
import shutil
import sys
import warnings
from pathlib import Path

import torch

from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec

_GPU_PARAMETERS, _GPU_TRIAL_PARAMETERS = 50_000, 1_000_000
"""Below both, in one session and in all, launching a kernel costs more than the CPU's arithmetic."""
PROCESS_BYTES = 1.5e9
"""What a process takes of a GPU beside its tensors: the CUDA context, its kernels and the libraries' workspaces."""
_HIDING = ("", "-1")
_NO_MEMORY = "out of memory|ALLOC_FAILED|can't allocate|bad_alloc"


def wants_gpu(spec: Spec, spaces: Spaces, parameters: int) -> bool:
    wanted = spec.net and spec.net.added.gpu
    if wanted != "auto" or spec.meta.distributed:
        return bool(wanted) and not spec.meta.distributed
    large = parameters >= _GPU_PARAMETERS or parameters * spec.meta.max_session >= _GPU_TRIAL_PARAMETERS
    return large or spaces.observations.pixel_count > 0 or spaces.tensors == "cuda"


def gpu_obstacle() -> str | None:
    """Why no GPU can be used here, and the fix. torch itself only warns, and then fails at the first kernel."""
    with warnings.catch_warnings(record=True, action="always") as said:
        available = torch.cuda.is_available()
    if not available:
        return _why_unavailable(" ".join(str(one.message) for one in said))
    built = [found.groups() for name in torch.cuda.get_arch_list() if (found := re.match(r"(sm|compute)_(\d+)", name))]
    for index in range(torch.cuda.device_count() if built else 0):  # ROCm names its targets otherwise
        major, minor = torch.cuda.get_device_capability(index)
        # Machine code runs within its own major version; PTX is compiled for any later GPU.
        if not any(int(n) <= 10 * major + minor and (kind == "compute" or int(n) // 10 == major) for kind, n in built):
            name = torch.cuda.get_device_name(index)
            return f"this build of torch has no kernels for {name} (sm_{major}{minor}; install a build that has)"
    return None


def has_unused_gpu() -> bool:
    """Whether a GPU seems to be here that nobody has hidden on purpose, even if torch cannot use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _HIDING:
        return False
    return torch.cuda.is_available() or bool(shutil.which("nvidia-smi")) or Path("/dev/nvidiactl").exists()


def _why_unavailable(warned: str) -> str:
    if sys.platform == "darwin":
        return "the lab uses only NVIDIA's GPUs, and leaves Apple's alone (nothing needs to be done)"
    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} is built for the CPU alone (to use a GPU, install a CUDA build of torch)"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in _HIDING:
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU (unset it)"
    cause = warned
    try:
        torch.cuda.init()  # torch warns only once in a process, but this gives the cause each time
    except (RuntimeError, AssertionError) as error:
        cause = warned or str(error)
    if "too old" in cause or "forward compatibility" in cause:
        return (
            f"the NVIDIA driver is too old for this torch, which is built for CUDA {torch.version.cuda} "
            "(update the driver, or install a build of torch for an older CUDA)"
        )
    if "no NVIDIA driver" in cause:
        return "there is no NVIDIA driver (if there is a GPU, install its driver, or give the container access to it)"
    if not cause or "GPUs are available" in cause:
        return "there is no GPU" + (f" among CUDA_VISIBLE_DEVICES={visible!r}" if visible else "")
    return f"CUDA does not start ({' '.join(cause.split())[:300]}; see whether nvidia-smi works)"


def usable_gpus() -> int:
    return 0 if gpu_obstacle() else torch.cuda.device_count()


def gpu_memory() -> int | None:
    """Of this machine's smallest GPU."""
    return min((torch.cuda.get_device_properties(index).total_memory for index in range(usable_gpus())), default=None)


def ran_out_of_memory(error: BaseException | None) -> bool:
    """Whether that is the cause of `error`. Only torch's own allocator for GPUs has a class for it."""
    if error is None:
        return False
    said = isinstance(error, RuntimeError) and re.search(_NO_MEMORY, str(error))
    return bool(said) or isinstance(error, MemoryError | torch.OutOfMemoryError) or ran_out_of_memory(error.__cause__)


def claim(kind: str, group: int) -> torch.device:
    """A worker's device. Groups take the GPUs in turn, with torch's settings for results that repeat."""
    if kind != "cuda":
        return torch.device(kind)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_deterministic_debug_mode("warn")  # use_deterministic_algorithms would spend seconds on an import
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.cuda.set_device(device := torch.device("cuda", group % torch.cuda.device_count()))
    return device
