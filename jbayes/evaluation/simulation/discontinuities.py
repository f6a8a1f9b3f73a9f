"""The parameters that move a density's support, or another of its discontinuities, found by reading its jaxpr.

A simulation differentiates by the likelihood-ratio method: it keeps its rows and reweights them. That misses the mass
which a discontinuity sweeps over, and the rows that a probability of 0 would produce if it grew.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params
from jaxtyping import Array

from jbayes.arrays import is_float
from jbayes.densities.family import Family
from jbayes.densities.transforms import Transform
from jbayes.pytree import is_traced

_ROW = -1
_ROUNDING = ("floor", "ceil", "round", "sign", "rem")
# These single out points, which have no mass.
_POINTWISE = ("eq", "ne", "is_finite")


class _Dependence(NamedTuple):
    """What a value varies smoothly with, and what moves its jumps: the row, or parameters by their number."""

    smooth: frozenset[int] = frozenset()
    jumps: frozenset[int] = frozenset()

    def __or__(self, other: "_Dependence") -> "_Dependence":
        return _Dependence(self.smooth | other.smooth, self.jumps | other.jumps)

    def stepped(self, pointwise: bool) -> "_Dependence":
        """That of a comparison or a rounding of the value."""
        return _Dependence(jumps=self.jumps | self.smooth if _ROW in self.smooth and not pointwise else self.jumps)


def traced_parameters(density: Family) -> list[tuple[Array, bool]]:
    """Each traced array that `log_prob` reads, even from a closure, and whether it may move a jump."""
    closed = jax.make_jaxpr(lambda x: density.log_prob(x))(jnp.zeros(density.n_features))
    row, *consts = (_Dependence(frozenset([at])) for at in range(_ROW, len(closed.consts)))
    (found,) = _follow(closed.jaxpr, [row], consts)
    return [(own, at in found.jumps) for at, own in enumerate(closed.consts) if is_traced(own) and is_float(own)]


def _follow(jaxpr: Any, inputs: Sequence[_Dependence], consts: Sequence[_Dependence] = ()) -> list[_Dependence]:
    known = dict(zip(jaxpr.constvars, consts, strict=False)) | dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Any) -> _Dependence:
        return _Dependence() if hasattr(variable, "val") else known.get(variable, _Dependence())

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, list(map(read, equation.invars))
        every, inner = reduce(or_, given, _Dependence()), list(jaxprs_in_params(equation.params))
        if len(inner) == 1 and name != "scan" and len(inner[0].invars) == len(given):
            found = _follow(inner[0], given)
        elif inner:
            # In a loop or a branch any input may reach any variable.
            outputs = (own for each in inner for own in _follow(each, [every] * len(each.invars)))
            found = [reduce(or_, outputs, _Dependence(jumps=every.jumps))] * len(equation.outvars)
        else:
            smooth = (is_float(variable.aval) and name not in _ROUNDING for variable in equation.outvars)
            found = [every if own else every.stepped(name in _POINTWISE) for own in smooth]
        known.update(zip(equation.outvars, found, strict=False))
    return list(map(read, jaxpr.outvars))


def at_edges(tree: Any, projections: bool) -> Iterator[tuple[Array, Any]]:
    """Parameters of the densities in a pytree, and which of their entries would widen the support if they changed.

    Rows lie in the span of a projection, which counts if `projections`.
    """
    for node in jax.tree.leaves(tree, lambda node: node is not tree and isinstance(node, Family | Transform)):
        if isinstance(node, Transform) and projections and not node.by_feature:
            yield from ((leaf, True) for leaf in jax.tree.leaves(node))
        elif isinstance(node, Family):
            for name, mark in node.constraints.items():
                if mark in ("positive", "probability", "simplex"):
                    for leaf in jax.tree.leaves(getattr(node, name)):
                        yield leaf, (leaf == 0) | ((leaf == 1) & (mark == "probability"))
            yield from at_edges(node, projections)
