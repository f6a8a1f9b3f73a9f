"""Summaries of rows in memory, and the arguments that every way to fit shares."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jbayes.data.moments import Moments
from jbayes.data.summary import Needs, Summarizing, Summary
from jbayes.data.traced import traced_moments
from jbayes.decision.row_policy import refuse_columns
from jbayes.densities.fitter import Fitter
from jbayes.densities.registry import choose_fitter
from jbayes.fitting.groups import SummarizingGroups
from jbayes.fitting.preparation import split_transform, with_transform
from jbayes.pytree import is_traced

POLICY = ("priors", "loss", "reject_cost", "actions")
# The options that the public functions name. Any other is given by making its `Fitter`.
OPTIONS = (
    "ddof",
    "shrinkage",
    "pooling",
    "smoothing",
    "binarize",
    "categorical",
    "components",
    "starts",
    "seed",
    "df",
    "bandwidth",
)


def fit_arguments(given: Mapping[str, Any]) -> tuple[Fitter, dict[str, Any]]:
    """From a public function's arguments by name: the fitter, and the arguments for `Classifier`."""
    refuse_columns(given)
    density, transform = split_transform(given["density"])
    fitter = choose_fitter(density, {name: given.get(name) for name in OPTIONS})
    fitter = with_transform(fitter, transform if given.get("transform") is None else given["transform"])
    return fitter, {name: given[name] for name in POLICY if given.get(name) is not None}


def summarize(
    x: Any,
    y: Any,
    density: str | Fitter = "qda",
    *,
    weights: Any = None,
    groups: Any = None,
    features: Iterable[Any] | None = None,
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
) -> Summary:
    """Summarise a batch of rows for `fit`. Add the batches' summaries, and fit the sum.

    A summary holds moments and level counts. For "lda" and "qda" it also keeps the rows with a missing feature,
    condensed to a few where many lack the same features. For "mixture", "student", "kernel" and Ledoit-Wolf
    shrinkage, or with a `transform`, it keeps all rows; and for "auto" a sample of bounded size.

    Args:
        x: an array, a sparse matrix or a frame.
        y: as for `fit`.
        density: as for `fit`.
        weights: as for `fit`.
        groups: as for `fit`. A group may have rows in several batches.
        features: as for `fit`.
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

    Returns:
        A `Summary`. It remembers its density and options, which `fit` uses unless it is given others.

    Raises:
        ValueError: when a cell is infinite or outside the density's support, or an option does not apply to it.

    Examples:
        >>> import jbayes as jb
        >>> batches = [{"colour": ["red", "blue"], "y": [0, 1]}, {"colour": ["red", "red"], "y": [0, 1]}]
        >>> total = sum(jb.summarize(batch, "y", "naive") for batch in batches)
        >>> jb.fit(total, smoothing=0).density.tables[0]
        array([[0. , 1. ],
               [0.5, 0.5]])
    """
    fitter = fit_arguments(locals())[0]
    summary = SummarizingGroups(fitter.needs, features, groups=groups).on(x, y, weights)
    return dataclasses.replace(summary, fitter=fitter)


def moments(
    x: Any,
    y: Any,
    weights: Any = None,
    *,
    classes: Iterable[Any] | None = None,
    features: Iterable[Any] | None = None,
    diagonal: bool = False,
    pooled: bool = False,
) -> Moments:
    """The count, mean and scatter of each class in an array or frame, in float64.

    With weights w, a class's scatter is the sum of `w (x - mean) (x - mean)'` over its rows. Rows with no label are
    left out and counted, and so are rows with a missing feature unless `diagonal`. With `classes` and integer labels
    the function traces.

    Args:
        x: an array (n, d) or a frame of numbers.
        y: as for `fit`.
        weights: as for `fit`.
        classes: as for `fit`.
        features: as for `fit`.
        diagonal: keep only the scatters' diagonals, which is all that naive Bayes needs.
        pooled: keep one `pooled_scatter` in place of each class's `scatter`, which is all that LDA needs.

    Returns:
        `Moments`, which add over batches. `fit` and `select_features` take them.

    Raises:
        ValueError: when a cell is infinite or is text, or both `diagonal` and `pooled` are set.

    Examples:
        >>> import jbayes as jb
        >>> (jb.moments([[1.0], [2.0]], ["a", "b"]) + jb.moments([[3.0]], ["a"])).means
        array([[2.],
               [2.]])
    """
    if diagonal and pooled:
        raise ValueError("diagonal moments have no products to pool: pass diagonal=True or pooled=True, not both")
    if holds_tracers(x, y, weights):
        return traced_moments(x, y, weights, classes, features, diagonal, pooled)
    found = Summarizing(Needs(products=not diagonal, pooled=pooled), features, classes).on(x, y, weights).moments
    return found.pool() if pooled else found


def traced_summary(x: Any, y: Any, weights: Any, classes: Any, features: Any, fitter: Fitter) -> Summary:
    """What the fitter needs of traced rows."""
    check_traces(fitter)
    needs = fitter.needs
    found = traced_moments(x, y, weights, classes, features, not needs.products, needs.pooled, needs.rows == "all")
    return Summary(found, found.features)


def check_traces(fitter: Fitter) -> None:
    if not fitter.traces:
        raise ValueError("only 'lda', 'qda' and 'naive' fits trace, and with no transform")


def holds_tracers(*values: Any) -> bool:
    # Long lists and dicts of columns would be slow to search, and never hold any.
    return is_traced([value for value in values if isinstance(value, jax.Array)])
