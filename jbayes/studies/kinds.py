"""Reading and running a study file."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic import ConfigDict

from jbayes.engine.cluster import Executor, connected
from jbayes.persistence.toml import Config, checked, read_toml
from jbayes.studies.base import Chart, Context, Study
from jbayes.studies.checkpoint import Checkpoint
from jbayes.studies.grid import Grid, LearningCurve
from jbayes.studies.peaking import Peaking
from jbayes.studies.selection_bias import SelectionBias
from jbayes.studies.sweeps import ModelComparison, RejectCostSweep, SnrSweep
from jbayes.support.labels import listing
from jbayes.support.reprs import brief
from jbayes.support.stores import as_path

# By the name that a file gives as `kind`.
KINDS: dict[str, type[Study]] = {
    "grid": Grid,
    "snr": SnrSweep,
    "models": ModelComparison,
    "reject_cost": RejectCostSweep,
    "learning_curve": LearningCurve,
    "peaking": Peaking,
    "selection_bias": SelectionBias,
}


@brief
class StudyResults(NamedTuple):
    """The result of `run_study`.

    Attributes:
        title: the study's `title`, or else its file's name.
        table: its figures, as a PyArrow table.
        chart: its plot, for `jbayes.plot.draw`.
    """

    title: str
    table: pa.Table
    chart: Chart


class _Kind(Config):
    model_config = ConfigDict(extra="ignore")
    kind: str


def run_study(
    path: str | os.PathLike[str] | Mapping[str, Any],
    *,
    on_progress: Callable[[float], None] | None = None,
    executor: Executor = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> StudyResults:
    """Run a simulation study. The table is the same on any cores or executor, and however often it was resumed.

    Args:
        path: a TOML study; or its keys as a dict, whose paths are then relative to the current folder.
        on_progress: called with the share of the work that is done.
        executor: a Dask client, a scheduler's address or a `concurrent.futures.Executor` to do the work.
        checkpoint: a local file that keeps each finished piece of work, so that the same call goes on after a kill.

    Returns:
        The `title`, the `table` as PyArrow, and the `chart` for `jbayes.plot.draw`.

    Raises:
        ValueError: when a key is unknown, missing or wrong, a file is absent, or no training set can be fitted.

    Examples:
        >>> import jbayes as jb
        >>> study = {"kind": "grid", "truth": {"problem": "psk", "points": 2}, "grid": {"truth.snr_db": [0, 10]}}
        >>> [f"{error:.3g}" for error in jb.run_study(study).table["error"].to_pylist()]
        ['0.0786', '3.87e-06']
    """
    file = None if isinstance(path, Mapping) else as_path(path)
    if file and not file.is_file():
        raise ValueError(f"there is no study file {file}")
    kept = Checkpoint(checkpoint)
    try:
        table = read_toml(file) if file else _as_toml(path)
        kind = checked(table, _Kind).kind
        if kind not in KINDS:
            raise ValueError(f"kind is {kind!r}, but must be one of {listing(list(KINDS))}")
        study = checked(table, KINDS[kind])
        kept.depend_on(repr({key: value for key, value in table.items() if key not in ("title", "plot")}).encode())
        with connected(executor) as executor:
            folder = file.parent if file else Path()
            results = study.run(Context(folder, on_progress or (lambda share: None), executor, kept))
    except ValueError as error:
        raise ValueError(f"{file}: {error}" if file else str(error)) from None
    return StudyResults(study.title or (file.stem if file else ""), *results)


def _as_toml(value: Any) -> Any:
    """With arrays, tuples, ranges and paths as a file would hold them."""
    if isinstance(value, Mapping):
        return {str(key): _as_toml(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_as_toml, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
