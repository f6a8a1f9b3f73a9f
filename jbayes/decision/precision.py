"""When float32 is accurate enough: for a model, and then for each row."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jbayes.decision.model import Model
from jbayes.decision.outputs import Posterior, any_needs
from jbayes.decision.policy import is_large_zero_one, with_reject_row
from jbayes.densities.evidence import EvidenceKernel
from jbayes.densities.kernel import CheckedKernel

# An error of e in the log-odds moves a posterior by at most e / 4, and 1e-4 is promised.
_LOG_TOLERANCE = 3.6e-4
# Beyond a size of 10, a logarithm is held to relative accuracy.
_PER_LOG = 1 / 10
# float32 keeps the order of risks if every loss that is not 0 or infinite lies between these.
_LOSS_RANGE = (1e-15, 1e15)


def orders_risks_in_float32(model: Model) -> bool:
    """Whether the model's losses are of a size at which float32 keeps the order of the risks."""
    # One row of the default loss has all its values.
    loss = with_reject_row(model.loss[:1] if is_large_zero_one(model.loss) else model.loss, model.reject_cost)
    sizes = abs(np.asarray(loss))
    return bool(((sizes == 0) | (sizes == np.inf) | ((_LOSS_RANGE[0] < sizes) & (sizes < _LOSS_RANGE[1]))).all())


def scores_in_float32(kernel: CheckedKernel) -> bool:
    """Whether a float32 pass would accept most rows. If not, it would only be done twice."""
    return bool(2 * kernel.usual_rounding() * np.finfo(np.float32).eps < _LOG_TOLERANCE)


def weighs_in_float32(evidence: EvidenceKernel, n_features: int) -> bool:
    """Whether the weights of reasons would be as accurate as log odds are. Their last bits make room for an index."""
    return max(2 * evidence.usual_rounding(), n_features) * float(np.finfo(np.float32).eps) < _LOG_TOLERANCE / 2


def doubtful_rows(posterior: Posterior, rounding: Float[Array, "#C T"], outputs: frozenset[str]) -> Bool[Array, " T"]:
    """The rows whose outputs the kernel's `rounding` may have spoiled, and those that are not finite."""
    errors = rounding * (np.finfo(rounding.dtype).eps / _LOG_TOLERANCE).astype(rounding.dtype)
    is_top = posterior.log_odds == 0
    top_error = errors[0] if len(errors) == 1 else jnp.where(is_top, errors, 0).max(0)
    # Comparisons with NaN are false, so a row that is not finite fails them.
    sound = errors + top_error < 1 - posterior.log_odds * _PER_LOG
    if any_needs(outputs, "likelihoods"):
        sound &= errors < 1 + abs(posterior.scores) * _PER_LOG
        return ~sound.all(0)
    if "log_likelihood_ratio" in outputs:
        return ~(errors.sum(0) * (2 / len(errors)) < 1 + abs(posterior.log_likelihood_ratio()) * _PER_LOG)
    # The top class's odds against itself are exact, whatever its error.
    excused = (2 * top_error >= 1) & (top_error < jnp.inf)
    return sound.sum(0, dtype=np.int32) + excused < len(sound)
