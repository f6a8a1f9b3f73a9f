"""Each translation against JAX's own result, on ordinary and awkward numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, special, stats

from jbayes.persistence.onnx.tiles import Pass, Tiles
from tests.persistence.runtime import session_of

rng = np.random.default_rng(0)
D = 6
ROWS = np.concatenate([rng.normal(size=(40, D)) * 3, np.arange(-9, 9).reshape(-1, D) / 2]).astype(np.float32)
SIZES = np.array([0, 1e-30, 1e-9, 0.09, 0.11, 0.5, 1, 2, 2.5, 7.25, 26, 100, 1e9, 1e30, np.inf], np.float32)
AWKWARD = np.concatenate([SIZES, -SIZES]).reshape(-1, D)
TABLE, CUBE = rng.normal(size=(5, 3)), rng.normal(size=(2, 3, 4))
COV = np.cov(rng.normal(size=(D, 20)))


def agree(functions, rows, rtol=1e-10, atol=1e-13):
    def each(row):
        flat = (jax.tree.leaves(function(row.astype(float))) for function in functions)
        return [jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in leaves]) for leaves in flat]

    graph = Tiles()
    with jax.enable_x64(True), np.errstate(all="ignore"):
        expected = jax.jit(lambda rows: lax.map(each, rows))(rows)
        results = graph.over_rows(graph.takes("f4", ("n", D), "x"), D, [Pass(lambda row: (*each(row), False), [])])
    for result in results:
        graph.gives(result.name, result.dtype, ("n", *result.shape))
    for number, pair in enumerate(zip(session_of(graph.to_model()).run(None, {"x": rows}), expected, strict=True)):
        np.testing.assert_allclose(*pair, rtol=rtol, atol=atol, err_msg=f"function {number}")


def index(x):
    return x.astype(np.int32)


def test_special_functions():
    relative = [jnp.log1p, jnp.expm1, lax.erf, lax.erfc, jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.sign, jnp.cbrt]
    relative += [jnp.exp2, jnp.sinh, jnp.cosh, jnp.tanh, jax.nn.sigmoid, jnp.isfinite, lambda x: lax.rsqrt(abs(x))]
    relative += [special.ndtr, jnp.log2, lambda x: jnp.polyval(np.arange(3.0, 0, -1), jnp.tanh(x))]
    relative += [jnp.arctanh, index, lambda x: x**-3, lambda x: abs(x) ** 0.7, jax.nn.softplus, special.log_ndtr]
    agree(relative, AWKWARD, atol=1e-300)
    agree([special.gammaln], AWKWARD)
    agree([special.gammaln, jnp.sin, jnp.cos, jnp.tan, jnp.arcsinh, lambda x: x % 1.5], ROWS)


def test_nan_is_neither_dropped_nor_misplaced():
    rows = np.where(np.eye(len(ROWS), D, dtype=bool) | (rng.random(ROWS.shape) < 0.1), np.nan, ROWS)
    agree(
        [
            lambda x: [f(x.reshape(2, 3), axis) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin) for axis in (0, 1)],
            lambda x: (jnp.maximum(x, 0), jnp.minimum(1, x), jnp.maximum(x, x[::-1]), x.clip(-1, 1), jnp.sign(x)),
            lambda x: (jnp.sort(x), lax.top_k(x, 2)[0], jnp.exp(x), jnp.tanh(x), jnp.log1p(abs(x)), index(x)),
        ],
        rows,
    )


@pytest.mark.slow
def test_the_incomplete_beta_function():
    a, b = np.array([0.5, 1.25, 3, 20, 500])[:, None, None], np.array([0.5, 1, 6.5, 64, 1000])[:, None]
    rows = np.append(rng.beta(0.3, 0.3, 20 * D - 2), [0, 1]).reshape(-1, D).astype(np.float32)
    agree([lambda x: special.betainc(a, b, x)], rows, rtol=1e-9, atol=1e-300)


@pytest.mark.slow
def test_shapes_and_reductions():
    agree(
        [
            lambda x: (x.reshape(2, 3).T, x[::2], x[::-1], jnp.tile(x, 2), jnp.stack([x, 2 * x], 1), jnp.split(x, [2])),
            lambda x: (jnp.pad(x, (1, 2), constant_values=7), x.at[np.array([4, 1])].set(x[:2]), jnp.append(x, 1)),
            lambda x: jnp.broadcast_to(x[:3, None], (2, 3, 4)).reshape(4, 6)[1:],
            lambda x: [f(CUBE * x[:4], axis) for f in (jnp.sum, jnp.max, jnp.min, jnp.prod) for axis in (0, 1, (0, 2))],
            lambda x: (jnp.broadcast_to(x, (3, D)).sum(0), (x > 0).all(), (x > 0).any(), (x > 0).sum(), (x > 0).max()),
            lambda x: (x.argmax(), x.argmin(), (x > 0).argmax(), jnp.sort(x), lax.top_k(x, 2), x.cumsum()),
            lambda x: (x[:3] @ TABLE.T, x[:3] @ CUBE, CUBE @ x[:4], x @ x, jnp.outer(x, x), CUBE @ (CUBE.mT * x[0])),
            lambda x: (x.reshape(2, 3) @ x.reshape(3, 2), jnp.einsum("bij,bi->jb", CUBE, x.reshape(2, 3))),
            lambda x: (
                index(x) // 2,
                index(x) % 3,
                (x > 0) != (x > 1),
                jnp.where(x > 0, x > 2, x < -2),
                x.astype(bool),
            ),
            lambda x: (
                lax.div(index(x), index(x[::-1])),
                lax.rem(index(x), index(x[::-1])),
                lax.div(index(x), index(TABLE[0, 0] * 0)),
            ),
            lambda x: (index(x).astype(np.uint32) - np.uint32(2), (x > 0) < (x > 1), lax.clamp(-1.0, x, 1.0)),
        ],
        ROWS,
    )


@pytest.mark.slow
def test_look_ups_in_and_out_of_range():
    table = jnp.asarray
    agree(
        [
            lambda x: (table(TABLE)[index(x)], table(TABLE)[index(x), index(x[::-1])], table(CUBE)[:, index(x[0])]),
            lambda x: (x[index(x)], x.reshape(3, 2)[index(x[:2])], jnp.take(x, index(x), mode="fill", fill_value=9)),
            lambda x: jnp.take_along_axis(table(TABLE), index(x).reshape(2, 3), 0, mode="clip"),
            lambda x: lax.dynamic_slice(table(TABLE), (index(x[0]), index(x[1])), (2, 2)),
            lambda x: jax.vmap(lambda at: lax.dynamic_slice(x, (at,), (3,)))(index(x)),
            lambda x: lax.dynamic_update_slice(x, x[:2], (index(x[2]),)),
            lambda x: [jnp.searchsorted(np.arange(-4.0, 5), x, side) for side in ("left", "right")],
            lambda x: (jnp.interp(x, np.arange(5.0), TABLE[:, 0]), jnp.diagonal(jnp.outer(x, x))),
        ],
        ROWS,
    )


def test_loops_and_branches():
    def halve(x):
        return lax.while_loop(lambda s: abs(s[0]) > 0.3, lambda s: (s[0] / 2, s[1] + 1), (x, 0))

    agree(
        [
            lambda x: lax.scan(lambda total, own: (total * 0.5 + own, total), 0.0, x, reverse=True),
            lambda x: lax.fori_loop(0, 5, lambda i, total: total + jnp.asarray(TABLE)[i] * x[i], jnp.zeros(3)),
            lambda x: lax.map(lambda own: (own * x[:3]).sum(), TABLE),
            lambda x: (halve(x[0]), jax.vmap(halve)(x)),
            lambda x: (lax.cond(x[0] > 0, jnp.exp, jnp.abs, x), lax.switch(index(x[1]), [jnp.sin, abs, jnp.exp], x)),
        ],
        ROWS,
    )


@pytest.mark.slow
def test_factorisations():
    def solves(x, a):
        cases = ((left, lower, turned) for left in (False, True) for lower in (False, True) for turned in (False, True))
        return [
            lax.linalg.triangular_solve(a, jnp.outer(x, x + 1), left_side=left, lower=lower, transpose_a=turned)
            for left, lower, turned in cases
        ]

    agree(
        [
            lambda x: (jnp.linalg.cholesky(COV + jnp.outer(x, x)), solves(x, COV + jnp.diag(x**2)), solves(x, COV)),
            lambda x: (jnp.linalg.solve(COV, x), stats.multivariate_normal.logpdf(x, np.ones(D), COV)),
            lambda x: linalg.solve_triangular(COV * x, x, unit_diagonal=True),
        ],
        ROWS,
        atol=1e-10,
    )
