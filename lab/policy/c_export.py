"""A policy as one C99 file, from the recorded program of its own modules, and what that takes in room and time."""

import ctypes
import itertools
import math
import re
import subprocess
import tempfile
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lab.compile.c_source import CSource
from lab.compile.recording import Recorder
from lab.compile.toolchain import ZIG, chosen_compiler
from lab.core.errors import SpecError, Untraceable
from lab.policy.saved import SavedPolicy
from lab.policy.standalone import Standalone

SIGNATURE = "void policy_act(const float *observation, const unsigned char *mask, float *state, float *action)"
HEADING = """/* A greedy policy from Lockstep Lab, in C99. It needs only libm, and allocates nothing.
 *
 * observation: the env's raw numbers. {observation}
 * mask:        {mask}
 * state:       {state}
 * action:      receives the env's action. {action}
 *
 * {summary}
 * It works in static arrays, so call it from one thread at a time. */
#include <math.h>

#define POLICY_OBSERVATION_SIZE {sizes[0]}
#define POLICY_MASK_SIZE {sizes[1]}
#define POLICY_STATE_SIZE {sizes[2]}
#define POLICY_ACTION_SIZE {sizes[3]}
"""


def as_c(policy: Standalone, description: dict[str, Any], saved: SavedPolicy) -> bytes:
    """Adds its `footprint` to the description, and the `offset` of each part in its array."""
    _require_precision(saved)
    actions, remembers = policy.actions, bool(policy.state_size)
    policy.batched, policy.masked = True, bool(actions.choices) and not policy.mask_key
    seen = [entry for entry in description["inputs"] if "path" in entry]
    given = [entry for entry in description["outputs"] if entry["name"] != "next_state"]
    sizes = [_lay_out(seen), actions.size * policy.masked, policy.state_size, _lay_out(given)]
    inputs = [torch.zeros(1, *entry["shape"][1:]) for entry in seen]
    inputs += [torch.ones(1, sizes[1], dtype=torch.bool)] * policy.masked + [torch.zeros(1, sizes[2])] * remembers

    def act() -> list[torch.Tensor]:
        results = policy(*inputs)
        return [values.float() for values in (results if isinstance(results, tuple) else [results])]

    try:
        with torch.no_grad():
            act()  # whatever is set up at a first call is no part of the program
            recorder = Recorder()
            list(map(recorder.given, inputs))
            code = CSource(recording := recorder.run(act))
    except Untraceable as error:
        raise SpecError(f"{saved.source}: cannot be written as C, since {error}. Use --format onnx or pt2.") from None
    reads = (
        [f"observation[{entry['offset']} + i]" for entry in seen]
        + ["!mask || mask[i]"] * policy.masked
        + ["state[i]"] * remembers
    )
    writes = [f"action[{entry['offset']} + i]" for entry in given] + ["state[i]"] * remembers
    loop = "  for (long i = 0; i < {}; i++) {} = {};".format
    before = [
        loop(math.prod(x.shape), code.place(x, ("i", 1)), text) for x, text in zip(recording.inputs, reads, strict=True)
    ]
    after = [
        loop(math.prod(x.shape), text, code.place(x, ("i", 1))) for x, text in zip(code.outputs, writes, strict=True)
    ]
    summary = (
        f"{code.constant_bytes:,} bytes of constants, {code.working_bytes:,} bytes of working memory, and "
        f"{code.multiplications:,} multiplications for a call."
    )
    heading = HEADING.format(
        observation=_listed(seen),
        mask="a byte for each choice, which is 0 where that is forbidden. NULL allows all."
        if sizes[1]
        else "unused. It may be NULL.",
        state="zeros at the start of an episode. Each call updates it." if remembers else "unused. It may be NULL.",
        action=_listed(given),
        summary=summary,
        sizes=sizes,
    )
    function = [f"{SIGNATURE};", "", f"{SIGNATURE} {{", "  (void)mask, (void)state;", *before, *code.body, *after, "}"]
    text = "\n".join([heading, *code.declarations, "", *function, ""])
    seconds = _timed(text, sizes)
    timing = (
        f"A call takes {seconds * 1e6:,.1f} microseconds here."
        if seconds
        else "It was not timed, for want of a working C compiler."
    )
    room = {"constant_bytes": code.constant_bytes, "working_bytes": code.working_bytes, "seconds": seconds}
    description["footprint"] = room | {"multiplications": code.multiplications, "summary": [summary, timing]}
    return text.encode()


def _require_precision(saved: SavedPolicy) -> None:
    """A large reading that varies little, such as a timestamp, does not survive as a float."""
    leaves = [leaf for leaf in saved.spaces.observations.leaves if leaf.kind != "pixels"]
    spreads = np.resize(saved.weights["normalizer"]["std"].numpy(), sum(leaf.size for leaf in leaves))
    for leaf, end in zip(leaves, itertools.accumulate(leaf.size for leaf in leaves), strict=True):
        if leaf.origin and (np.spacing(np.float32(np.abs(leaf.origin))) > spreads[end - leaf.size : end] / 100).any():
            raise SpecError(
                f"{saved.source}: cannot be written as C, since {leaf.label} needs more digits than a float has. "
                "Let the env subtract its offset, or use --format onnx or pt2."
            )


def _lay_out(entries: list[dict[str, Any]]) -> int:
    end = 0
    for entry in entries:
        entry["offset"], end = end, end + math.prod(entry["shape"][1:])
    return end


def _listed(entries: list[dict[str, Any]]) -> str:
    """A name keeps only what can neither end a comment nor begin a directive."""
    lines = (
        f"from {x['offset']}: {re.sub(r'[^A-Za-z0-9_.]', '_', x['name']):.60}, of shape {x['shape'][1:]}"
        for x in entries
    )
    return "".join(f"\n *                {line}" for line in lines)


def _timed(text: str, sizes: list[int]) -> float | None:
    """The seconds that a call takes when it is built at -O2, or None if it cannot be built. `CC` names the compiler."""
    compiler = chosen_compiler("CC", "cc", (*ZIG, "cc"))
    driver = "void policy_act(const float *, const unsigned char *, float *, float *);"
    driver += "void many(long n, float *o, float *s, float *a) { while (n--) policy_act(o, 0, s, a); }"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        *sources, library = (str(Path(folder, name)) for name in ("policy.c", "driver.c", "policy.so"))
        for source, content in zip(sources, (text, driver), strict=True):
            Path(source).write_text(content, "utf-8")
        command = [*compiler, "-std=c99", "-O2", "-shared", "-fPIC", *sources, "-o", library, "-lm"]
        try:
            subprocess.run(command, check=True, capture_output=True)
            many = ctypes.CDLL(library).many
        except (OSError, subprocess.SubprocessError):
            return None
        arrays = [(ctypes.c_float * (sizes[at] + 1))() for at in (0, 2, 3)]
        count = max(1, int(0.01 / timeit.timeit(lambda: many(ctypes.c_long(1), *arrays), number=1)))
        return min(timeit.repeat(lambda: many(ctypes.c_long(count), *arrays), number=1, repeat=5)) / count
