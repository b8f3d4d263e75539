"""The names and the order that a reader has asked for a comparison's variants to have."""

import re
import unicodedata
from collections.abc import Mapping

from lab.core.errors import SpecError

_SCRIPTS = {
    "_": dict(zip("0123456789+-=()aehijklmnoprstuvx", "₀₁₂₃₄₅₆₇₈₉₊₋₌₍₎ₐₑₕᵢⱼₖₗₘₙₒₚᵣₛₜᵤᵥₓ", strict=True)),
    "^": dict(zip("0123456789+-=()in*", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁼⁽⁾ⁱⁿ*", strict=True)),
}
SIGNS = {"pm": "±", "times": "×", "leq": "≤", "geq": "≥", "to": "→", "infty": "∞", "cdot": "·", "dagger": "†"}
RAISED = {shown: sign + plain for sign, forms in _SCRIPTS.items() for plain, shown in forms.items() if shown != plain}


def checked(labels: Mapping[str, str] | None, math: bool) -> dict[str, str]:
    """With `math`, what stands between dollar signs becomes the characters that it means, which every form can show."""
    if not isinstance(labels or {}, Mapping):
        raise SpecError('labels: should be a dict, such as {"old name": "New name"}.')
    for label in (labels or {}).values():
        if not (isinstance(label, str) and label.strip() and label.isprintable()):
            raise SpecError(f"--label: a name should be some text on one line (it is {label!r:.40}).")
    if math and not labels:
        raise SpecError("--math: applies to the names that --label gives. Add --label NAME for each.")
    return {old: re.sub(r"\$(.+?)\$", _formula, new) if math else new for old, new in (labels or {}).items()}


def _formula(found: re.Match[str]) -> str:
    def symbol(command: re.Match[str]) -> str:
        name, case = command[1], "CAPITAL" if command[1][0].isupper() else "SMALL"
        try:
            return SIGNS.get(name) or unicodedata.lookup(
                f"GREEK {case} LETTER {name.removeprefix('var').upper().replace('LAMBDA', 'LAMDA')}"
            )
        except KeyError:
            raise SpecError(f"--math: \\{name} is unknown. Use Greek letters, {', '.join(SIGNS)}, _ and ^.") from None

    def script(raised: re.Match[str]) -> str:
        forms, text = _SCRIPTS[raised[1]], raised[2].strip("{}")
        return "".join(map(forms.__getitem__, text)) if forms.keys() >= set(text) else raised[1] + text

    return re.sub(r"([_^])(\{.*?\}|.)", script, re.sub(r"\\([A-Za-z]+)", symbol, found[1]))
