"""Writes a policy as a program that runs without this package."""

import io
import logging
import warnings
from typing import Any

import torch
from torch.distributions import Distribution

from lab.core.errors import RunError, SpecError, describe
from lab.core.secrecy import masked
from lab.env.statistics import as_json
from lab.policy.c_export import as_c
from lab.policy.saved import SavedPolicy
from lab.policy.standalone import Standalone
from lab.store.records import FORMAT_VERSION

EXAMPLE_BATCH = 2
"""torch takes an axis of size 1 to be fixed."""


def export_policy(saved: SavedPolicy, form: str) -> tuple[bytes, dict[str, Any]]:
    """The greedy policy for any batch size as the content of a file, and a description of how to call it."""
    policy = Standalone(saved)
    if not policy.algorithm.has_greedy:
        name = saved.spec["agent"]["algorithm"]["name"]
        raise SpecError(f"{saved.source}: {name} has no greedy action, so there is nothing to export.")
    description = _describe(saved, policy)
    if form == "c":
        return as_c(policy, description, saved), description
    examples = tuple(
        torch.zeros(EXAMPLE_BATCH, *entry["shape"][1:], dtype=getattr(torch, entry["dtype"]))
        for entry in description["inputs"]
    )
    # The exporters warn of their own internals, and of optional packages that no policy uses.
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    validating = Distribution._validate_args  # a distribution's check of its arguments branches on their values
    Distribution.set_default_validate_args(False)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in examples),)
            program = torch.export.export(policy, examples, dynamic_shapes=shapes)
            return _as_onnx(program, description) if form == "onnx" else _as_pt2(program), description
    except Exception as error:
        raise RunError(
            f"{saved.source}: torch could not export this net as {form} ({describe(error)}). "
            "A net of your own must not branch on a tensor's values, or on the size of the batch."
        ) from error
    finally:
        logging.disable(disabled)
        Distribution.set_default_validate_args(validating)


def _as_pt2(program: torch.export.ExportedProgram) -> bytes:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def _as_onnx(program: torch.export.ExportedProgram, description: dict[str, Any]) -> bytes:
    inputs, outputs = ([entry["name"] for entry in description[side]] for side in ("inputs", "outputs"))
    converted = torch.onnx.export(program, input_names=inputs, output_names=outputs, verbose=False)
    assert converted
    model = converted.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return bytes(model.SerializeToString())


def _describe(saved: SavedPolicy, policy: Standalone) -> dict[str, Any]:
    def entry(name: str, shape: tuple[int, ...], dtype: str, **more: Any) -> dict[str, Any]:
        return {"name": name, "shape": ["batch", *shape], "dtype": dtype, **more}

    actions = saved.spaces.actions
    inputs = [
        entry(".".join(["observation", *map(str, leaf.path)]), leaf.env_shape, leaf.env_dtype, path=list(leaf.path))
        for leaf in policy.leaves
    ]
    outputs = [
        entry(".".join(["action", *map(str, path)]), part.env_shape, part.env_dtype) for path, part in actions.all_parts
    ]
    if saved.masked:
        inputs.append(entry("action_mask", (actions.size,), "bool", note="True where an action is allowed."))
    if policy.state_size:
        note = "A row of zeros at the start of an episode, and after that the last call's next_state."
        inputs.append(entry("state", (policy.state_size,), "float32", note=note))
        outputs.append(entry("next_state", (policy.state_size,), "float32"))
    return {
        "format_version": FORMAT_VERSION,
        "name": saved.spec["name"],
        "algorithm": saved.spec["agent"]["algorithm"]["name"],
        "session": saved.session,
        "frame": saved.frame,
        "inputs": inputs,
        "outputs": outputs,
        "env": masked(saved.spec["env"]),
        "wrapper_statistics": as_json(saved.statistics),
    }
