"""Tables in, `Scores` out."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jbayes.data.batch import Batch, read_batch
from jbayes.data.columns import label_array, labels_at
from jbayes.data.pixels import Placement, with_observed
from jbayes.decision.classifier import Classifier
from jbayes.decision.host import compute_on_host
from jbayes.decision.monitor import DriftWarning, Monitor
from jbayes.decision.outputs import OUTPUTS, UNROUNDED
from jbayes.decision.policy import REJECT, is_zero_one, read_outlier_level
from jbayes.decision.row_policy import apply_policy
from jbayes.decision.rule import INVALID, reject_outliers
from jbayes.support.labels import as_list, as_names, find_labels, listing

TABULAR = tuple(name for name, output in OUTPUTS.items() if output.tabular)
_USUAL_TOP, _USUAL_REASONS = 5, 4
# With fewer rows, looking for drift would take longer than scoring them.
_FEWEST_CHECKED = 1000


class Scores:
    """The result of `score`. Each output is a NumPy array, or None if it was not computed.

    Where a row has no class, action or reason, the array holds None, and so is one of objects.

    Attributes:
        label: (n,), the class that the action names, in the classes' type.
        action: (n,), the action's name, as text.
        decision: (n,), the action's index, or `INVALID`.
        posterior: (n, C), `P(j|x)`.
        log_posterior: (n, C), its logarithm.
        top: (n, k), the most probable classes, in order.
        top_posterior: (n, k), their posteriors.
        risk: (n, A), `R(a|x)`.
        log_likelihood: (n, C), `log p(x|j)`.
        log_evidence: (n,), `log p(x)`.
        typicality: (n,), as `Classifier.typicality` gives it.
        n_missing: (n,), how many features were integrated out.
        reasons: (n, k), the features that most favour the likeliest class over the next.
        reason_weights: (n, k), what each adds to those log odds.
        reason_for: (n,), the likeliest class.
        reason_against: (n,), the next.
        action_reasons: (n, k), the features that most favour the action over another.
        action_reason_weights: (n, k), their weights.
        action_reason_against: (n,), that other action.
        outputs: the names of the outputs that `to_arrow` gives.
        moved: the features that have plainly moved since training, if `score` has checked.

    Examples:
        >>> import jbayes as jb
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"])
        >>> scores = jb.score(fish, [[5.5], [8.0]])
        >>> scores.posterior.round(3)
        array([[0.5  , 0.5  ],
               [0.001, 0.999]])
        >>> scores.to_arrow().column_names
        ['label', 'posterior_salmon', 'posterior_bass']
    """

    moved: tuple[str, ...] = ()

    def __init__(self, model: Classifier, outputs: tuple[str, ...], arrays: dict[str, np.ndarray]) -> None:
        self.outputs, self._model, self._arrays = outputs, model, arrays

    def __getattr__(self, name: str) -> Any:
        if name not in TABULAR:
            raise AttributeError(f"there is no output {name!r}: the outputs are {listing(TABULAR)}")
        names, indices = self._coded(name)
        return vars(self).setdefault(name, self._arrays.get(name) if indices is None else _decoded(names, indices))

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *TABULAR})

    def _coded(self, name: str) -> tuple[list[Any], Any]:
        """For an output of labels: the labels and a last None, which `INVALID` indexes; and any computed indices."""
        if names_of := OUTPUTS[name].names:
            return [*names_of(self._model), None], self._arrays.get("decision")
        if (indexed := OUTPUTS[name].indexes) and name in self._arrays:
            return [*indexed(self._model), None], self._arrays[name]
        return [], None

    def _placed(self, placement: Placement) -> "Scores":
        """Shaped like the image whose pixels the rows are. A pixel with no data has NaN, or `INVALID`."""
        fills = {name: INVALID if own.dtype.kind == "i" else np.nan for name, own in self._arrays.items()}
        fills["n_missing"] = self._model.n_features
        arrays = {name: placement.spread(own, fills[name]) for name, own in self._arrays.items()}
        return Scores(self._model, self.outputs, arrays)

    def computed(self, name: str) -> np.ndarray:
        """An output as numbers.

        Args:
            name: one of `outputs`.

        Returns:
            Its array. Classes, actions and features come as indices, or `INVALID`; `label` gives the action's.
        """
        return self._arrays["decision" if OUTPUTS[name].names else name]

    def to_arrow(self, *, dictionary: bool = False) -> pa.Table:
        """The outputs as one table, which pandas and Polars can read.

        Args:
            dictionary: whether text labels come as dictionary arrays, if there are at most 1,000 different ones.

        Returns:
            A `pyarrow.Table` with the columns `label`, `posterior_<class>`, `risk_<action>`, `top_1` and so on.
        """
        return pa.table(self._columns(dictionary))

    def _columns(self, dictionary: bool) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for name in self.outputs:
            (labels, indices), axis = self._coded(name), OUTPUTS[name].axis
            values = self._arrays[name] if indices is None else indices
            values = values.reshape(-1, *values.shape[-1:] * bool(axis))
            own = {name: values}
            if axis:
                suffixes = range(1, values.shape[1] + 1) if axis in ("ranks", "reasons") else getattr(self._model, axis)
                stem = name.removesuffix("s")
                own = {f"{stem}_{suffix}": column for suffix, column in zip(suffixes, values.T, strict=True)}
            if labels:
                own = {key: labels_at(labels[:-1], each, dictionary) for key, each in own.items()}
            elif axis == "reasons":
                own = {key: pa.array(each, from_pandas=True) for key, each in own.items()}
            columns |= own
        return columns

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def __repr__(self) -> str:
        return f"Scores({len(self):,} rows: {', '.join(self.outputs)})"


def _decoded(names: list[Any], indices: np.ndarray) -> np.ndarray:
    named, typed = np.array([name is not None for name in names]), label_array(names).drop_null()
    if pa.types.is_string(typed.type) or not named[indices].all():
        return np.array(names, object)[indices]
    return typed.to_numpy(zero_copy_only=False)[np.cumsum(named) - 1][indices]


def _choose_outputs(
    model: Classifier, outputs: Iterable[str] | None, top: Any, reasons: Any, instead_of: Any, loss_by_row: bool
) -> tuple[str, ...]:
    for name, count, example in ("top", top, "classes, such as 5"), ("reasons", reasons, "features, such as 4"):
        if count is not None and (isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1):
            raise ValueError(f"`{name}=` is {count!r}, but must be a number of {example}")
    if outputs is None:
        outputs = ["label", *["action"] * (model.actions != model.classes), "posterior" if top is None else "top"]
    outputs = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else [outputs]
    if not outputs or not all(isinstance(name, str) and name in TABULAR for name in outputs):
        raise ValueError(f"outputs are [{listing(outputs)}], but must be one or more of {listing(TABULAR)}")
    leaders = [OUTPUTS[name].leader or name for name in outputs] + ["top"] * bool(top)
    if instead_of is not None:
        leaders.append("action_reasons")
    if reasons is not None and not {"reasons", "action_reasons"} & {*leaders}:
        takes_likeliest = not loss_by_row and model.actions == model.classes and is_zero_one(model.loss)
        leaders += ["reasons"] if takes_likeliest else ["reasons", "action_reasons"]
    if {"reasons", "action_reasons"} & {*leaders} and min(model.n_classes, len(model.actions)) < 2:
        raise ValueError("reasons need two classes or more, and two actions or more")
    return tuple(
        name for leader in dict.fromkeys(leaders) for name in OUTPUTS if leader in (name, OUTPUTS[name].leader)
    )


def _action_index(model: Classifier, action: Any) -> int | None:
    index = None if action is None else find_labels([action], model.actions, loose=True)[0]
    if action is not None and index is None:
        raise ValueError(f"`instead_of=` is {action!r}, but the actions are {listing(model.actions)}")
    return index


class Scorer:
    """The arguments of `score` other than the data, checked once for any number of batches."""

    # The results' type, if it is not to follow from the rows'.
    dtype: np.dtype | None = None

    def __init__(
        self,
        model: Classifier,
        outputs: Iterable[str] | None = None,
        policy: Mapping[str, Any] | None = None,
        outlier_level: float | None = None,
        max_missing: float | None = None,
        keep: Any = (),
        top: int | None = None,
        reasons: int | None = None,
        instead_of: Any = None,
    ) -> None:
        model, self.policy = apply_policy(model, policy)
        outlier_level = model.outlier_level if outlier_level is None else read_outlier_level(outlier_level)
        if outlier_level is not None and REJECT not in model.actions:
            # Only outliers take this action.
            model = model.derived("rejects", functools.partial(model.replace, reject_cost=np.inf))
        self.model, self.outlier_level = model, outlier_level
        self.outputs = _choose_outputs(model, outputs, top, reasons, instead_of, bool(self.policy.cells))
        self.n_top = min(int(top or _USUAL_TOP), model.n_classes)
        self.n_reasons = min(int(reasons or _USUAL_REASONS), model.n_features - len(model.ignored))
        self.instead_of = _action_index(model, instead_of)
        key, amounts = self.policy.priors and self.policy.priors.column, self.policy.amount_columns
        kept = tuple(as_list(keep))
        self.schema = dataclasses.replace(model.schema, key=key, amounts=amounts, kept=kept, max_missing=max_missing)

    @property
    def width(self) -> int:
        """How many numbers are made for one row."""
        axes = (OUTPUTS[name].axis for name in self.outputs)
        sizes = {None: 1, "classes": self.model.n_classes, "actions": len(self.model.actions), "ranks": self.n_top}
        sizes["reasons"] = self.n_reasons
        return sum(sizes[axis] for axis in axes) + self.policy.width(self.model)

    @functools.cached_property
    def monitor(self) -> Monitor:
        """Compares the rows that are scored with the training rows."""
        return Monitor(self.model, self.policy.is_fixed and self.outlier_level is None)

    def run(self, batch: Batch, also: Sequence[str] = ()) -> Scores:
        """NaN is a feature that was not measured. The outputs `also` are left out of `to_arrow`."""
        model, level = self.model, self.outlier_level
        computed = {"decision" if OUTPUTS[name].names else name for name in (*self.outputs, *also)}
        computed |= {"decision"} if "action_reasons" in computed else set()
        screened = {UNROUNDED} if level is not None and "decision" in computed else set()
        inputs = {"x": batch.rows} | ({} if self.policy.is_fixed else self.policy.overrides(batch.key, batch.amounts))
        options = {"n_top": self.n_top, "n_reasons": self.n_reasons, "instead_of": self.instead_of}
        arrays = compute_on_host(
            model, frozenset(computed | screened), inputs, True, self.dtype, places=self.policy.places, **options
        )
        if level is not None and screened:
            by_risk = arrays["decision"]
            arrays["decision"] = reject_outliers(by_risk, arrays.pop(UNROUNDED), level, model.actions)
            for name in computed:
                if OUTPUTS[name].leader == "action_reasons":
                    # An outlier is rejected whatever its features favour.
                    arrays[name][arrays["decision"] != by_risk] = OUTPUTS[name].unknown
        return Scores(model, self.outputs, arrays)


def output_columns(kept: Mapping[str, Any], scores: Scores, dictionary: bool = False) -> dict[str, Any]:
    """Input columns, and then the scores."""
    columns = scores._columns(dictionary)
    # A kept column yields its name to an output, as a true `label` does to the predicted one.
    names = as_names([*(f"input_{name}" if name in columns else name for name in kept), *columns], "the output")
    return dict(zip(names, [*kept.values(), *columns.values()], strict=True))


def with_kept(kept: Mapping[str, Any], scores: Scores, dictionary: bool = False) -> pa.Table:
    return pa.table(output_columns(kept, scores, dictionary))


def score(
    model: Classifier,
    data: Any,
    outputs: Iterable[str] | None = None,
    *,
    policy: Mapping[str, Any] | None = None,
    outlier_level: float | None = None,
    max_missing: float | None = None,
    top: int | None = None,
    reasons: int | None = None,
    instead_of: Any = None,
    observed: Any = None,
) -> Scores:
    """Computes some outputs for every row of a table or an array, in one pass.

    A null, a NaN or an unseen category is a feature that was not measured, and is integrated out. If there are 1,000
    rows or more and the model has a profile, a `DriftWarning` names any feature that has plainly moved.

    Args:
        model: a `Classifier`.
        data: a pandas, Polars or Arrow table or a dict of columns, which are matched to the features by name; or an
            array or sparse matrix. For an (H, W, bands) image the outputs are (H, W) or (H, W, C), and a pixel with no
            data in any band gets no class.
        outputs: names among the attributes of `Scores`. By default `label` and `posterior`, and `action` too if the
            actions are not just the classes.
        policy: a dict of `priors`, `loss`, `actions` or `reject_cost`, in place of the model's. They may depend on
            columns, as in `load_policy`.
        outlier_level: rows whose `typicality` is below it are rejected. By default the model's.
        max_missing: the share of rows that may lack any one feature. By default only a lost feature is refused: one
            that has at most a tenth of the values that training leads the model to expect.
        top: how many classes the outputs `top` and `top_posterior` list; 5 by default, and at most all. It adds
            those outputs, and they take the place of the default `posterior`.
        reasons: how many features the outputs `reasons` and `action_reasons` list; 4 by default. If neither is asked
            for it adds the first, and the second too if the action may be other than the likeliest class.
        instead_of: the action that `action_reasons` compares other actions with, such as "approve". By default that is
            each row's next best. It adds that output.
        observed: for an array, false for the cells, or the pixels, that are missing whatever they hold.

    Returns:
        The `Scores`.

    Raises:
        ValueError: when a feature's column is absent or is missing too often, an output is unknown, or a row lacks
            what the policy needs.

    Examples:
        >>> import jbayes as jb
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
        >>> jb.score(fish, {"id": [1, 2], "light": [3.0, 8.0]}).label
        array(['salmon', 'bass'], dtype=object)
    """
    scorer = Scorer(model, outputs, policy, outlier_level, max_missing, (), top, reasons, instead_of)
    scores = scorer.run(batch := read_batch(with_observed(data, observed), scorer.schema))
    scores = scores if batch.placement is None else scores._placed(batch.placement)
    if len(batch) >= _FEWEST_CHECKED and (drift := scorer.monitor.glance(batch)):
        scores.moved = drift.moved
        warnings.warn("; ".join(drift.notes()), DriftWarning, stacklevel=2)
    return scores
