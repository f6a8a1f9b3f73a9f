"""Tables in, `Scores` out."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from jbayes.classifier import Classifier
from jbayes.decisions import INVALID, reject_outliers
from jbayes.densities.base import check_feature_count, levels_of
from jbayes.dispatch import on_host
from jbayes.engine.rows import Rows
from jbayes.labels import Label, listing
from jbayes.policy import REJECT
from jbayes.tables import Frame, array_frame, as_matrix, label_array, open_data

_FROM_DECISION = ("label", "action", "decision")
_PER_CLASS = ("posterior", "log_posterior", "log_likelihood")
OUTPUTS = (*_FROM_DECISION, *_PER_CLASS, "log_evidence", "risk", "typicality", "n_missing")


class Scores:
    """One NumPy array for each output of `score`. An output that was not asked for is None.

    `label` has the classes' type, and `action` is text. Where a row has neither, they hold None, and are
    then arrays of objects.
    """

    def __init__(self, model: Classifier, outputs: tuple[str, ...], arrays: dict[str, np.ndarray]) -> None:
        self.outputs = outputs
        self._model = model
        self._arrays = arrays
        self.decision = arrays.get("decision")
        self.posterior = arrays.get("posterior")
        self.log_posterior = arrays.get("log_posterior")
        self.log_likelihood = arrays.get("log_likelihood")
        self.log_evidence = arrays.get("log_evidence")
        self.risk = arrays.get("risk")
        self.typicality = arrays.get("typicality")
        self.n_missing = arrays.get("n_missing")

    @cached_property
    def label(self) -> np.ndarray | None:
        return self._decoded("label")

    @cached_property
    def action(self) -> np.ndarray | None:
        return self._decoded("action")

    def _names(self, output: str) -> list[Label | None]:
        """What each decision stands for. `INVALID` indexes the last entry."""
        model = self._model
        if output == "action":
            return [*map(str, model.actions), None]
        return [*(None if index is None else model.classes[index] for index in model.action_classes), None]

    def _decoded(self, output: str) -> np.ndarray | None:
        if self.decision is None:
            return None
        names = self._names(output)
        named = np.array([name is not None for name in names])
        typed = label_array(names).drop_null()
        if pa.types.is_string(typed.type) or not named[self.decision].all():
            return np.array(names, object)[self.decision]
        table = typed.to_numpy(zero_copy_only=False)
        return table[np.cumsum(named) - 1][self.decision]

    def to_arrow(self) -> pa.Table:
        """A table with columns `label`, `posterior_<class>`, `risk_<action>` and so on."""
        columns = {}
        for output in self.outputs:
            if output in ("label", "action"):
                decision = self._arrays["decision"]
                columns[output] = label_array(self._names(output)).take(pa.array(decision, mask=decision == INVALID))
            elif (values := self._arrays[output]).ndim == 1:
                columns[output] = values
            else:
                names = self._model.actions if output == "risk" else self._model.classes
                columns |= {f"{output}_{name}": column for name, column in zip(names, values.T, strict=True)}
        return pa.table(columns)

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def __repr__(self) -> str:
        return f"Scores({len(self):,} rows: {', '.join(self.outputs)})"


def choose_outputs(model: Classifier, outputs: Iterable[str] | None) -> tuple[str, ...]:
    if outputs is None:
        return ("label", "posterior") if model.actions == model.classes else ("label", "action", "posterior")
    chosen = tuple(dict.fromkeys([outputs] if isinstance(outputs, str) else outputs))
    if not chosen or not set(chosen) <= set(OUTPUTS):
        raise ValueError(f"outputs are [{listing(chosen)}], but must be one or more of {listing(OUTPUTS)}")
    return chosen


def model_rows(model: Classifier, data: Any, others: Sequence[Any] = ()) -> Rows:
    """The model's features in an array or `Frame`: by name if both have names, else in order.

    `others` may name columns that are not features.
    """
    levels, features = levels_of(model.density), model.features
    if not isinstance(data, Frame):
        if not any(levels):
            check_feature_count((rows := as_matrix(data)).shape, model.n_features)
            return rows
        data, features = array_frame(data), None
        check_feature_count((len(data), len(data.names)), model.n_features)
    positions = data.feature_positions(features, others)
    if len(positions) != model.n_features:
        raise ValueError(
            f"the model has {model.n_features} unnamed features and the table {len(positions)} columns "
            f"({listing(data.names)}): select the columns, or name them with model.replace(features=...)"
        )
    return data.numbers(positions, levels)


def with_reject_action(model: Classifier) -> Classifier:
    """The model, with a reject action that only outliers take if it has none."""
    return model if REJECT in model.actions else model.derived("rejects", lambda: model.replace(reject_cost=np.inf))


def score_rows(
    model: Classifier, rows: Rows, outputs: set[str], outlier_level: float | None = None
) -> dict[str, np.ndarray]:
    """Arrays for these outputs, with NaN taken as a feature that was not measured."""
    screened = outlier_level is not None and "decision" in outputs
    arrays = on_host(model, frozenset(outputs | {"typicality"} if screened else outputs), {"x": rows}, missing=True)
    if outlier_level is not None and screened:
        arrays["decision"] = reject_outliers(arrays["decision"], arrays["typicality"], outlier_level, model.actions)
    return arrays


def score(
    model: Classifier, data: Any, outputs: Iterable[str] | None = None, *, outlier_level: float | None = None
) -> Scores:
    """Compute `outputs` for every row of an array or a pandas, Polars or Arrow table, in one pass.

    Columns are matched to the model's features by name. The default outputs are `label` and `posterior`,
    and `action` too if the actions are not just the classes. A null, a NaN or an unseen category is a feature
    that was not measured, and is integrated out. Rows whose `typicality` is below `outlier_level` are rejected.

    >>> import jbayes as jb
    >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
    >>> jb.score(fish, {"id": [1, 2], "light": [3.0, 8.0]}).label
    array(['salmon', 'bass'], dtype=object)
    """
    model = model if outlier_level is None else with_reject_action(model)
    chosen = choose_outputs(model, outputs)
    computed = {"decision" if output in _FROM_DECISION else output for output in chosen}
    return Scores(model, chosen, score_rows(model, model_rows(model, open_data(data)), computed, outlier_level))
