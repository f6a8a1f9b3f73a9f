"""Fitting to files, through summaries of their batches."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from jbayes.data.files.inputs import Inputs, OnProgress
from jbayes.data.files.paths import Paths
from jbayes.data.files.scan import scan
from jbayes.data.raster.opening import open_inputs, with_codes
from jbayes.data.summary import Needs, Summary
from jbayes.densities.fitter import Fitter
from jbayes.engine.cluster import Executor
from jbayes.fitting.fit import fit
from jbayes.fitting.groups import SummarizingGroups
from jbayes.fitting.summarize import fit_arguments
from jbayes.support.labels import Label, as_list, without_zero_fraction


def fit_files(
    data: Paths,
    label: str | int,
    density: str | Fitter = "auto",
    *,
    features: Iterable[str | int] | None = None,
    weights: str | int | None = None,
    groups: str | None = None,
    classes: Iterable[Any] | None = None,
    details: bool = False,
    profile: bool = True,
    priors: Any = None,
    loss: Any = None,
    reject_cost: float | None = None,
    actions: Iterable[Any] | None = None,
    ddof: float | None = None,
    shrinkage: float | str | None = None,
    pooling: float | None = None,
    smoothing: float | None = None,
    binarize: float | None = None,
    categorical: Iterable[Any] | None = None,
    components: int | Iterable[int] | None = None,
    starts: int | None = None,
    seed: int | None = None,
    df: float | None = None,
    bandwidth: Any = None,
    transform: str | None = None,
    executor: Executor = None,
    on_progress: OnProgress | None = None,
    ignore: Iterable[str | int] | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    missing: Iterable[str] | None = None,
    relabel: Mapping[Any, Any] | None = None,
) -> Any:
    """Fit a model to files of labelled rows, as `fit` does.

    The files are read once, in batches. `summarize_files` says which densities hold rows in memory.

    Args:
        data: files, as for `score_files`.
        label: the name or position of the class column. For images, an image of class codes.
        density: as for `fit`.
        features: the columns to use, by name or position. By default all that have no other use.
        weights: the name or position of a column of frequencies. For images, an image of them.
        groups: the name of a column, as for `fit`.
        classes: as for `fit`.
        details: as for `fit`.
        profile: as for `fit`.
        priors: as for `Classifier`.
        loss: as for `Classifier`.
        reject_cost: as for `Classifier`.
        actions: as for `Classifier`.
        ddof: as for `fit`.
        shrinkage: as for `fit`.
        pooling: as for `fit`.
        smoothing: as for `fit`.
        binarize: as for `fit`.
        categorical: as for `fit`.
        components: as for `fit`.
        starts: as for `fit`.
        seed: as for `fit`.
        df: as for `fit`.
        bandwidth: as for `fit`.
        transform: as for `fit`.
        executor: as for `score_files`.
        on_progress: as for `score_files`.
        ignore: as for `score_files`.
        delimiter: as for `score_files`.
        header: as for `score_files`.
        decimal: as for `score_files`.
        encoding: as for `score_files`.
        missing: as for `score_files`.
        relabel: new names for some labels, such as `{"Y": "yes"}`. Several may get one name, and None means no label.

    Returns:
        A `Classifier`; with `details`, that and its `FitDetails`.

    Raises:
        ValueError: when a file is damaged or lacks a column, an option does not apply to the density, or a class has
            too few rows.
        TemporaryError: when a store or a cluster is out of reach.

    Examples:
        >>> import tempfile, pathlib, jbayes as jb
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     data = pathlib.Path(folder, "train.csv")
        ...     _ = data.write_text("light,species\\n3,salmon\\n5,salmon\\n6,bass\\n8,bass\\n")
        ...     model = jb.fit_files(data, "species", "lda")
        >>> model.classes, model.features, model.density.means.tolist()
        (('bass', 'salmon'), ('light',), [[7.0], [4.0]])
    """
    fitter, policy = fit_arguments(given := locals())
    summary = file_summary(inputs := open_inputs(given), fitter.needs, features, profiles=profile, groups=groups)
    found = fit(summary, None, fitter, classes=classes, details=details, **policy)  # type: ignore[call-overload]
    return (with_codes(found[0], inputs), found[1]) if details else with_codes(found, inputs)


def summarize_files(
    data: Paths,
    label: str | int,
    density: str | Fitter = "qda",
    *,
    features: Iterable[str | int] | None = None,
    weights: str | int | None = None,
    groups: str | None = None,
    ddof: float | None = None,
    shrinkage: float | str | None = None,
    pooling: float | None = None,
    smoothing: float | None = None,
    binarize: float | None = None,
    categorical: Iterable[Any] | None = None,
    components: int | Iterable[int] | None = None,
    starts: int | None = None,
    seed: int | None = None,
    df: float | None = None,
    bandwidth: Any = None,
    transform: str | None = None,
    executor: Executor = None,
    on_progress: OnProgress | None = None,
    ignore: Iterable[str | int] | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    missing: Iterable[str] | None = None,
    relabel: Mapping[Any, Any] | None = None,
) -> Summary:
    """Reduce files of labelled rows to what a fit needs of them, as `summarize` does.

    For most densities the summary does not grow with the rows. Mixtures, Student, kernels, Ledoit-Wolf shrinkage and a
    `transform` hold all rows in memory, LDA and QDA those with a rare pattern of missing features, and "auto" a sample
    of bounded size.

    Args:
        data: files, as for `score_files`.
        label: the name or position of the class column. For images, an image of class codes.
        density: the density that will be fitted, as for `fit`.
        features: the columns to use, by name or position. By default all that have no other use.
        weights: the name or position of a column of frequencies. For images, an image of them.
        groups: the name of a column, as for `fit`.
        ddof: as for `fit`.
        shrinkage: as for `fit`.
        pooling: as for `fit`.
        smoothing: as for `fit`.
        binarize: as for `fit`.
        categorical: as for `fit`.
        components: as for `fit`.
        starts: as for `fit`.
        seed: as for `fit`.
        df: as for `fit`.
        bandwidth: as for `fit`.
        transform: as for `fit`.
        executor: as for `score_files`.
        on_progress: as for `score_files`.
        ignore: as for `score_files`.
        delimiter: as for `score_files`.
        header: as for `score_files`.
        decimal: as for `score_files`.
        encoding: as for `score_files`.
        missing: as for `score_files`.
        relabel: new names for some labels, such as `{"Y": "yes"}`. Several may get one name, and None means no label.

    Returns:
        A `Summary`. `fit` takes it, and `select_features` takes its `moments`. Summaries add.

    Raises:
        ValueError: when a file is damaged or lacks a column, or an option does not apply to the density.
        TemporaryError: when a store or a cluster is out of reach.

    Examples:
        >>> import tempfile, pathlib, jbayes as jb
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     data = pathlib.Path(folder, "train.csv")
        ...     _ = data.write_text("light,species\\n3,salmon\\n5,salmon\\n6,bass\\n8,bass\\n")
        ...     summary = jb.summarize_files(data, "species", "lda")
        >>> jb.fit(summary).density.means.tolist()
        [[7.0], [4.0]]
    """
    fitter = fit_arguments(given := locals())[0]
    return dataclasses.replace(file_summary(open_inputs(given), fitter.needs, features, groups=groups), fitter=fitter)


def file_summary(
    inputs: Inputs, needs: Needs, features: Any, profiles: bool = False, groups: str | None = None
) -> Summary:
    """What a fit needs of the given features, or of all columns that have no other use."""
    # Whether labels from text are numbers is known only when all are read, so those files are added up apart.
    totals: dict[bool, Any] = defaultdict(int)
    job = SummarizingGroups(needs, as_list(features) or None, profiles=profiles, groups=groups)
    with closing(scan(inputs, job)) as outcomes:
        for table, outcome in outcomes:
            totals[inputs.has_text_labels(table)] += outcome.result
    return functools.reduce(
        Summary.__add__, (own.renamed(as_whole_numbers, _as_levels) if text else own for text, own in totals.items())
    )


def as_whole_numbers(labels: Sequence[Label]) -> Sequence[Label]:
    """Labels read as text become integers if that loses nothing: "7" and "7.0" do, and "007" does not."""
    plain = [without_zero_fraction(str(label)) for label in labels]
    try:
        numbers = list(map(int, plain))
    except ValueError:
        return labels
    return numbers if list(map(str, numbers)) == plain else labels


def _as_levels(levels: Sequence[Label]) -> Sequence[Label]:
    """Categories read as text may be booleans too, as they would be in Parquet."""
    words = [str(level).lower() for level in levels]
    return [word == "true" for word in words] if {*words} <= {"true", "false"} else as_whole_numbers(levels)
