"""Validates a block, and puts what is wrong with it into the words of someone who writes JSON."""

import json
import re
from typing import Any, TypeVar

from pydantic import ValidationError

from lab.core import registry
from lab.core.errors import SpecError
from lab.core.options import Options
from lab.env.options import EnvOptions
from lab.net.optimizers import Adam
from lab.spec.meta_options import MetaOptions

Model = TypeVar("Model", bound=Options)
_REWORDINGS = {
    r"^Value error, |^Input |, unable to .*| or instance of .*|, got a number with .*| after validation.*": "",
    r"^(List|Tuple) should have": "should be a list of",
    r"a valid dictionary": "a block of keys",
    r"a valid integer": "a whole number",
    r"a valid boolean": "true or false",
    r"a valid string": "text",
    r"a valid (tuple|list)": "a list",
    r"a valid ": "a ",
    r"less than or equal to": "at most",
    r"greater than or equal to": "at least",
    r"\bFalse\b": "false",
}
_HINTS = {
    **dict.fromkeys(("meta.eval", "meta.eval.frequency"), "To turn evaluation off, set meta.eval.episodes to 0."),
    "meta.search_scheduler": "To prune by ASHA with its defaults, write {}.",
    "env": 'Write it as in {"name": "CartPole-v1"}.',
}


def validate(model: type[Model], values: dict[str, Any], path: str) -> Model:
    """Names the first problem. Where a key takes several types, pydantic reports one for each."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    first, where = problems[0], _place(problems[0], path)
    if first["type"] == "missing":
        raise SpecError(f"{where}: is required. Add it.")
    if first["type"] == "key":
        raise key_refusal(where, first["ctx"]["key"], first["msg"])
    wanted = [_reworded(problem["msg"]) for problem in problems if _place(problem, path) == where]
    message = ", or ".join(dict.fromkeys([wanted[0], *(text.removeprefix("should be ") for text in wanted[1:])]))
    raise value_refusal(where, first["input"], message)


def value_refusal(where: str, value: Any, message: str) -> SpecError:
    ending = "" if message.endswith((".", "?")) else f" (it is {as_json(value)})."
    return SpecError(f"{where}: {message}{ending} {_HINTS.get(where, '')}".rstrip())


def as_json(value: Any) -> str:
    """A value as it would be written in the spec."""
    return f"{json.dumps(value, ensure_ascii=False, default=str):.80}"


def key_refusal(where: str, key: str, message: str) -> SpecError:
    """For an unknown key that resembles none here, names the block that has it in place of listing the choices."""
    if message.startswith("unknown key"):
        algorithms = registry.components("algorithm").values()
        owners = list(dict.fromkeys(cls.__name__ for cls in algorithms if key in cls.Options.model_fields))
        homes: list[tuple[str, Any]] = [("env", EnvOptions), ("meta", MetaOptions)]
        for kind in ("algorithm", "memory", "net"):
            homes += [(f"agent.{kind}", getattr(cls, "Options", None)) for cls in registry.components(kind).values()]
        homes += [*(("agent.net", cls.NetOptions) for cls in algorithms), ("agent.net.optim_spec", Adam)]
        home = next((f"{at}.{key}" for at, model in homes if key in getattr(model, "model_fields", ())), where)
        if owners and where == f"agent.algorithm.{key}":
            message += f" It is a key of {', '.join(owners[:4])}, but not of this algorithm."
        elif home != where and "Did you mean" not in message:
            message = f"unknown key here. Did you mean '{home}'?"
    return SpecError(f"{where}: {message}")


def _place(problem: Any, path: str) -> str:
    """Without the labels that pydantic gives to the types that a key takes."""
    parts = [part for part in problem["loc"] if not re.search(r"\[|^(bool|float|int|str)$", str(part))]
    parts = [*problem["loc"], problem["ctx"]["key"]] if problem["type"] == "key" else parts
    return path + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)


def _reworded(text: str) -> str:
    for pattern, words in _REWORDINGS.items():
        text = re.sub(pattern, words, text)
    return text
