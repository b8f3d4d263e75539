"""Validates a block, and puts what is wrong with it into the words of someone who writes JSON."""

import json
import re
from typing import Any, TypeVar

from pydantic import ValidationError

from lab.core import registry
from lab.core.errors import SpecError
from lab.core.options import Options
from lab.net.optimizers import Adam
from lab.spec.env_options import EnvOptions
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
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise SpecError(_explain(error, path)) from None


def unknown_key(path: str, key: str, fix: str) -> SpecError:
    where = f"{path}.{key}" if path else key
    return SpecError(f"{where}: {_with_home(key, f'unknown key. {fix}', where)}")


def _explain(error: ValidationError, path: str) -> str:
    """The first problem, as `path: what is wrong`. Where a key takes several types, pydantic reports one for each."""
    first = error.errors()[0]
    where = _place(first, path)
    if first["type"] == "missing":
        return f"{where}: is required. Add it."
    if first["type"] == "key":
        return f"{where}: {_with_home(first['ctx']['key'], first['msg'], where)}"
    wanted = [_reworded(problem["msg"]) for problem in error.errors() if _place(problem, path) == where]
    message = ", or ".join(dict.fromkeys([wanted[0], *(text.removeprefix("should be ") for text in wanted[1:])]))
    ending = "" if message.endswith((".", "?")) else f" (it is {as_json(first['input'])})."
    return f"{where}: {message}{ending}{hint(where)}"


def hint(path: str) -> str:
    """What someone who gave `path` a wrong value most likely wanted."""
    return f" {_HINTS[path]}" if path in _HINTS else ""


def as_json(value: Any) -> str:
    """A value as it would be written in the spec."""
    return f"{json.dumps(value, ensure_ascii=False, default=str):.80}"


def _with_home(key: str, message: str, where: str) -> str:
    """For an unknown key that resembles none here, names the block that has it in place of listing the choices."""
    if where == f"agent.algorithm.{key}" and message.startswith("unknown key"):
        owners = [cls.__name__ for cls in registry.components("algorithm").values() if key in cls.Options.model_fields]
        if owners:
            return f"{message} It is a key of {', '.join(list(dict.fromkeys(owners))[:4])}, but not of this algorithm."
    if not message.startswith("unknown key") or "Did you mean" in message:
        return message
    homes: list[tuple[str, type[Options]]] = [("env", EnvOptions), ("meta", MetaOptions)]
    for kind in ("algorithm", "memory", "net"):
        homes += [(f"agent.{kind}", getattr(cls, "Options", Options)) for cls in registry.components(kind).values()]
    homes += [("agent.net", cls.NetOptions or Options) for cls in registry.components("algorithm").values()]
    homes += [("agent.net.optim_spec", Adam)]
    home = next((home for home, model in homes if key in getattr(model, "model_fields", ())), None)
    return f"unknown key here. Did you mean '{home}.{key}'?" if home and f"{home}.{key}" != where else message


def _place(problem: Any, path: str) -> str:
    if problem["type"] == "key":
        parts = [*problem["loc"], problem["ctx"]["key"]]
    else:
        parts = [part for part in problem["loc"] if not _is_type_label(part)]
    return path + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)


def _is_type_label(part: str | int) -> bool:
    return isinstance(part, str) and ("[" in part or part in ("bool", "float", "int", "str"))


def _reworded(text: str) -> str:
    for pattern, words in _REWORDINGS.items():
        text = re.sub(pattern, words, text)
    return text
