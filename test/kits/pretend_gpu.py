"""A GPU for machines that have none: a second torch device with real values, behind `torch.cuda`'s functions.

Its tensors lie in main memory and the CPU's kernels do the work, but it keeps CUDA's rules. It raises if devices are
mixed, if NumPy is asked for one of its tensors, if a graph's capture waits for the device, and when its memory is
full. It has no streams, and says nothing of speed.

A device cannot be taken out of torch again, so only child processes install it. See `with_pretend_gpu`. Where
PRETEND_GPU_BYTES is set, `sitecustomize.py` installs it in Ray's workers and in spawned ones.
"""

import contextlib
import functools
import gc
import math
import os
import traceback
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from lab.core import processes
from lab.train import devices

__name__ = "torch.pretend_gpu"  # so that the compiler takes these kernels for torch's, and not for a user's code
aten, CPU = torch.ops.aten, torch.device("cpu")
AS_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
WAITS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal)
INDEXING = (aten.index, aten._index_put_impl_)


class Card:
    """The state of the GPU, as one process sees it."""

    def __init__(self):
        self.device = torch.device("pretend", 0)
        self.memory = float(os.environ.get("PRETEND_GPU_BYTES", 16e9))
        """What it claims to have."""
        self.room = math.inf
        """What this process can really take, as when other programs hold the rest."""
        self.used = self.peak = self.waits = self.replays = 0
        self.uploads = []  # the dtype and the size of each
        self.capture = None

    def take(self, size):
        if self.used + size > self.room:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.used += size
        self.peak = max(self.peak, self.used)

    def give_back(self, size):
        self.used -= size

    def refuse_in_capture(self, what):
        if self.capture:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")

    def wait(self, what):
        self.refuse_in_capture(what)
        self.waits += 1


card: Card = None


def is_on_card(value):
    return isinstance(value, torch.Tensor) and value.device.type == "pretend"


def alias(storage, device):
    """The same bytes, said to be on another device."""
    other = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    other.owner = storage
    return other


def adopted(storage):
    card.take(storage.nbytes())
    weakref.finalize(storage, card.give_back, storage.nbytes())
    return alias(storage, card.device)


def host_view(value):
    if not is_on_card(value):
        return CPU if isinstance(value, torch.device) else value
    place = alias(value.untyped_storage(), CPU), value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(*place)


def card_view(values, target=None):
    """Gives the memory of a new CPU tensor to the card, as `target` or as a new tensor."""
    target = torch._C._acc.create_empty_tensor((0,), values.dtype) if target is None else target
    storage = values.untyped_storage() if values.numel() else torch.UntypedStorage(8)
    place = adopted(storage), values.storage_offset(), values.shape, values.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(AS_ON_CPU, target, *place)


def require_cudas_rules(operation, args, kwargs):
    kind = operation.overloadpacket
    if kind in WAITS:
        card.wait(kind)
    if kind in INDEXING and is_on_card(args[0]):
        for index in (index for index in args[1] if index is not None):
            if index.dtype == torch.bool:
                card.wait("a boolean index")
            elif not is_on_card(index):
                card.refuse_in_capture("an index from the host")
    elif any(isinstance(x, torch.Tensor) and x.dim() and not is_on_card(x) for x in tree_leaves((args, kwargs))):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found two ({operation})")


def kernel(operation, *args, **kwargs):
    """Any operation on the card's tensors."""
    if operation.is_view or operation.overloadpacket is aten.set_:
        return operation.redispatch(AS_ON_CPU, *args, **kwargs)
    if operation.overloadpacket is aten.resize_:
        fits = list(args[0].shape) == list(args[1])
        return args[0] if fits else card_view(torch.empty(args[1], dtype=args[0].dtype), args[0])
    require_cudas_rules(operation, args, kwargs)
    given = {}  # each tensor on the card, by the id of its view

    def seen_from_host(value, is_output=False):
        unsized = is_output and is_on_card(value) and not value.numel()  # the kernel will resize it
        view = torch.empty(0, dtype=value.dtype) if unsized else host_view(value)
        if is_on_card(value):
            given[id(view)] = value
        elif isinstance(value, torch.Tensor) and card.capture:
            return value.clone()  # a graph keeps the value that a CPU scalar had
        return view

    def back_on_card(result):
        if not isinstance(result, torch.Tensor):
            return result
        known = given.get(id(result))
        return known if known is not None and known.shape == result.shape else card_view(result, known)

    args, kwargs = tree_map(seen_from_host, args), {key: seen_from_host(x, True) for key, x in kwargs.items()}
    # torch hands over a wrapped number as a plain one, which only the operation's other overloads take.
    numbers = [own for x, own in zip(args, operation._schema.arguments, strict=False) if isinstance(x, int | float)]
    function = operation.overloadpacket if any(str(own.type) == "Tensor" for own in numbers) else operation
    results = function(*args, **kwargs)
    if card.capture:
        card.capture.calls.append((functools.partial(function, *args, **kwargs), results))
    return tree_map(back_on_card, results)


def copy(source, target, non_blocking=False):
    if not is_on_card(target):
        card.wait("a copy to the host")
    elif not is_on_card(source):
        card.refuse_in_capture("a copy from the host")
        card.uploads.append((source.dtype, source.numel()))
    call = functools.partial(host_view(target).copy_, host_view(source))
    if card.capture:
        card.capture.calls.append((call, ()))
    call()
    return target


class Graph:
    """Replays the captured operations on the captured addresses."""

    def __init__(self):
        self.calls, self.broken = [], False

    @contextlib.contextmanager
    def capturing(self, **_):
        card.capture = self
        try:
            yield
        finally:
            card.capture = None
        if self.broken:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    @torch.no_grad()
    def replay(self):
        card.replays += 1
        for call, captured in self.calls:
            for place, result in zip(tree_leaves(captured), tree_leaves(call()), strict=False):
                if isinstance(place, torch.Tensor) and place.data_ptr() != result.data_ptr():
                    place.copy_(result)

    def __del__(self):
        if card.capture:
            card.capture.broken = True


def install():
    """For good. CUDA_VISIBLE_DEVICES can hide the card, as it does a real one. Unlike CUDA, it lets workers fork."""
    global card
    _setup_privateuseone_for_python_backend("pretend")
    card = Card()
    card.libraries = everything, special = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(kernel, "PrivateUse1")
    special.impl("_copy_from", copy, "PrivateUse1")
    for operation in (aten.convolution.default, aten.convolution_backward.default, aten.native_layer_norm.default):
        special.impl(operation, functools.partial(kernel, operation), "PrivateUse1")
    _stand_in_for_cuda()
    _mend_what_the_device_lacks()


def _stand_in_for_cuda():
    def count():
        return int(os.environ.get("CUDA_VISIBLE_DEVICES") != "")

    def claim(kind, group):
        device = claim_for_real(kind, group)
        if (crowd := Path(os.environ.get("PRETEND_GPU_CROWD", ""))).is_file():  # the next to come finds it full
            crowd.unlink()
            card.room = 0
        return card.device if device.type == "cuda" else device

    stream, claim_for_real = SimpleNamespace(wait_stream=lambda other: None), devices.claim
    vars(torch.cuda).update(
        is_available=lambda: bool(count()),
        device_count=count,
        get_arch_list=lambda: ["sm_80"],
        get_device_capability=lambda index: (8, 0),
        get_device_name=lambda index=0: "Pretend GPU",
        get_device_properties=lambda index: SimpleNamespace(total_memory=card.memory),
        set_device=lambda device: None,
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=contextlib.nullcontext,
        CUDAGraph=Graph,
        graph=Graph.capturing,
    )
    devices.claim = claim
    processes.process_context = lambda: torch.multiprocessing.get_context("fork")
    # Files name its tensors as they do a real GPU's.
    torch.serialization.register_package(
        0,
        lambda storage: "cuda:0" if storage.device.type == "pretend" else None,
        lambda storage, place: adopted(storage.clone()) if place.startswith(("cuda", "pretend")) else None,
    )


def _mend_what_the_device_lacks():
    def without_threads(*args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    run_backward, deepcopy = torch.autograd._engine_run_backward, torch.Tensor.__deepcopy__
    torch.autograd._engine_run_backward = without_threads
    torch.Tensor.__deepcopy__ = lambda self, memo: self.detach().clone() if is_on_card(self) else deepcopy(self, memo)


def with_pretend_gpu(test):
    """Runs a test in a forked process that has the card."""

    @functools.wraps(test)
    def forked(*args, **kwargs):
        def attempt():
            gc.freeze()  # or each collection would copy all of the parent's memory
            install()
            try:
                test(*args, **kwargs)
            except BaseException:
                return traceback.format_exc()

        with torch.enable_grad():  # or autograd would start a thread for the card, and then refuse to be forked
            torch.ones((), requires_grad=True).exp().backward()
        if failure := processes.apart(attempt, test.__name__):
            pytest.fail(failure, pytrace=False)

    forks = processes.process_context().get_start_method() == "fork"
    return pytest.mark.skipif(not forks, reason="needs fork, and no real GPU")(forked)
