"""Reading a run folder's files, which may be missing or half written while the run is in progress."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from lab.logs import read_log
from lab.storage import read_record

read_optional = read_record


def read_table(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    return read_log(path)
