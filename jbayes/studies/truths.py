"""A study's `[truth]`: a model from a file, a named problem or the table itself, and what is then done to it."""

from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import ConfigDict, Field

from jbayes.decision.classifier import Classifier
from jbayes.densities.gaussian import Gaussian
from jbayes.densities.general_mixture import Mixture
from jbayes.densities.student import StudentT
from jbayes.evaluation.problem import are_gaussian, normals_of
from jbayes.persistence.description import describe
from jbayes.persistence.saved import load
from jbayes.persistence.toml import Config, ModelConfig, checked, read_toml
from jbayes.studies.axes import merged
from jbayes.studies.base import Context, Count, Number
from jbayes.studies.problems import PROBLEMS
from jbayes.support import limits
from jbayes.support.labels import listing


class _Truth(Config):
    """The other keys are those of a problem and of a TOML model."""

    model_config = ConfigDict(extra="allow")
    model: str | None = None
    problem: str | None = None
    dimension: Count | None = None
    separation: Number = 1.0
    df: Annotated[float, Field(gt=0)] = np.inf
    contamination: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    contamination_scale: Annotated[Number, Field(gt=0)] = 3.0

    def distorted(self, model: Classifier) -> Classifier:
        """With the means moved apart, heavier tails, and a share of each class's rows spread wider."""
        if self.separation == 1 and self.df == np.inf and not self.contamination:
            return model
        if not are_gaussian(model):
            raise ValueError(
                "truth.separation, truth.df and truth.contamination apply to Gaussian classes, not to "
                f"{type(model.density).__name__}: set its own parameters, under truth.density"
            )
        limits.STUDY_NUMBERS.check(2 * model.n_classes * model.n_features**2, "the truth's covariances would be")
        means, cov = normals_of(model)
        means = means.mean(0) + self.separation * (means - means.mean(0))
        if self.contamination:
            own = np.broadcast_to(cov, (*means.shape, means.shape[1]))
            cov = np.stack([own, self.contamination_scale**2 * own], 1).reshape(-1, *own.shape[1:])
            means = np.repeat(means, 2, 0)
        density = Gaussian(means, cov) if self.df == np.inf else StudentT(means, cov, self.df)
        shares = [[1 - self.contamination, self.contamination]] * model.n_classes
        return model.replace(density=Mixture(shares, density) if self.contamination else density)


class Truths:
    """Builds the truths of a study's cells. Equal tables give the same object, and each file is read once."""

    def __init__(self, context: Context) -> None:
        self._context, self._numbers = context, 0
        self._files: dict[str, dict[str, Any]] = {}
        self._built: dict[str, Classifier] = {}

    def __call__(self, table: dict[str, Any]) -> Classifier:
        if (name := repr(table)) not in self._built:
            self._built[name] = self._build(checked(table, _Truth, "truth"))
        return self._built[name]

    def _build(self, truth: _Truth) -> Classifier:
        keys, kept = dict(truth.model_extra or {}), truth.dimension
        base: dict[str, Any] = {}
        if truth.problem is not None:
            if truth.model is not None:
                raise ValueError("truth has both a model and a problem: give one")
            if (problem := PROBLEMS.get(truth.problem)) is None:
                raise ValueError(f"truth.problem is {truth.problem!r}, but must be one of {listing(list(PROBLEMS))}")
            own = {name: keys.pop(name) for name in problem.model_fields.keys() & keys}
            if "dimension" in problem.model_fields and kept:
                own["dimension"], kept = kept, None
            base = {"density": checked(own, problem, "truth").density()}
        elif truth.model is not None:
            if truth.model not in self._files:
                self._files[truth.model] = self._context.read(truth.model, "truth.model", _read_keys)
            base = self._files[truth.model]
        elif "density" not in keys:
            raise ValueError("truth needs a model, a problem or a density")
        config = checked(merged(base, keys, "truth."), ModelConfig, "truth")
        try:
            model = config.model_copy(update={"density": _plain(config.density)}).build()
        except ValueError as error:
            raise ValueError(f"truth: {error}") from None
        # What a fitted model adds to its rule is no part of a truth.
        model = model.replace(calibration=None, outlier_level=None, missing_shares=None)
        if kept is not None:
            if kept > model.n_features:
                raise ValueError(f"truth.dimension is {kept}, but the model has {model.n_features} features")
            model = model.subset(range(kept))
        model = truth.distorted(model.without_ignored() if model.ignored else model.replace(features=None))
        self._numbers += sum(map(np.size, jax.tree.leaves(model.family)))
        limits.STUDY_NUMBERS.check(self._numbers, "the truths would have at least")
        return model


def _read_keys(path: Path) -> dict[str, Any]:
    """A model file as the keys of a TOML model."""
    if path.suffix.lower() == ".toml":
        return read_toml(path)
    keys = describe(load(path).replace(budget=None))
    names = "density", "classes", "actions", "priors", "loss", "reject_cost", "ignored"
    return _plain({name: keys[name] for name in names if name in keys})


def _plain(value: Any) -> Any:
    """With lists for tuples, and a categorical density's levels as the indices that its rows hold."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items() if name != "levels" or "tables" not in value}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
