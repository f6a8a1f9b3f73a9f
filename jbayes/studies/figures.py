"""The charts of a grid's table."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from jbayes.persistence.toml import Config
from jbayes.studies.base import Z95, Chart, Number, Series, Several
from jbayes.support.labels import listing

ESTIMATOR_FIGURES = ("bias", "rmse", "estimate")
_MOST_PANELS = 36
# Values that span more than these ratios get a logarithmic axis.
_LOG_X_RATIO, _LOG_Y_RATIO = 15, 100


class Plot(Config):
    """A study's `[plot]`: the columns along the axes, and those whose values each get a panel."""

    x: str | None = None
    y: Several[str] = []  # noqa: RUF012
    panels: Several[str] = []  # noqa: RUF012
    x_label: str = ""
    y_label: str = ""
    log_x: bool | None = None
    log_y: bool | None = None
    y_range: Annotated[list[Number], Field(min_length=2, max_length=2)] | None = None

    def check(self, labels: Sequence[dict[str, Any]], figures: Sequence[str]) -> None:
        """`labels` are those of the table's rows, and `figures` the columns that can be drawn."""
        axes = list(labels[0])
        for key, names, known in (
            ("x", [self.x] if self.x else [], axes),
            ("y", self.y, figures),
            ("panels", self.panels, axes),
        ):
            if unknown := [name for name in names if name not in known]:
                raise ValueError(f"plot.{key} has {unknown[0]!r}, but the choices are {listing(known) or 'none'}")
        if (count := len(_grouped(labels, self.panels)) * max(len(self.y), 1)) > _MOST_PANELS:
            raise ValueError(f"plot.panels would make {count:,} panels, and the limit is {_MOST_PANELS}")

    def chart(self, rows: Sequence[dict[str, Any]], axes: Sequence[str], default_y: Sequence[str]) -> Chart:
        """`axes` are the columns that tell the rows apart. Those that are neither x nor panels make the lines."""
        counts = {name: len({row[name] for row in rows}) for name in axes if name not in self.panels}
        # A number, if there is one, and of those the last with the most values.
        x = self.x or max(
            reversed(counts),
            key=lambda name: (counts[name] > 1, not isinstance(rows[0][name], str), counts[name]),
            default="",
        )
        lines = [name for name, count in counts.items() if name != x and count > 1]
        panels = [
            self._panel(own, x, y, lines)._replace(heading=heading)
            for heading, own in _grouped(rows, self.panels).items()
            for y in self.y or default_y
        ]
        return panels[0] if len(panels) == 1 else Chart("", "", [], panels=panels)

    def _panel(self, rows: Sequence[dict[str, Any]], x: str, y: str, lines: Sequence[str]) -> Chart:
        labels = list(dict.fromkeys(row.get(x, "") for row in rows))
        numeric = all(not isinstance(label, str) and np.isfinite(label) for label in labels)
        places = {label: label if numeric else index for index, label in enumerate(labels)}
        # A true figure is the same beside every estimator.
        groups = _grouped(rows, [name for name in lines if name != "estimator" or y in ESTIMATOR_FIGURES])
        # Markers stand side by side, so that equal values do not hide each other.
        step = 0 if numeric else min(0.08, 0.6 / len(groups))

        def series(label: str, own: Sequence[dict[str, Any]], name: str, shift: float) -> Series:
            xs, ys = np.array([places[row.get(x, "")] for row in own]) + shift, _numbers(own, name)
            return Series(label, xs, ys, *_interval(own, name), numeric and len(set(xs[np.isfinite(ys)])) > 1)

        shifts = step * (np.arange(len(groups)) - (len(groups) - 1) / 2)
        drawn = [series(label or y, own, y, shift) for (label, own), shift in zip(groups.items(), shifts, strict=True)]
        if (best := f"bayes_{y}") in rows[0] and len({(row.get(x), row[best]) for row in rows}) == len(labels):
            drawn.append(series(f"Bayes {y}", rows, best, 0))
        positive = (heights := _numbers(rows, y))[heights > 0]
        log_x = numeric and (_spans(labels, _LOG_X_RATIO, uneven=True) if self.log_x is None else self.log_x)
        log_y = y != "bias" and _spans(positive, _LOG_Y_RATIO) if self.log_y is None else self.log_y
        y_label = self.y_label or y + ", with 95% interval" * any(each.low is not None for each in drawn)
        ticks = None if numeric else [label if isinstance(label, str) else f"{label:g}" for label in labels]
        return Chart(self.x_label or x, y_label, drawn, log_x, log_y and len(positive) > 0, ticks, self.y_range)


def _grouped(rows: Sequence[dict[str, Any]], names: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
    """The rows, by their values of these columns in words."""
    groups = defaultdict(list)
    for row in rows:
        words = (row[name] if _is_self_explanatory(row[name]) else f"{name} = {row[name]}" for name in names)
        groups[", ".join(words)].append(row)
    return groups


def _is_self_explanatory(label: Any) -> bool:
    """Whether it can be understood without the name of its column."""
    return isinstance(label, str) and any(map(str.isalpha, label)) and label not in ("auto", "true")


def _numbers(rows: Sequence[dict[str, Any]], name: str) -> np.ndarray:
    return np.array([row.get(name) for row in rows], float)


def _interval(rows: Sequence[dict[str, Any]], y: str) -> tuple[Any, Any]:
    ends = ("rows_low", "rows_high") if y == "rows_needed" else ("low", "high")
    if ends[0] in rows[0] and y in ("rows_needed", "error", "risk"):
        low, high = (_numbers(rows, name) for name in ends)
    else:
        reach = Z95 * _numbers(rows, "stderr" if y in ("error", "risk") else f"{y}_stderr")
        low, high = _numbers(rows, y) - reach, _numbers(rows, y) + reach
    return (None, None) if np.isnan(low).all() else (low, high)


def _spans(values: Any, ratio: float, uneven: bool = False) -> bool:
    """Whether they are positive and far apart; and if `uneven`, not in equal steps."""
    steps = np.diff(np.unique(values))
    if not len(steps) or (uneven and np.allclose(steps, steps[0], atol=0)):
        return False
    return bool(min(values) > 0 and max(values) / ratio > min(values))


def curves_with_quantiles(table: pa.Table, x: str, x_label: str, labels: Sequence[str]) -> Chart:
    """A curve of the true error for each label, from equal blocks of the table's rows, and then the Bayes error."""
    names = x, "error", "q05", "q95", "bayes_error"
    xs, means, lows, highs, best = (table[name].to_numpy().reshape(len(labels), -1) for name in names)
    series = [*map(Series, labels, xs, means, lows, highs), Series("Bayes error", xs[0], best[0])]
    return Chart(x_label, "true error: mean, and 5% to 95%", series, log_x=True)
