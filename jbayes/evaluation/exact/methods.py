"""Which exact method serves normal classes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jbayes.arrays import AnyArray, namespace
from jbayes.decision.policy import is_large_zero_one, is_zero_one
from jbayes.densities.discrete import NoExactFormError
from jbayes.evaluation.derivatives import no_derivative, varies
from jbayes.evaluation.exact import one_feature, polygons, three_classes, two_classes, two_features
from jbayes.evaluation.exact.plane import spans_a_plane
from jbayes.evaluation.exact.rounding import nan_if_nearly_singular, refusing_nan
from jbayes.evaluation.problem import NormalProblem, float64_or_traced
from jbayes.pytree import is_traced

# Cells of the confusion of a linear rule; classes under 0-1 loss in a plane; and cells of any other loss there.
MOST_POLYGON_CELLS, MOST_SCANNED_CLASSES, MOST_SCANNED_LOSSES = 4096**2, 64, 300
# On a line: classes under 0-1 loss with no reject cost, and cells of any other loss. Both take minutes.
MOST_LINE_CLASSES, MOST_LINE_LOSSES = 2000, 101 * 100
# On a line, probing keeps more digits of a narrow interval, but its cost grows as the cube of the classes.
_MOST_PROBED = 16
# Past so many classes, running takes longer than compiling.
_MOST_LIGHT_POLYGONS, _MOST_LIGHT_SCANNED = 256, 32

Solver = Callable[[NormalProblem], Float[Array, "A J"]]


class Method(NamedTuple):
    """`solve` gives log P(action | true normal) for the `problem`.

    `heavy` work is worth compiling well. A method that `underflows` adds up masses, and not their logarithms.
    """

    solve: Solver
    problem: NormalProblem
    heavy: bool = False
    underflows: bool = False

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(solve, problem, *arguments)`. What rounding would spoil is refused, or NaN in a trace."""
        static = (_guarded(self.solve),)
        return refusing_nan(float64_or_traced(function, self.problem, *arguments, static=static, heavy=self.heavy))


@functools.cache
def _guarded(solve: Solver) -> Solver:
    return lambda problem: solve(problem) + nan_if_nearly_singular(problem.rule.cov)


_ON_A_LINE, _IN_A_PLANE = (
    {zero_one: functools.partial(module.log_confusion, zero_one=zero_one) for zero_one in (False, True)}
    for module in (one_feature, two_features)
)


def _class_weights(loss: Float[AnyArray, "C C"]) -> tuple[Float[AnyArray, " C"], AnyArray]:
    """What an error costs in each class, and whether that is all there is to the loss, as with 0-1 loss."""
    if is_large_zero_one(loss):
        return np.ones(len(loss)), True
    xp, own = namespace(loss), np.eye(len(loss), dtype=bool)
    wrong, right = xp.roll(loss, 1, 0).diagonal(), loss.diagonal()
    plain = ((loss == wrong) | own).all() & (wrong > right).all() & xp.isfinite(wrong).all()
    return xp.where(plain, wrong, 1) - xp.where(plain, right, 0), plain


def _as_zero_one(problem: NormalProblem) -> NormalProblem:
    return problem._replace(priors=problem.priors * _class_weights(problem.loss)[0], loss=None)


def _linear(problem: NormalProblem) -> Array:
    return (three_classes if len(problem.priors) == 3 else polygons).log_confusion(problem)


def _by_traced_loss(problem: NormalProblem) -> Array:
    """The polygons, if a traced loss turns out to be 0-1 but for class weights and is held fixed."""
    plain = _class_weights(problem.loss)[1]
    linear = _linear(_as_zero_one(problem._replace(loss=lax.stop_gradient(problem.loss))))
    if problem.loss.size > MOST_SCANNED_LOSSES:
        return linear + jnp.where(plain, 0, jnp.nan) + no_derivative(problem.loss).sum()
    plain &= varies(problem.loss) == 0
    return jnp.where(plain, linear, two_features.log_confusion(problem, False, ~plain))


def _refuse(reason: str) -> NoExactFormError:
    return NoExactFormError(f"there is no exact form for {reason}: use jb.simulate(key, model, n)")


def choose(problem: NormalProblem, loss: AnyArray, errors_only: bool = False) -> Method:
    """The method for a problem, from its shapes and from whatever values are concrete.

    `loss` lacks the row of a reject cost. With `errors_only` the method may give just log P(error | class).
    """
    count, d = problem.rule.means.shape
    if count == 2:
        return Method(two_classes.log_confusion, problem)
    problem = problem._replace(rule=(rule := problem.rule.compact()))
    known, rejects = len(loss) == count and not is_traced(loss), len(problem.loss) > len(loss)
    zero_one = known and is_zero_one(loss)
    linear = rule.cov.ndim == 2 and known and not rejects and bool(_class_weights(loss)[1])
    by_traced_loss = rule.cov.ndim == 2 and is_traced(loss) and len(loss) == count and not rejects
    if d == 1 and (count <= _MOST_PROBED or not (linear or (by_traced_loss and loss.size > MOST_LINE_LOSSES))):
        plain = zero_one and not rejects
        if count > MOST_LINE_CLASSES or (not plain and problem.loss.size > MOST_LINE_LOSSES):
            raise _refuse(
                f"{count:,} classes on a line with unequal variances, a reject cost or a loss that is not 0-1"
            )
        return Method(_ON_A_LINE[plain], problem)
    if d > 2 and rule.cov.ndim == 3:
        raise _refuse(f"{count} Gaussian classes with unequal covariances and {d} features")
    if d > 2 and not is_traced(rule) and not spans_a_plane(rule):
        raise _refuse(f"{count} Gaussian classes whose means span more than a plane")
    if linear and errors_only:
        return Method((three_classes if count == 3 else polygons).log_class_errors, _as_zero_one(problem))
    if count * len((problem.truth or rule).means) > MOST_POLYGON_CELLS:
        raise _refuse(f"a confusion of over {MOST_POLYGON_CELLS:,} cells, though jb.bayes_error may have one")
    if linear:
        return Method(_linear, _as_zero_one(problem), count > _MOST_LIGHT_POLYGONS)
    if by_traced_loss:
        return Method(_by_traced_loss, problem, underflows=True)
    if zero_one and count > MOST_SCANNED_CLASSES:
        raise _refuse(f"over {MOST_SCANNED_CLASSES} classes with unequal covariances or a reject cost")
    if not zero_one and problem.loss.size > MOST_SCANNED_LOSSES:
        raise _refuse(f"a loss matrix of over {MOST_SCANNED_LOSSES} cells that is traced, or is not 0-1")
    return Method(_IN_A_PLANE[zero_one], problem, count > _MOST_LIGHT_SCANNED, underflows=True)
