"""Whether to use a GPU, and how. The sizes here are reasoned from the work, and have not been measured on one."""

import os
import re

import torch

from lab.agent import Agent
from lab.spec.spec import Spec

GPU_PARAMETERS, GPU_TRIAL_PARAMETERS = 50_000, 1_000_000
"""Below both, in one session and in all, launching a kernel costs more than the CPU's arithmetic."""
PROCESS_BYTES = 1.5e9
"""What a process takes of a GPU beside its nets: the CUDA context, the libraries' workspaces and a batch."""


def wants_gpu(spec: Spec, agent: Agent) -> bool:
    wanted = spec.net and spec.net.added.gpu
    if wanted != "auto" or spec.meta.distributed:
        return bool(wanted) and not spec.meta.distributed
    parameters = agent.nets.parameter_count
    large = parameters >= GPU_PARAMETERS or parameters * spec.meta.max_session >= GPU_TRIAL_PARAMETERS
    return large or agent.spaces.observations.pixel_count > 0


def gpu_obstacle() -> str | None:
    """Why this machine's GPUs cannot be used. torch itself only warns, and then fails at the first kernel."""
    if not torch.cuda.is_available():
        return "there is no GPU"
    built = [found.groups() for name in torch.cuda.get_arch_list() if (found := re.match(r"(sm|compute)_(\d+)", name))]
    for index in range(torch.cuda.device_count() if built else 0):  # ROCm names its targets otherwise
        major, minor = torch.cuda.get_device_capability(index)
        # Machine code runs within its own major version; PTX is compiled for any later GPU.
        if not any(int(n) <= 10 * major + minor and (kind == "compute" or int(n) // 10 == major) for kind, n in built):
            return f"this build of torch has no kernels for {torch.cuda.get_device_name(index)} (sm_{major}{minor})"
    return None


def usable_gpus() -> int:
    return 0 if gpu_obstacle() else torch.cuda.device_count()


def gpu_memory() -> int | None:
    """Of this machine's smallest GPU."""
    return min((torch.cuda.get_device_properties(index).total_memory for index in range(usable_gpus())), default=None)


def gpu_bytes(spec: Spec, agent: Agent, trials: float = 1) -> float:
    """Roughly what a pack needs. Its memories stay on the host."""
    return PROCESS_BYTES + 2 * trials * spec.meta.max_session * sum(values.nbytes for values in agent.nets.tensors())


def claim(kind: str, group: int) -> torch.device:
    """A worker's device. Groups take the GPUs in turn, with torch's settings for results that repeat."""
    if kind != "cuda":
        return torch.device(kind)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.cuda.set_device(device := torch.device("cuda", group % torch.cuda.device_count()))
    return device
