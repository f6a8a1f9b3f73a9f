"""Tables in, `Scores` out."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from jbayes.classifier import Classifier
from jbayes.decisions import INVALID
from jbayes.densities.base import check_feature_count
from jbayes.dispatch import on_host
from jbayes.engine.rows import Rows
from jbayes.labels import Label, listing
from jbayes.tables import feature_rows, label_array, open_data

_FROM_DECISION = ("label", "action", "decision")
_PER_CLASS = ("posterior", "log_posterior", "log_likelihood")
OUTPUTS = (*_FROM_DECISION, *_PER_CLASS, "log_evidence", "risk")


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
    """The model's features in an array or `Frame`: by name if both have names, else in order."""
    rows, names = feature_rows(data, model.features, others)
    if model.features is None and names is not None and len(names) != model.n_features:
        raise ValueError(
            f"the model has {model.n_features} unnamed features and the table {len(names)} columns "
            f"({listing(names)}): select the columns, or name them with model.replace(features=...)"
        )
    check_feature_count(rows.shape, model.n_features)
    return rows


def score(model: Classifier, data: Any, outputs: Iterable[str] | None = None) -> Scores:
    """Compute `outputs` for every row of an array or a pandas, Polars or Arrow table, in one pass.

    Columns are matched to the model's features by name. The default outputs are `label` and `posterior`,
    and `action` too if the actions are not just the classes.

    >>> import jbayes as jb
    >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
    >>> jb.score(fish, {"id": [1, 2], "light": [3.0, 8.0]}).label
    array(['salmon', 'bass'], dtype=object)
    """
    chosen = choose_outputs(model, outputs)
    computed = frozenset("decision" if output in _FROM_DECISION else output for output in chosen)
    return Scores(model, chosen, on_host(model, computed, {"x": model_rows(model, open_data(data))}))
