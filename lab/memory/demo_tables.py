"""Reads CSV and Parquet tables with a row for each step."""

import csv
import io
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes
from pandas.api.types import is_numeric_dtype

from lab.core.errors import SpecError
from lab.memory.demo_fields import Fields, field_of

_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_SEPARATORS = ",;\t| "
_MOST_TITLE_LINES = 100
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "verdadero"), "1"),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "faux", "falso"), "0"),
}
_DECIMAL_COMMA = r"[-+]?(?:0?,\d+|\d+,(?:\d{1,2}|\d{4,})|\d{4,},\d+|\d+,\d+e[-+]?\d+)"
"""A number whose comma cannot be one that separates thousands."""
_MIXED = "has a point, where other numbers have decimal commas. Use one mark, and none for thousands"


def read_csv(path: Path) -> Fields:
    decoded = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf).best()
    text = io.StringIO(str(decoded or "").lstrip("\ufeff").rstrip("\x1a"), newline=None).read()
    lines = text.split("\n", _MOST_TITLE_LINES)
    skipped, separator, names = _header(lines[:_MOST_TITLE_LINES])
    # The skipped lines stay as empty ones, so that rows keep their numbers. A spare column takes trailing separators.
    body = io.StringIO("\n" * skipped + "\n".join(lines[skipped:]))
    width, options = len(names), {"skipinitialspace": True, "skip_blank_lines": False, "low_memory": False}
    fix = "Correct it. If its numbers have decimal commas, save the table with semicolons between its cells."
    try:
        table = pd.read_csv(body, sep=separator, names=range(width + 1), **options)
    except pd.errors.ParserError as error:
        raise SpecError(f"a row does not fit the header ({str(error).split('error: ')[-1].strip()}). {fix}") from None
    table = table.set_axis(np.arange(1, len(table) + 1)).dropna(how="all")
    for row in table.index[table[width].notna()]:
        raise SpecError(f"row {row} has more cells than the header's {width}. {fix}")
    return _fields(names, table.drop(columns=width))


def read_parquet(path: Path) -> Fields:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        table = pq.ParquetFile(file).read(use_threads=False)
    while any(pa.types.is_struct(column.type) for column in table.columns):
        table = table.flatten()
    table = table.replace_schema_metadata()  # so that an index that pandas saved is a column like any other
    return _fields(table.column_names, table.to_pandas(use_threads=False).set_axis(np.arange(1, len(table) + 1)))


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The line and the separator that give the most known names: the count of lines up to it, and its cells."""

    def known(option: tuple[int, str, list[str]]) -> tuple[int, int]:
        return sum(field_of(name) is not None for name in option[2]), -_SEPARATORS.index(option[1])

    options = [
        (number, separator, [name.strip() for name in cells])
        for number, line in enumerate(lines, 1)
        for separator in _SEPARATORS
        for cells in csv.reader([line.lstrip("# ")], delimiter=separator, skipinitialspace=True)
        if len(cells) > 1
    ]
    best = max(options, key=known, default=None)
    if best is None or not known(best)[0]:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise SpecError(
            f"it has no header with names that the lab knows, and begins with {first[:200]!r}. "
            "Name its columns like this: obs_0,obs_1,action,reward,terminated,truncated."
        )
    return best


def _fields(names: list[str], table: pd.DataFrame) -> Fields:
    columns = {name: table.iloc[:, index] for index, name in enumerate(names) if field_of(name)}
    texts = {
        name: _cleaned(column)
        for name, column in columns.items()
        if not is_numeric_dtype(column) and not isinstance(next(iter(column.dropna()), 0), np.ndarray)
    }
    commas = any(text.str.fullmatch(_DECIMAL_COMMA).any() for text in texts.values())

    def read(name: str) -> np.ndarray:
        if names.count(name) > 1:
            raise SpecError(f"two columns are called {name!r}. Remove or rename one.")
        column, match = columns[name], field_of(name)
        if match and match[0] in ("episode", "env"):  # labels, which may be any text
            labels = pd.factorize(texts[name].where(texts[name] != "") if name in texts else column)[0]
            return np.where(labels < 0, np.nan, labels)
        if name in texts:
            return _numbers(name, texts[name], commas)
        if not is_numeric_dtype(column):
            return _stacked(name, column)
        if commas and column.dtype.kind == "f":  # as 1.234 for a thousand and more
            _refuse(name, column[column % 1 > 0], _MIXED)
        return column.to_numpy()

    return Fields(names, read, table.index.to_numpy())


def _cleaned(column: pd.Series) -> pd.Series:
    return column.astype("string[pyarrow]").fillna("").str.strip().str.lower().str.replace("−", "-")


def _numbers(name: str, text: pd.Series, commas: bool) -> np.ndarray:
    """From text such as 0,5 or TRUE, or [0.5, 1] as pandas writes a list. An empty cell gives NaN."""
    if text.str.match(r"\[|\(.*, ").any():  # (5) alone is an accountant's -5
        cells = text[text != ""].str.replace(r"[\[\](),]", " ", regex=True).str.split()
        numbers = _numbers(name, _cleaned(cells.explode()), commas=False)
        cells = pd.Series(np.split(numbers, cells.str.len().cumsum().to_numpy()[:-1]), cells.index)
        return _stacked(name, cells.reindex(text.index))
    plain = text.replace(_FLAGS | {"": "nan"})
    if commas:
        _refuse(name, text[text.str.contains(".", regex=False)], _MIXED)
        plain = plain.str.replace(",", ".")
    try:
        return plain.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
    except ValueError:
        wrong = text[pd.to_numeric(plain, errors="coerce").isna() & (plain != "nan")]
        if re.fullmatch(r"[-+\d.]+,[\d.,]+", wrong.iloc[0]):
            _refuse(name, wrong, "has a comma that may mark thousands. Write it with a decimal point alone")
        _refuse(name, wrong, "is not a number. Write plain numbers such as -1234.5, or remove the row")
        raise


def _stacked(name: str, column: pd.Series) -> np.ndarray:
    """From a column that holds a list in each cell. An empty cell gives NaN."""
    cells = column.dropna()
    lengths = cells.map(len)
    uneven = cells[lengths != (usual := lengths.iloc[0])]
    _refuse(name, uneven, f"does not have {usual} values, as the first row has. Give each step a row")
    values = np.concatenate(cells.to_numpy())
    if values.dtype == object:
        values = _stacked(name, pd.Series(values, cells.index.repeat(lengths)))
    values = values.reshape(len(cells), -1, *values.shape[1:])
    if len(cells) == len(column):
        return values
    filled = np.full((len(column), *values.shape[1:]), np.nan)
    filled[column.notna()] = values
    return filled


def _refuse(name: str, wrong: pd.Series, problem: str) -> None:
    if len(wrong):
        raise SpecError(f"in row {wrong.index[0]}, {name} is {str(wrong.iloc[0])[:60]!r}, which {problem}.")
