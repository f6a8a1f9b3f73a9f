"""A scikit-learn classifier over `fit` and `score`."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, TransformerTags, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, check_non_negative

from jbayes.data.batch import read_batch
from jbayes.data.columns import UNLABELLED, encode_labels
from jbayes.data.frame import Frame
from jbayes.data.summary import Needs, Summary
from jbayes.decision import policy
from jbayes.decision.classifier import Classifier
from jbayes.decision.rule import INVALID
from jbayes.decision.scoring import Scorer
from jbayes.densities.fitter import Fitter
from jbayes.densities.registry import choose_fitter
from jbayes.engine.workers import spans
from jbayes.fitting.fit import fit
from jbayes.fitting.groups import SummarizingGroups
from jbayes.fitting.preparation import with_transform
from jbayes.fitting.summarize import OPTIONS
from jbayes.sklearn.base import Estimator, require_rows
from jbayes.sklearn.projecting import Projecting
from jbayes.support.labels import Label, listing

_LABEL_CHUNK = 1 << 15


class BayesClassifier(Projecting, ClassifierMixin, Estimator):
    """Fits class densities, and predicts the class of least risk. NaN is a feature that was not measured.

    Args:
        density: as for `jb.fit`.
        priors: one for each of `classes_`, or keyed by class. By default the class frequencies.
        loss: rows for predictions and columns for true classes, or keyed as `loss[predicted][true]`. 0-1 by default.
        reject_cost: the loss of predicting no class. By default it never rejects.
        reject_label: what `predict` gives then. By default "reject" for text classes, and -1 for numbers.
        ddof: as for `jb.fit`.
        shrinkage: as for `jb.fit`.
        pooling: as for `jb.fit`.
        smoothing: as for `jb.fit`.
        binarize: as for `jb.fit`.
        categorical: as for `jb.fit`.
        components: as for `jb.fit`.
        starts: as for `jb.fit`.
        df: as for `jb.fit`.
        bandwidth: as for `jb.fit`.
        feature_transform: `jb.fit`'s `transform`. Under that name scikit-learn would take this for a transformer.
        random_state: seeds a mixture's starts.
        max_missing: as for `jb.score`. By default a feature that all of 1,000 or more rows lack is an error.
        n_components: the `k` of `jb.project`, for `transform`, which "lda" and "qda" have. By default as many axes as
            Fisher has. Predictions use all the features.
        projection: the `criterion` of `jb.project`.
        profile: whether `fit` gives `model_` the profile that `jb.drift` needs. `partial_fit` never does.

    Attributes:
        classes_: the sorted labels.
        model_: the fitted `jb.Classifier`, over the classes that have rows.

    Examples:
        >>> from jbayes.sklearn import BayesClassifier
        >>> x, y = [[3.0], [5.0], [6.0], [8.0]], ["salmon", "salmon", "bass", "bass"]
        >>> BayesClassifier("lda", reject_cost=0.2).fit(x, y).predict([[3.0], [5.5], [8.0]]).tolist()
        ['salmon', 'reject', 'bass']
    """

    summary_: Any
    _fit: Callable[[Summary], Classifier]
    _declared: bool
    # With metadata routing, the groups of the outer folds then reach the inner ones unasked.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def __init__(
        self,
        density: str | Fitter = "auto",
        *,
        priors: Any = None,
        loss: Any = None,
        reject_cost: float | None = None,
        reject_label: Label | None = None,
        ddof: float | None = None,
        shrinkage: float | str | None = None,
        pooling: float | None = None,
        smoothing: float | None = None,
        binarize: float | None = None,
        categorical: Any = None,
        components: Any = None,
        starts: int | None = None,
        df: float | None = None,
        bandwidth: Any = None,
        feature_transform: str | None = None,
        random_state: Any = 0,
        max_missing: float | None = None,
        n_components: int | None = None,
        projection: str = "fisher",
        profile: bool = True,
    ) -> None:
        self.n_components, self.projection, self.profile = n_components, projection, profile
        self.density, self.priors, self.loss = density, priors, loss
        self.reject_cost, self.reject_label, self.max_missing = reject_cost, reject_label, max_missing
        self.ddof, self.shrinkage, self.pooling, self.smoothing = ddof, shrinkage, pooling, smoothing
        self.categorical, self.df, self.bandwidth = categorical, df, bandwidth
        self.binarize, self.feature_transform = binarize, feature_transform
        self.components, self.starts, self.random_state = components, starts, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to these rows alone.

        Args:
            X: an array, a sparse matrix or a table, of which every column is a feature.
            y: a label for each row.
            sample_weight: frequencies: 2 repeats a row, and 0 deletes it.
            groups: a value for each row, as for `jb.fit`.

        Returns:
            The estimator.

        Raises:
            ValueError: when a label is missing, a parameter is wrong, or as for `jb.fit`.
        """
        self._forget()
        summary = self._add(X, y, None, sample_weight, groups, self.profile)
        try:
            self.model_ = self._fit(summary)
        except ValueError:
            self._forget()
            raise
        self._finished = True
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Add a batch. The model equals that of one `fit` to all batches, and is built when it is next used.

        For "auto" that holds until there are so many rows that each takes a sample of them.

        Args:
            X: as for `fit`.
            y: as for `fit`.
            classes: all labels, for when early batches lack some. A class with no rows yet has probability 0.
            sample_weight: as for `fit`.
            groups: as for `fit`.

        Returns:
            The estimator.

        Raises:
            ValueError: when a label is not among `classes`, or the estimator was pickled after a `fit` that needs rows.
        """
        self._add(X, y, classes, sample_weight, groups, False)
        self.__dict__.pop("model_", None)
        self._finished = False
        return self

    @functools.cached_property
    def model_(self) -> Classifier:
        check_is_fitted(self)
        return self._fit(self.summary_)

    def predict(self, X: Any) -> np.ndarray:
        """The class of least risk, or `reject_label`.

        Args:
            X: rows with the columns of those in `fit`.

        Returns:
            (n,) labels.

        Raises:
            ValueError: when a row holds infinity, or no class can produce it.
        """
        decisions = self._score(X, "decision")
        labels = np.empty(len(decisions), self._labels.dtype)
        # NumPy widens the indices first, which costs nothing while they fit in the cache.
        for span in spans(len(labels), _LABEL_CHUNK):
            if (chunk := decisions[span]).min() == INVALID:
                raise _invalid(decisions == INVALID)
            self._labels.take(chunk, out=labels[span], mode="clip")
        return labels

    def predict_proba(self, X: Any) -> np.ndarray:
        """The posteriors `P(j|x)`.

        Args:
            X: rows with the columns of those in `fit`.

        Returns:
            (n, C) in the order of `classes_`, in float32 if X is.

        Raises:
            ValueError: when a row holds infinity, or no class can produce it.
        """
        return self._by_class(X, "posterior", 0.0)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """`log P(j|x)`, with no floor.

        Args:
            X: rows with the columns of those in `fit`.

        Returns:
            (n, C) in the order of `classes_`.

        Raises:
            ValueError: when a row holds infinity, or no class can produce it.
        """
        logs = self._by_class(X, "log_posterior", -np.inf)
        # scikit-learn requires 0 where `predict_proba` rounds to 1.
        logs *= logs < -np.finfo(logs.dtype).eps
        return logs

    @available_if(lambda self: not self._takes_counts())
    def decision_function(self, X: Any) -> np.ndarray:
        """The log posteriors, in which the loss plays no part. Count densities have no such method.

        Args:
            X: rows with the columns of those in `fit`.

        Returns:
            (n, C); or for two classes (n,), the log odds of `classes_[1]`.

        Raises:
            ValueError: when a row holds infinity, or no class can produce it.
        """
        logs = self._by_class(X, "log_posterior", -np.inf)
        return logs[:, 1] - logs[:, 0] if logs.shape[1] == 2 else logs

    def _score(self, X: Any, output: str) -> np.ndarray:
        # `jb.score` would warn of drift at the rows that scikit-learn makes up, as for partial dependence.
        scorer = Scorer(self.model_, [output], max_missing=self.max_missing)
        return getattr(scorer.run(read_batch(self._rows(X), scorer.schema)), output)

    def _by_class(self, X: Any, output: str, unseen: float) -> np.ndarray:
        values = self._score(X, output)
        if np.isnan(values[:, 0].max(initial=0)):
            raise _invalid(np.isnan(values[:, 0]))
        if values.shape[1] == len(self.classes_):
            return values
        widened = np.full((len(values), len(self.classes_)), unseen, values.dtype)
        widened[:, np.isin(self.classes_, self.model_.classes)] = values
        return widened

    def _add(self, X: Any, y: Any, declared: Any, sample_weight: Any, groups: Any, profiles: bool) -> Summary:
        first = not self.__sklearn_is_fitted__()
        if not first and self.summary_ is None:
            raise ValueError(
                "this estimator was pickled after fit, without rows that it needs to go on: use partial_fit"
            )
        batch = self._batch(X, y, sample_weight, reset=first)
        if self._takes_counts() and not isinstance(batch["x"], Frame):
            check_non_negative(batch["x"], f"BayesClassifier({self.density!r})")
        classes = self._classes(batch["y"], declared, first)
        fitter = choose_fitter(self.density, {name: getattr(self, name, None) for name in OPTIONS})
        if "seed" in fitter.options and isinstance(self.density, str):
            fitter = choose_fitter(fitter, {"seed": _seed(self.random_state)})
        fitter = with_transform(fitter, self.feature_transform)
        rule = _Rule(classes, self.priors, self.loss, self.reject_cost, self.reject_label)
        # Here text names no column. Converting the others would hide their missing values.
        groups = np.asarray(groups) if isinstance(groups, str) else groups
        job = SummarizingGroups(fitter.needs, batch["features"], profiles=profiles, groups=groups)
        summary = job.on(batch["x"], batch["y"], batch["weights"])
        summary = summary if first else self.summary_ + summary
        self._fit = functools.partial(rule.fit, fitter)
        self.classes_, self._labels = classes, rule.labels
        self.summary_ = dataclasses.replace(summary, fitter=fitter, profiled=None)
        self._declared = declared is not None or (not first and self._declared)
        return summary

    def _classes(self, y: np.ndarray, declared: Any, first: bool) -> np.ndarray:
        seen = _labels_in(y)
        if not first and (self._declared or declared is not None):
            if declared is not None and not np.array_equal(np.unique(declared), self.classes_):
                raise ValueError(f"classes is {declared!r}, but must stay {listing(self.classes_.tolist())}")
            declared = self.classes_
        if declared is None:
            return seen if first else np.union1d(self.classes_, seen)
        classes = np.unique(declared)
        if unknown := [label for label in seen.tolist() if label not in classes.tolist()]:
            raise ValueError(f"label {listing(unknown)} is not among the classes {listing(classes.tolist())}")
        return classes

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        # A finished estimator must not give away training rows that its model does not need.
        private = state.get("_finished") and self.summary_ is not None and self.summary_.holds_rows
        return state | {"summary_": None} if private else state

    def _needs(self) -> Needs:
        # scikit-learn asks for tags before a parameter may be refused.
        with suppress(ValueError):
            return choose_fitter(self.density, {"binarize": self.binarize}).needs
        return Needs()

    def _takes_text(self) -> bool:
        return self._needs().categorical is not False

    def _takes_counts(self) -> bool:
        return (support := self._needs().support) is not None and not support[0](np.array(-1.0))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = tags.classifier_tags.poor_score = self._takes_counts()
        tags.transformer_tags = TransformerTags(["float64", "float32"]) if self._is_gaussian() else None
        tags.input_tags.categorical = self._needs().categorical is True
        return tags


def _seed(random_state: Any) -> int:
    if isinstance(random_state, numbers.Integral):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def _labels_in(y: np.ndarray) -> np.ndarray:
    codes, labels = encode_labels(y, None)
    if (codes == UNLABELLED).any():
        raise ValueError(f"y has no label in row {codes.argmin()} (counting from 0): leave out such rows")
    return np.array(labels, y.dtype)


def _invalid(rows: np.ndarray) -> ValueError:
    return ValueError(
        f"{rows.sum():,} row(s) of X, first row {rows.argmax()} (counting from 0), hold infinity or a value that no "
        "class can produce: correct such values, or mark them as missing with NaN"
    )


class _Rule:
    """Priors, losses and predicted labels for all classes, of which only some may have rows."""

    def __init__(self, classes: np.ndarray, priors: Any, loss: Any, reject_cost: Any, reject_label: Any) -> None:
        self.classes = self.actions = tuple(classes.tolist())
        self.priors = None if priors is None else policy.read_priors(priors, self.classes)
        self.loss = policy.read_loss(loss, self.classes, self.classes)[0]
        self.reject_cost = policy.read_reject_cost(reject_cost, (), ())
        self.labels = classes if reject_cost is None else _with_reject_label(classes, reject_label)
        if policy.REJECT in self.classes:
            # The core keeps that name for its own action, but here it is free for a class.
            self.loss, self.reject_cost = policy.with_reject_row(self.loss, self.reject_cost), None
            self.actions = tuple(self.labels.tolist())

    def fit(self, fitter: Fitter, summary: Summary) -> Classifier:
        require_rows(summary.moments)
        seen = [self.classes.index(label) for label in summary.moments.classes]
        priors = None if self.priors is None else self.priors[seen]
        if priors is not None:
            if not priors.any():
                raise ValueError("only classes with a prior of 0 have rows: add rows of the others")
            priors = priors / priors.sum()
        rule = {"loss": self.loss[:, seen], "actions": self.actions, "reject_cost": self.reject_cost}
        return fit(summary, None, fitter, priors=priors, **rule)


def _with_reject_label(classes: np.ndarray, label: Any) -> np.ndarray:
    listed = classes.tolist()
    is_text = any(isinstance(each, str) for each in listed)
    label = (policy.REJECT if is_text else -1) if label is None else label
    if not isinstance(label, str if is_text else numbers.Real) or label in listed:
        raise ValueError(
            f"reject_label is {label!r}, but must be {'text' if is_text else 'a number'}, as the classes are, "
            f"and none of {listing(listed)}"
        )
    if classes.dtype.kind in "fO":
        return np.array([*listed, label], classes.dtype)
    # The type widens if it must: for a longer word, or for -1 beside booleans or unsigned integers.
    labels = np.array([*listed, label])
    return labels if labels[:-1].tolist() == listed else np.array([*listed, label], object)
