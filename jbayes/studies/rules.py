"""What a study asks of a way to fit rules, and the way that serves every density: one fit at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from jbayes.decision.classifier import Classifier
from jbayes.decision.policy import is_zero_one
from jbayes.densities.discrete import NoExactFormError
from jbayes.densities.fitter import Fitter
from jbayes.evaluation.exact.analysis import analyze
from jbayes.fitting.fit import fit
from jbayes.studies.draws import Rows

# The decision of a rule that could not be fitted.
FAILED = -2
# With more, an exact form that factorises (d, d) matrices takes seconds for each rule, or more memory than there is.
MOST_EXACT_FEATURES = 1000


class Rules(Protocol):
    """A fitted rule for each of B replicates."""

    @property
    def failed(self) -> Bool[np.ndarray, " B"]: ...

    def __getitem__(self, span: slice) -> "Rules": ...

    def model(self, index: int) -> Classifier:
        """The rule of a replicate whose fit did not fail."""

    def decide(self, x: Float[np.ndarray, "B m d"]) -> Int[np.ndarray, "B m"]:
        """Each rule's decisions for its own rows."""

    def exact_risks(self, truth: Classifier) -> Float[np.ndarray, " B"]:
        """NaN where there is no exact form."""

    def plug_in_risks(self, priors: Any) -> Float[np.ndarray, " B"]:
        """The exact risks if each rule's densities were true, with these priors or else its own."""


@dataclass(frozen=True)
class Learner:
    """Fits rules with the loss of `truth`. If `priors` is None, each fit takes the shares of its own rows."""

    fitter: Fitter
    truth: Classifier
    priors: np.ndarray | None

    @cached_property
    def policy(self) -> dict[str, Any]:
        return {"loss": self.truth.loss, "reject_cost": self.truth.reject_cost, "actions": self.truth.loss_actions}

    def fit(self, rows: Rows) -> Rules:
        return _Models([self._try_fit(x, y) for x, y in zip(rows.x, rows.y, strict=True)])

    def refit(self, rows: Rows, weights: Int[np.ndarray, "B R n"]) -> Int[np.ndarray, "B R n"]:
        """The decisions for all of a replicate's rows, by R fits that each take so many copies of each row."""
        decisions = np.empty(weights.shape, np.int32)
        for b, r in np.ndindex(weights.shape[:2]):
            taken = np.repeat(np.arange(weights.shape[2]), weights[b, r])
            decisions[b, r] = decide(self._try_fit(rows.x[b, taken], rows.y[b, taken]), rows.x[b])
        return decisions

    def leave_one_out(self, rows: Rows) -> Int[np.ndarray, "B n"]:
        """The decision for each row by the fit to all others."""
        decisions = np.empty(rows.y.shape, np.int32)
        for b, i in np.ndindex(rows.y.shape):
            model = self._try_fit(np.delete(rows.x[b], i, 0), np.delete(rows.y[b], i))
            decisions[b, i] = decide(model, rows.x[b, [i]])[0]
        return decisions

    def fit_one(self, x: Float[np.ndarray, "n d"], y: Int[np.ndarray, " n"]) -> Classifier:
        # Asking for the details keeps a fit from warning of them.
        model = fit(x, y, self.fitter, priors=self.priors, details=True, profile=False)[0]
        return model.replace(classes=self.truth.classes, **self.policy)

    def _try_fit(self, x: np.ndarray, y: np.ndarray) -> Classifier | None:
        try:
            return self.fit_one(x, y)
        except ValueError:
            return None


def decide(model: Classifier | None, x: Float[np.ndarray, "m d"]) -> Int[np.ndarray, " m"]:
    """A level that the fit never saw counts as missing, as it does for `score`."""
    if model is None:
        return np.full(len(x), FAILED, np.int32)
    seen = np.ones(x.shape, bool)
    for index, levels in enumerate(model.family.levels):
        if levels is not None:
            seen[:, index] = np.isin(x[:, index], levels)
    return model.decide(x, observed=None if seen.all() else seen)


@dataclass(frozen=True)
class _Models:
    models: Sequence[Any]

    @property
    def failed(self) -> np.ndarray:
        return np.array([model is None for model in self.models])

    def __getitem__(self, span: slice) -> "_Models":
        return _Models(self.models[span])

    def model(self, index: int) -> Classifier:
        return self.models[index]

    def decide(self, x: np.ndarray) -> np.ndarray:
        return np.stack(list(map(decide, self.models, x)))

    def exact_risks(self, truth: Classifier) -> np.ndarray:
        # Enumeration would find a level that the fit never saw impossible, and not missing.
        levels = truth.family.levels
        comparable = [
            model and (not any(model.family.levels) or model.family.levels == levels) for model in self.models
        ]
        return np.array(
            [exact_risk(model, truth) if ok else np.nan for model, ok in zip(self.models, comparable, strict=True)]
        )

    def plug_in_risks(self, priors: Any) -> np.ndarray:
        return np.array([exact_risk(model, as_truth(model, priors)) if model else np.nan for model in self.models])


def has_zero_one_loss(model: Classifier) -> bool:
    """Whether its risk is its error."""
    return model.actions == model.classes and is_zero_one(model.loss)


def as_truth(model: Classifier, priors: Any) -> Classifier:
    return model if priors is None else model.replace(priors=priors)


def affords_exact(model: Classifier, truth: Classifier) -> bool:
    if model.n_features <= MOST_EXACT_FEATURES:
        return True
    return (low_rank := model.family.as_low_rank()) is not None and (low_rank.shared or model.density is truth.density)


def exact_risk(model: Classifier, truth: Classifier) -> float:
    """NaN if there is no exact form, or none that a study can afford."""
    try:
        return analyze(model, truth).risk if affords_exact(model, truth) else np.nan
    except NoExactFormError:
        return np.nan
