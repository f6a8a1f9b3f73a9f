"""Runs a model on one tile of rows, and deals with the rows that are invalid or incomplete."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jbayes.arrays import FLOAT32, AnyArray, cast, lift, safe_log
from jbayes.decision.model import Model
from jbayes.decision.outputs import OUTPUTS, UNROUNDED, Posterior, any_needs
from jbayes.decision.policy import incomplete_share
from jbayes.decision.precision import doubtful_rows
from jbayes.decision.reasons import Explanation
from jbayes.decision.rule import INVALID, Rule, rule_of
from jbayes.densities.evidence import EvidenceKernel
from jbayes.densities.family import check_not_stacked
from jbayes.densities.kernel import Kernel


class Factors(NamedTuple):
    """All that is derived from a model before the loop over tiles."""

    kernel: Kernel
    log_priors: AnyArray
    rule: Rule | None
    # The inverse of the temperature, and the offsets.
    calibration: tuple[AnyArray, AnyArray] | None
    evidence: EvidenceKernel | None = None

    def posterior(self, scores: Array, tails: Any = None, valid: Any = None, observed: Any = None) -> Posterior:
        """Rows that are not `valid` get harmless values. One in which nothing is `observed` gets the priors."""
        log_priors = self.log_priors.reshape(len(self.log_priors), -1)

        def joint(evidence: Array) -> Array:
            return evidence + log_priors if valid is None else jnp.where(valid, evidence + log_priors, 0)

        if self.calibration is None:
            return Posterior(scores, joint(scores), self.rule, tails)
        scale, offsets = self.calibration_for(observed)
        # -inf times the scale would give the scale a NaN gradient.
        scaled = jnp.where(scores == -jnp.inf, scores, jnp.where(scores == -jnp.inf, 0, scores) * scale)
        return Posterior(scores, joint(scaled + offsets), self.rule, tails, joint(scores))

    def calibration_for(self, observed: Any) -> tuple[Any, Any]:
        """The scale and the offsets of rows with these features."""
        if self.calibration is None:
            return 1, 0
        scale, offsets = self.calibration
        if observed is None:
            return scale, offsets[:, None]
        kept = jnp.where(observed.all(1), 1, incomplete_share(1 / scale))
        return scale * kept, offsets[:, None] * kept * observed.any(1)

    @property
    def width(self) -> int:
        return self.kernel.width + len(self.log_priors)


def width_of(model: Model, factors: Factors) -> int:
    """About how many numbers the work on one row touches."""
    return factors.width if factors.evidence is None else 2 * (factors.width + model.n_classes * model.n_features)


def log_priors_of(priors: AnyArray) -> AnyArray:
    return safe_log(priors / priors.sum(0))


def factors_of(model: Model, outputs: frozenset[str], dtype: np.dtype, missing: int = 0) -> Factors:
    """What `Inference` needs of a model for these outputs, in `dtype`, if rows lack at most `missing` features."""
    check_not_stacked(model.priors, 1, "priors")
    check_not_stacked(model.loss, 2, "loss")
    check_not_stacked(model.calibration and model.calibration.temperature, 0, "temperature")
    relative, decides = not any_needs(outputs, "likelihoods"), any_needs(outputs, "loss")
    explains = any_needs(outputs, "evidence")
    if decides:
        model._require_fixed_policy()

    def derive() -> Factors:
        log_priors = log_priors_of(lift(model.priors)[1]).astype(dtype)
        rule = cast(rule_of(model.loss, model.reject_cost), dtype) if decides else None
        calibration = model.calibration and cast((1 / model.calibration[0], model.calibration[1]), dtype)
        evidence = model.family.evidence_kernel(dtype, missing) if explains else None
        return Factors(model.family.kernel(dtype, relative, missing), log_priors, rule, calibration, evidence)

    return model.derived(("factors", relative, decides, explains, dtype, missing), derive)


@dataclass(frozen=True)
class Inference:
    """Computes the named `outputs`, with rows first, from a tile's "x" and any policy for each row.

    One more output, "doubtful", marks the rows with no posterior. An `unmasked` pass, which needs a `CheckedKernel`,
    does nothing else about them. If the caller `rechecks` doubtful rows, that pass also marks those that float32 may
    have spoiled, or that are slow to decide. With `missing`, NaN stands for a feature that was not measured.
    """

    outputs: frozenset[str]
    unmasked: bool = False
    rechecks: bool = False
    missing: bool = False
    # Results are rounded to this type, if they are computed in another.
    dtype: np.dtype | None = None
    # How many classes "top" lists.
    n_top: int = 1
    # As for `Explanation`.
    n_reasons: int = 1
    instead_of: int | None = None
    # The cells of the loss to which a tile's "terms" are added.
    places: tuple[tuple[int, int], ...] = ()

    def __call__(self, factors: Factors, tile: dict[str, Array]) -> dict[str, Array]:
        if "priors" in tile:
            factors = factors._replace(log_priors=log_priors_of(tile["priors"].T))
        if "log_priors" in tile:
            given = tile["log_priors"].T
            factors = factors._replace(log_priors=Posterior(given, given, None).log_posterior())
        if "loss" in tile and factors.rule is not None:
            factors = factors._replace(rule=factors.rule.for_rows(jnp.moveaxis(tile["loss"], 0, -1)))
        if "terms" in tile and factors.rule is not None:
            factors = factors._replace(rule=factors.rule.plus(tile["terms"].T, self.places))
        results = (self._unmasked if self.unmasked else self._masked)(factors, tile["x"])
        return {
            name: result.T if self.dtype is None or name == UNROUNDED else cast(result.T, self.dtype)
            for name, result in results.items()
        }

    def _formulas(self, posterior: Posterior, factors: Factors, cells: tuple[Array, Any]) -> dict[str, Array]:
        if factors.evidence is not None:
            scale, offsets = factors.calibration_for(cells[1])
            shift = offsets + factors.log_priors.reshape(len(factors.log_priors), -1)
            posterior.explanation = Explanation(
                factors.evidence, cells, posterior, scale, shift, self.n_reasons, self.instead_of
            )
        posterior.rechecked, posterior.n_top = self.rechecks, self.n_top
        return {name: formula(posterior) for name in self.outputs if (formula := OUTPUTS[name].formula)}

    def _unmasked(self, factors: Factors, x: Array) -> dict[str, Array]:
        kernel: Any = factors.kernel
        scores = kernel(x)
        results = self._formulas(posterior := factors.posterior(scores), factors, (x, None))
        if self.rechecks and x.dtype == FLOAT32:
            rounding = kernel.rounding(x, scores)
            if factors.calibration is not None:
                rounding *= jnp.maximum(factors.calibration[0], any_needs(self.outputs, "likelihoods"))
            doubtful = doubtful_rows(posterior, rounding, self.outputs)
        else:
            doubtful = jnp.isnan(posterior.log_odds).any(0)
        if self.rechecks and "decision" in results:
            doubtful |= results["decision"] == INVALID
        return results | {"doubtful": doubtful}

    def _masked(self, factors: Factors, x: Array) -> dict[str, Array]:
        # Bad values are replaced before they are used: masking only the results would leave NaN gradients.
        kernel, finite = factors.kernel, jnp.isfinite(x)
        cells = jnp.where(finite, x, 0), finite if self.missing else None
        scores, tails = kernel(*cells), kernel.tails(*cells) if any_needs(self.outputs, "tails") else None
        joint = scores + factors.log_priors.reshape(len(factors.log_priors), -1)
        readable = (~jnp.isinf(x) if self.missing else finite).all(1) & (joint < jnp.inf).all(0)
        valid = readable & (joint > -jnp.inf).any(0)
        results = {"doubtful": ~valid}
        posterior = factors.posterior(scores, tails, valid, cells[1])
        for name, result in self._formulas(posterior, factors, cells).items():
            result = jnp.where(valid, result, -jnp.inf) if name == "log_evidence" else result
            results[name] = jnp.where(
                valid if any_needs([name], "posterior") else readable, result, OUTPUTS[name].unknown
            )
        return results
