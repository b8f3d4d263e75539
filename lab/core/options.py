"""The base of every options model, and the value types that they share."""

import contextlib
import functools
import operator
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SerializeAsAny, model_validator
from pydantic_core import PydanticCustomError

from lab.core.errors import suggest

Value = TypeVar("Value")
_PER_ROW = object()
PerRow: TypeAlias = Annotated[Value, _PER_ROW]
"""Marks an option that changes no shape and no timing, so that trials which differ in it can share a batch."""


def key_error(key: object, message: str) -> PydanticCustomError:
    """A validation error that points at one key of the block being validated."""
    return PydanticCustomError("key", "{message}", {"key": str(key), "message": message})


class Options(BaseModel):
    """Typed, documented settings. A docstring under a field is its documentation."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )
    varies_whole: ClassVar[bool] = False
    """Whether each row can have a block of its own, and not only its own `PerRow` keys."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys_and_complete_blocks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in (key for key in given if key not in cls.model_fields):
            raise key_error(key, f"unknown key. {suggest(key, cls.model_fields)}")
        completed = dict(given)
        for key, field in cls.model_fields.items():
            default, kind = field.default, field.annotation
            if key in given and isinstance(default, Options):
                completed[key] = _over_default(given[key], default.model_dump(exclude_unset=True))
            elif isinstance(default, dict) and isinstance(kind, type) and issubclass(kind, Options):
                completed[key] = _over_default(given.get(key, {}), default)  # written as a spec would have it
        return completed

    def idle_keys(self) -> dict[str, str]:
        """The keys that other keys of this block leave without effect, each with the reason."""
        return {}


def per_row_keys(model: type[Options]) -> list[str]:
    return [key for key, field in model.model_fields.items() if any(mark is _PER_ROW for mark in field.metadata)]


def idle_if(condition: object, reason: str, *keys: str) -> dict[str, str]:
    """A part of what `idle_keys` or `idle_settings` returns: under `condition`, these keys have no effect."""
    return dict.fromkeys(keys if condition else (), reason)


def _over_default(value: Any, default: Any) -> Any:
    """A block without a name of its own adjusts the default block instead of replacing it."""
    if isinstance(value, dict) and isinstance(default, dict) and "name" not in value:
        return default | value
    return value


def over_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return defaults | {key: _over_default(value, defaults.get(key)) for key, value in given.items()}


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    if isinstance(value, str):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(value)
    return value


Real = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=0, le=2**53), BeforeValidator(_number)]
PositiveCount = Annotated[int, Field(ge=1, le=2**53), BeforeValidator(_number)]


def count_up_to(limit: int) -> tuple[Any, ...]:
    """Annotations for `Annotated[int, *count_up_to(limit)]`."""
    return Field(ge=1, le=limit), BeforeValidator(_number)


def match_name(name: Any, known: Iterable[str]) -> str:
    """`name` in the letter case that `known` has it."""
    known = list(known)
    for candidate in known:
        if isinstance(name, str) and candidate.lower() == name.strip().lower():
            return candidate
    raise ValueError(f"unknown name {name!r}. {suggest(name, known)}")


def one_of(*models: type[Options]) -> tuple[Any, ...]:
    """Annotations that pick among `models` by a block's `name`. The first is the default."""
    by_name = {model.model_fields["name"].default: model for model in models}

    def choose(value: Any) -> Any:
        if isinstance(value, str):
            value = {"name": value}
        if not isinstance(value, dict):
            return value
        try:
            name = match_name(value.get("name", next(iter(by_name))), by_name)
        except ValueError as error:
            raise key_error("name", str(error)) from None
        return by_name[name].model_validate(value | {"name": name})

    return BeforeValidator(choose, json_schema_input_type=functools.reduce(operator.or_, models)), SerializeAsAny()
