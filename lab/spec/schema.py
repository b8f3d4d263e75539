"""The JSON Schema of a spec file, made from the options models."""

from collections import ChainMap
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from lab.core import registry
from lab.core.options import Options
from lab.core.registry import options_of
from lab.env.options import EnvOptions, WrapperOptions
from lab.net.base import ACTIVATIONS
from lab.net.optimizers import OPTIMIZERS, Optimizer
from lab.net.options import INITIALISERS, TrainingOptions
from lab.net.torch_optimizer import TORCH_OPTIMIZERS, TorchOptimizer
from lab.ops.losses import Loss
from lab.ops.schedules import RateScheduler, Schedule
from lab.spec.auto import AUTO
from lab.spec.meta_options import MetaOptions, StudyOptions
from lab.spec.plain import walk
from lab.spec.spec import AGENT_KEYS

Schema = dict[str, Any]
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_NAMES = {"hid_layers_activation": ACTIVATIONS, "out_layer_activation": ACTIVATIONS, "init_fn": INITIALISERS}


class _AsWritten(GenerateJsonSchema):
    """Adds the short forms that validators accept."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Schema:
        block, model = super().model_schema(schema), schema["cls"]
        block.pop("title", None)
        for key, option in block["properties"].items():
            for form in [value for _, value in walk(option) if isinstance(value, dict)]:
                form.update({word: form.pop(bound) for bound, word in _BOUNDS.items() if bound in form})
                if key in _NAMES and form.get("type") == "string":
                    form["enum"] = list(_NAMES[key])
            if key == "arc" and "items" in option:
                option["items"] = {"type": ["object", "string"], "minProperties": 1, "maxProperties": 1}
        if issubclass(model, Schedule):
            block["type"] = ["object", "number"]
            del block["required"]  # a block without a name adjusts the default one
        elif model is TorchOptimizer:
            names = [name for name in TORCH_OPTIMIZERS if name not in {ours.__name__ for ours in OPTIMIZERS}]
            block |= {"type": ["object", "string"], "pattern": f"^({'|'.join(names)})$"}
            block["properties"]["name"] = {"enum": names}
        elif issubclass(model, Optimizer | RateScheduler | Loss):
            block |= {"type": ["object", "string"], "pattern": f"^{model.__name__}$"}
        elif issubclass(model, WrapperOptions):
            block["type"] = ["object", "string"]
        return block


def model_schema(model: type[Options]) -> Schema:
    return model.model_json_schema(schema_generator=_AsWritten)


def spec_schema() -> Schema:
    """For the components that are registered. A spec with `meta.imports` may name others."""
    definitions: Schema = {}

    def described(model: type[Options]) -> Schema:
        definitions.update((schema := model_schema(model)).pop("$defs", {}))
        return schema

    def component(kind: registry.Kind, selector: str, added: list[type[Options]], default: str = "") -> Schema:
        """A name, or a block with the keys of the component that it names and those that algorithms add."""
        shared = dict(ChainMap(*(described(model)["properties"] for model in added)))
        classes, cases = registry.components(kind), []
        owned = {key for cls in classes.values() for key in options_of(cls).model_fields}
        contested = {key: shared.pop(key) for key in list(shared) if key in owned}  # a component's own form counts
        for name, cls in sorted(classes.items()):
            own = contested | described(options_of(cls))["properties"]
            named = {"properties": {selector: {"const": name}}, "required": [selector] * (name != default)}
            keys = dict.fromkeys([selector, *shared], True) | own
            cases.append({"if": named, "then": {"properties": keys, "additionalProperties": False}})
        name_schema = {"type": "string", "examples": sorted(classes)}
        return {"type": ["object", "string"], "properties": {selector: name_schema} | shared, "allOf": cases}

    algorithms = [cls for _, cls in sorted(registry.components("algorithm").items())]
    definitions["algorithm"] = component("algorithm", "name", [])
    definitions["memory"] = component("memory", "name", [cls.MemoryOptions for cls in algorithms])
    definitions["net"] = component("net", "type", [cls.NetOptions for cls in algorithms if cls.NetOptions], "MLPNet")
    definitions["critic_net"] = component("net", "type", [TrainingOptions])
    definitions |= {"env": described(EnvOptions), "meta": described(MetaOptions), "study": described(StudyOptions)}
    del definitions["env"]["required"]  # a study may name it
    demos = "A Minari dataset's id or path, or an .npz, HDF5, CSV or Parquet file."
    agent = _references(*AGENT_KEYS) | {"demos": {"type": ["string", "null"], "description": demos}}
    blocks = {
        "$schema": {"type": "string"},
        "name": {"type": "string", "description": "The start of the run folder's name."},
        "agent": _block(agent),
        **_references("env", "meta", "study"),
        "search": {"type": "object", "description": "Spec paths with a suffix, such as `env.num_envs__choice`."},
    }
    definitions["spec"] = _block(blocks) | {
        "anyOf": [
            {"required": ["env"], "properties": {"env": {"required": ["name"]}}},
            {"required": ["study"]},
        ],
        "if": {"required": ["meta"], "properties": {"meta": {"required": ["imports"]}}},
        "else": {"properties": {"agent": {"properties": {part: _known_names(part) for part in AGENT_KEYS}}}},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Lockstep Lab spec file",
        "type": "object",
        "if": {"anyOf": [{"required": ["agent"]}, {"required": ["env"]}]},
        "then": {"$ref": "#/$defs/spec"},
        "else": {"patternProperties": {r"^(_|\$schema$)": True}, "additionalProperties": {"$ref": "#/$defs/spec"}},
        "$defs": dict(sorted(definitions.items())),
    }


def _block(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": [], "additionalProperties": False}


def _references(*names: str) -> Schema:
    return {name: {"$ref": f"#/$defs/{name}"} for name in names}


def _known_names(part: Any) -> Schema:
    known = [*registry.components(part.removeprefix("critic_")), *[AUTO] * (part == "algorithm")]
    names, selector = {"enum": sorted(known)}, AGENT_KEYS[part]
    return {"if": {"type": "string"}, "then": names, "else": {"properties": {selector: names}}}
