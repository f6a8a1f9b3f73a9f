"""Exports, gradients, traced fits and adapted distributions, beside what a JAX user would write."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jbayes as jb
from bench.measure import best_times, print_table
from bench.problems import Case, overlapping_classes
from bench.scoring_peers import by_hand

# A name, our function, the peer's, and their arguments. Both are compiled.
Pair = tuple[str, Callable[..., Any], Callable[..., Any], tuple[Any, ...]]
_EXPORTED = [
    Case("qda", 1, 16, 4),
    Case("qda", 200_001, 16, 4),
    Case("naive", 20_001, 64, 10),
    Case("lda", 200_001, 8, 3),
]
_SLOPED = [
    Case("lda", 300_000, 3, 3),
    Case("lda", 200_000, 16, 4),
    Case("lda", 20_000, 200, 3),
    Case("lda", 20_000, 64, 40),
]
_TRAINED = [
    Case("lda", 100_000, 32, 10),
    Case("lda", 256, 64, 10),
    Case("naive", 100_000, 32, 10),
    Case("qda", 50_000, 16, 4),
]


def _exported(function: Callable[..., Any], d: int) -> Callable[..., Any]:
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, {d}"), np.float32)
    return jax.export.export(jax.jit(function))(rows).call


def _slope(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.grad(lambda x: function(x)[:, 0].sum())


def _scoring(cases: list[Case], name: str, transform: Callable[..., Any]) -> Iterator[Pair]:
    for case in cases:
        train, x = case.data()
        model = jb.fit(*train, case.kind, ddof=0, shrinkage=0)
        functions = model.posterior, jax.vmap(by_hand(case.kind, model))
        yield f"{name}, {case}", *(transform(each, case.d) for each in functions), (x,)


def _training(case: Case) -> Pair:
    """The gradient of the log loss in the means."""
    (x, y), _ = case.data()
    density = jb.fit(x, y, case.kind).density
    spread = np.float32(density.variances if case.kind == "naive" else density.cov)
    whitening = spread**-0.5 if case.kind == "naive" else np.linalg.inv(np.linalg.cholesky(spread))

    def ours(means: jax.Array, x: jax.Array) -> jax.Array:
        return jb.Classifier(type(density)(means, spread)).log_posterior(x)

    def peer(means: jax.Array, x: jax.Array) -> jax.Array:
        if case.kind == "lda":
            white = means @ whitening.T
            return jax.nn.log_softmax(x @ (white @ whitening).T - (white**2).sum(1) / 2)
        scales, deviations = whitening if case.kind == "naive" else whitening.diagonal(0, 1, 2), x[:, None] - means
        white = deviations * whitening if case.kind == "naive" else jnp.einsum("cij,ncj->nci", whitening, deviations)
        return jax.nn.log_softmax(np.log(scales).sum(1) - (white**2).sum(2) / 2)

    slopes = (
        jax.grad(lambda means, x, y, each=each: -jnp.take_along_axis(each(means, x), y[:, None], 1).mean())
        for each in (ours, peer)
    )
    rows = np.resize(x, (case.n, case.d)), np.resize(y, case.n)
    return f"grad in the means, {case}", *slopes, (np.float32(density.means) * 0.8, *rows)


def _grid(count: int) -> Pair:
    """The held-out log loss of QDA at 32 amounts of shrinkage."""
    x, y = overlapping_classes(300 + count, 12, 3)

    def ours(amount: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        model = jb.fit(x[:300], y[:300], "qda", classes=range(3), shrinkage=amount)
        return jb.evaluate(model, x[300:], y[300:]).log_loss.value

    def peer(amount: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        members = jax.nn.one_hot(y[:300], 3).T
        counts = members.sum(1)
        means = members @ x[:300] / counts[:, None]
        deviations = x[:300] - means[y[:300]]
        scatter = (deviations.T * members[:, None]) @ deviations
        target = jnp.diag(scatter.sum(0).diagonal() / (300 - 3))
        roots = jnp.linalg.cholesky((1 - amount) * scatter / (counts - 1)[:, None, None] + amount * target)
        white = jnp.einsum("cij,ncj->nci", jnp.linalg.inv(roots), x[300:, None] - means)
        joint = jnp.log(counts) - jnp.log(roots.diagonal(0, 1, 2)).sum(1) - (white**2).sum(2) / 2
        return -jnp.take_along_axis(jax.nn.log_softmax(joint), y[300:, None], 1).mean()

    mapped = (jax.vmap(each, (0, None, None)) for each in (ours, peer))
    return f"32 shrinkages, fitted and evaluated on {count:,} rows", *mapped, (np.linspace(0.01, 1, 32), x, y)


def _adapted(count: int) -> Pair:
    x = overlapping_classes(count, 16, 4)[0]
    classes = dist.Laplace(x[:4], 1 + abs(x[4:8])).to_event(1)
    model = jb.Classifier(jb.from_distribution(classes))
    return (
        f"NumPyro's Laplace, {count:,} x 16, 4",
        model.posterior,
        lambda x: jax.nn.softmax(classes.log_prob(x[:, None])),
        (x,),
    )


def run(quick: bool) -> bool:
    exported, sloped, count = ([Case("lda", 1000, 9, 3)],) * 2 + (1000,) if quick else (_EXPORTED, _SLOPED, 200_000)
    agreed = []

    def rows() -> Iterator[list[str]]:
        pairs = *_scoring(exported, "export", _exported), *_scoring(sloped, "grad", lambda each, _: _slope(each))
        for name, ours, peer, arguments in (
            *pairs,
            *map(_training, sloped if quick else _TRAINED),
            _grid(count // 20),
            _adapted(count),
        ):
            on_device = jax.device_put(arguments)
            jobs = {key: functools.partial(jax.jit(each), *on_device) for key, each in [("ours", ours), ("peer", peer)]}
            agreed.append(np.allclose(jobs["ours"](), jobs["peer"](), atol=1e-3))
            times = best_times(jobs, rounds=2, seconds=0.05, settle=0.05)
            yield [
                name.ljust(50),
                *(f"{time * 1e3:.3g}" for time in times.values()),
                f"{times['peer'] / times['ours']:.2f}",
            ]

    print_table("Under jit, in ms.", ["call".ljust(50), "jbayes", "by hand", "ratio"], rows())
    return all(agreed)
