"""Refining a model by gradient descent on its decisions, in place of its fit to each class."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jbayes.arrays import safe_log
from jbayes.data.batch import read_batch
from jbayes.decision.classifier import Classifier
from jbayes.decision.rule import INVALID
from jbayes.decision.scoring import Scorer
from jbayes.densities.fitter import is_count
from jbayes.engine.rows import take_rows
from jbayes.engine.workers import spans
from jbayes.fitting.constraints import unconstrain
from jbayes.fitting.optimizers import Stepper

_NUMBERS_PER_CALL = 1 << 21
_LEARNING_RATE = 0.02
_DEFAULT_STEPS, _DEFAULT_BATCH = 2000, 256


def train(
    key: jax.Array,
    model: Classifier,
    x: Any,
    y: Any,
    *,
    objective: str = "log_loss",
    optimizer: optax.GradientTransformation | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    weights: Any = None,
    max_missing: float | None = None,
) -> tuple[Classifier, np.ndarray]:
    """Refine a model's densities and priors by gradient descent on its decisions, in float64 minibatches.

    Args:
        key: a JAX key, which shuffles the rows.
        model: the start, such as a fit.
        x: an array or a frame.
        y: as for `evaluate`.
        objective: "log_loss", the mean of `-log P(y|x)`; or "risk", the mean loss of a softened Bayes rule, which
            takes each action with odds inverse to its regret.
        optimizer: any optax optimiser, also one that needs the objective, as `optax.lbfgs()` does. The default is
            Adam, with a rate that decays from 0.02 to 0.
        epochs: passes over the rows; by default enough for 2,000 steps, and at most 100.
        batch_size: the rows of a step; by default 256, or all of them for L-BFGS and line searches.
        weights: as for `evaluate`.
        max_missing: as for `evaluate`.

    Returns:
        The model, and the mean objective during each epoch.

    Raises:
        ValueError: when a row is not finite or is impossible under its class, the objective diverges, or "risk" meets
            an infinite loss.

    Examples:
        >>> import jax, jbayes as jb
        >>> x, y = [[0.0], [1.0], [2.0], [3.0], [4.0], [30.0]], [0, 0, 0, 1, 1, 1]
        >>> start = jb.fit(x, y, "lda")
        >>> model, history = jb.train(jax.random.key(0), start, x, y, epochs=300)
        >>> print(start.decide(x), model.decide(x))
        [0 0 0 0 0 1] [0 0 0 1 1 1]
    """
    if objective not in ("log_loss", "risk"):
        raise ValueError(f"objective is {objective!r}, but must be 'log_loss' or 'risk'")
    if any(count is not None and not is_count(count, 1) for count in (batch_size, epochs)):
        raise ValueError(f"batch_size is {batch_size} and epochs {epochs}, but both must be whole numbers of 1 or more")
    if objective == "risk" and np.isinf(model.loss_matrix).any():
        raise ValueError("the risk objective needs finite losses: replace inf with a large number to train")
    scorer = Scorer(model, ["decision", "n_missing"], max_missing=max_missing)
    batch = read_batch(x, scorer.schema, y, weights)
    rows, codes, frequencies, scored = batch.rows, batch.codes, batch.frequencies, scorer.run(batch)
    usable = np.flatnonzero(batch.usable())
    if not len(usable):
        raise ValueError("there are no labelled rows to train on")
    if len(invalid := usable[scored.decision[usable] == INVALID]):
        raise ValueError(f"row {invalid[0]} is not finite, or is impossible under every class: correct it or drop it")
    frequencies = frequencies / frequencies[usable].mean()
    rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), np.uint32)))

    with jax.enable_x64(True):
        params, build = unconstrain(model)
        stepper = None if optimizer is None else Stepper(optimizer, params)
        usual = len(usable) if stepper and stepper.needs_one_objective else _DEFAULT_BATCH
        batch_size = min(batch_size or usual, len(usable))
        n_batches = -(-len(usable) // batch_size)
        epochs = epochs or min(-(-_DEFAULT_STEPS // n_batches), 100)
        stepper = stepper or Stepper(
            optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, epochs * n_batches)), params
        )
        run = _compiled_steps(build, stepper, objective, bool(scored.n_missing[usable].any()), n_batches == 1)
        state, history = stepper.start, np.zeros(epochs)
        # The last batch is filled with rows that have no weight.
        counted = (np.arange(n_batches * batch_size) < len(usable)).reshape(n_batches, batch_size)
        per_call = _NUMBERS_PER_CALL // (batch_size * model.n_features) + 1

        def shuffled() -> Iterator[Any]:
            order = np.resize(rng.permutation(usable), counted.shape)
            for span in spans(n_batches, per_call):
                picked = order[span]
                batches = take_rows(rows, picked.ravel()).astype(np.float64, copy=False).reshape(*picked.shape, -1)
                yield batches, codes[picked], frequencies[picked] * counted[span]

        whole = jax.device_put(list(shuffled())) if n_batches == 1 else None
        for epoch in range(epochs):
            for batches in whole or shuffled():
                state, total = run(state, batches)
                history[epoch] += float(total) * batch_size / len(usable)
            if not np.isfinite(history[epoch]):
                raise ValueError(
                    f"the objective is {history[epoch]} in epoch {epoch}: a row is impossible under its own class "
                    "(fit with smoothing), or the learning rate is too high"
                )
        return build(jax.tree.map(np.asarray, stepper.result(state))), history


def _compiled_steps(build: Any, stepper: Stepper, objective: str, masked: bool, whole: bool) -> Any:
    def mean_objective(params: Any, x: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
        model = build(params)
        log_posterior = model.log_posterior(x, observed=~jnp.isnan(x) if masked else None)
        if objective == "log_loss":
            values = -jnp.take_along_axis(log_posterior, y[:, None], 1)[:, 0]
        else:
            values = _softened_loss(log_posterior, model.loss_matrix, y)
        return (weights * values).mean()

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        return stepper.step(lambda params: mean_objective(params, *batch), state, whole)

    @jax.jit
    def run(state: Any, batches: Any) -> tuple[Any, jax.Array]:
        state, values = jax.lax.scan(step, state, batches)
        return state, values.sum()

    return run


def _softened_loss(log_posterior: jax.Array, loss: np.ndarray, y: jax.Array) -> jax.Array:
    # The floor keeps an action with no regret at all from making infinite odds.
    terms = jnp.maximum(safe_log(loss - loss.min(0)) + log_posterior[:, None], -1e3)
    choice = jax.nn.softmax(-jax.nn.logsumexp(terms, axis=2))
    return (choice * jnp.asarray(loss).T[y]).sum(1)
