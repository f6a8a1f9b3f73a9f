"""The Bayes classifier: densities, priors and a loss matrix."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jbayes.arrays import FLOAT64, AnyArray, as_numbers, cast, lift, module_of, safe_log
from jbayes.data.batch import read_batch
from jbayes.data.frame import is_frame
from jbayes.data.missing import read_missing_shares
from jbayes.decision.arguments import compute
from jbayes.decision.axes import Axes
from jbayes.decision.budget import read_budget
from jbayes.decision.model import Model
from jbayes.decision.outputs import UNROUNDED
from jbayes.decision.policy import (
    REJECT,
    read_calibration,
    read_loss,
    read_outlier_level,
    read_priors,
    read_reject_cost,
)
from jbayes.decision.profile import read_profile
from jbayes.decision.rule import reject_outliers
from jbayes.decision.thresholds import Thresholds, find_thresholds, raw_log_ratio
from jbayes.densities.family import Density, check_not_stacked
from jbayes.densities.gaussian import Discriminants
from jbayes.densities.sampling import draw_classes
from jbayes.densities.user import as_family
from jbayes.pytree import is_traced
from jbayes.support import limits
from jbayes.support.labels import as_labels, as_names, feature_indices, listing


class Classifier(Model):
    """Takes the action of least conditional risk.

        P(j|x) = p(x|j) P(j) / sum_k p(x|k) P(k)
        R(a|x) = sum_j loss[a, j] P(j|x)

    A model is an immutable pytree. Its array methods take `x` of shape (..., d), and give NumPy arrays for NumPy
    input and JAX arrays for JAX input. A row with NaN or infinity in an observed feature, or one that is impossible
    under every class, has NaN posteriors and the decision `INVALID`. For tables, use `score`.

    Args:
        density: the densities `p(x|j)` of all C classes over d features.
        priors: (C,), or keyed by class. Equal by default.
        loss: (A, C), with a row for each action and a column for each true class, or keyed as
            `loss[action][true_class]`. 0-1 by default. `inf` forbids an action wherever that class is possible.
        reject_cost: adds the action "reject", with this loss for every class.
        classes: C labels, which are text, numbers or booleans. By default 0 to C - 1.
        actions: the names of the rows of `loss`. By default its keys, or else the classes.
        features: d names, by which the columns of tables are matched.
        calibration: a `Calibration`, as `calibrate` finds. It changes posteriors, risks and decisions.
        outlier_level: rows whose `typicality` is below it are rejected. It adds that action if there is none.
        ignored: features, by name or index, that are integrated out of every row, whatever it holds there.
        missing_shares: (d,), the share of training rows that lacked each feature. By it `score` detects a lost one.
        profile: what `drift` knows of the training rows, as a fit or `add_profile` finds.
        codes: (C,), the whole number that stands for each named class in a class map.
        budget: what `operating_point` records of a `reject_rate`. `replace(budget=None)` lifts it.

    Each argument is also an attribute. `actions` ends with "reject" if there is a `reject_cost`, and `ignored` holds
    indices.

    Raises:
        ValueError: when an argument does not match the classes or features, the priors do not sum to 1, or a loss
            is NaN.

    Examples:
        >>> import jbayes as jb
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], reject_cost=0.2)
        >>> fish.posterior([5.0]).round(3)
        array([0.818, 0.182])
        >>> [fish.actions[index] for index in fish.decide([[3.0], [5.5], [8.0]])]
        ['salmon', 'reject', 'bass']
        >>> fish.replace(priors=[0.1, 0.9]).risk([5.0]).round(3)
        array([0.668, 0.332, 0.2  ])
    """

    def __init__(
        self,
        density: Density,
        *,
        priors: Any = None,
        loss: Any = None,
        reject_cost: Any = None,
        classes: Iterable[Any] | None = None,
        actions: Iterable[Any] | None = None,
        features: Iterable[Any] | None = None,
        calibration: Any = None,
        outlier_level: Any = None,
        ignored: Iterable[Any] = (),
        missing_shares: Any = None,
        profile: Any = None,
        codes: Iterable[int] | None = None,
        budget: Any = None,
    ) -> None:
        self.family = as_family(density)
        classes = as_labels(range(density.n_classes) if classes is None else classes, "classes", density.n_classes)
        loss, actions = read_loss(loss, actions, classes)
        self.calibration, self.outlier_level = read_calibration(calibration, classes), read_outlier_level(outlier_level)
        if outlier_level is not None and reject_cost is None and REJECT not in actions:
            reject_cost = np.inf
        reject_cost = read_reject_cost(reject_cost, classes, actions)
        self.priors, self.loss = read_priors(priors, classes), loss
        self.reject_cost, self.classes = reject_cost, classes
        self.actions = actions if reject_cost is None else (*actions, REJECT)
        self.budget = read_budget(budget, classes, self.actions)
        self.features = None if features is None else as_names(features, "features", density.n_features)
        self.ignored = tuple(sorted(set(feature_indices(ignored, self.features, density.n_features))))
        if self.ignored and (len(self.ignored) == density.n_features or not self.family.offers("marginal")):
            raise ValueError("`ignored=` needs a density with a marginal() method, and must leave it a feature")
        self.missing_shares = read_missing_shares(missing_shares, density.n_features)
        self.profile = read_profile(profile, len(classes), density.n_features)
        numbers = () if codes is None else as_labels(codes, "codes", len(classes))
        if not all(type(code) is int for code in numbers):
            raise ValueError("codes must hold a whole number for each class")
        self.codes = tuple(map(int, numbers)) or None

    def log_likelihood(self, x: Any, *, observed: Any = None) -> Float[AnyArray, "... C"]:
        """The log density of each class, `log p(x|j)`. Calibration does not change it.

        Args:
            x: rows, (..., d).
            observed: as for `posterior`.

        Returns:
            (..., C).
        """
        return compute(self, "log_likelihood", x, observed)

    def log_likelihood_ratio(self, x: Any, *, observed: Any = None) -> Float[AnyArray, "..."]:
        """For two classes, `log p(x|0) - log p(x|1)`.

        Args:
            x: rows, (..., d).
            observed: as for `posterior`.

        Returns:
            One number for each row.

        Raises:
            ValueError: when the model does not have two classes.
        """
        self._require_two_classes("log_likelihood_ratio")
        return compute(self, "log_likelihood_ratio", x, observed)

    def log_evidence(
        self, x: Any, *, observed: Any = None, priors: Any = None, log_priors: Any = None
    ) -> Float[AnyArray, "..."]:
        """The log density of a row, `log p(x) = log sum_j p(x|j) P(j)`. Calibration does not change it.

        Args:
            x: rows, (..., d).
            observed: as for `posterior`.
            priors: as for `posterior`.
            log_priors: as for `posterior`.

        Returns:
            One number for each row.
        """
        return compute(self, "log_evidence", x, observed, priors, log_priors=log_priors)

    def log_posterior(
        self, x: Any, *, observed: Any = None, priors: Any = None, log_priors: Any = None
    ) -> Float[AnyArray, "... C"]:
        """`log P(j|x)`, which keeps its digits where the posterior rounds to 0 or 1.

        Args:
            x: rows, (..., d).
            observed: as for `posterior`.
            priors: as for `posterior`.
            log_priors: as for `posterior`.

        Returns:
            (..., C).
        """
        return compute(self, "log_posterior", x, observed, priors, log_priors=log_priors)

    def posterior(
        self, x: Any, *, observed: Any = None, priors: Any = None, log_priors: Any = None
    ) -> Float[AnyArray, "... C"]:
        """The probability of each class, `P(j|x) = p(x|j) P(j) / p(x)`, after any calibration.

        Args:
            x: rows, (..., d): an array, a list or a sparse matrix.
            observed: a boolean mask that broadcasts to `x`. Features are integrated out where it is false.
            priors: in place of the model's: (C,), keyed by class, or (..., C) for each row.
            log_priors: the same as logarithms, which need not be normalised and do not underflow.

        Returns:
            (..., C).

        Raises:
            ValueError: when `x` is a table or does not have d features, another argument has the wrong shape, or
                the density cannot leave out what is not `observed`. The other array methods raise alike.
        """
        return compute(self, "posterior", x, observed, priors, log_priors=log_priors)

    def risk(
        self, x: Any, *, observed: Any = None, priors: Any = None, log_priors: Any = None, loss: Any = None
    ) -> Float[AnyArray, "... A"]:
        """The expected loss of each action, `R(a|x) = sum_j loss[a, j] P(j|x)`.

        Args:
            x: rows, (..., d).
            observed: as for `posterior`.
            priors: as for `posterior`.
            log_priors: as for `posterior`.
            loss: in place of the model's: (A, C), keyed, or (..., A, C) for each row. If it has no reject row,
                the model's is kept.

        Returns:
            (..., A), in the order of `actions`. Under 0-1 loss the least entry is `P(error|x)`.
        """
        return compute(self, "risk", x, observed, priors, loss, log_priors)

    def decide(
        self,
        x: Any,
        *,
        observed: Any = None,
        priors: Any = None,
        log_priors: Any = None,
        loss: Any = None,
        outlier_level: float | None = None,
    ) -> Int[AnyArray, "..."]:
        """The action of least risk. Ties go to the first.

        Args:
            x: rows, (..., d).
            observed: as for `posterior`.
            priors: as for `posterior`.
            log_priors: as for `posterior`.
            loss: as for `risk`.
            outlier_level: rows whose `typicality` is below it are rejected, whatever their risks. By default the
                model's.

        Returns:
            For each row, an int32 index into `actions`, or `INVALID`.

        Raises:
            ValueError: when there is an outlier level but no action "reject", or the density has no `typicality`;
                or when the level is above 0.999 and `x` is a float32 JAX array.
        """
        decision = compute(self, "decision", x, observed, priors, loss, log_priors)
        if (outlier_level := self.outlier_level if outlier_level is None else outlier_level) is None:
            return decision
        return reject_outliers(decision, compute(self, UNROUNDED, x, observed), outlier_level, self.actions)

    def feature_evidence(self, x: Any, *, observed: Any = None) -> Float[AnyArray, "... C d"]:
        """What each feature adds to the log-likelihood of the others, `log p(x_i | the other features, j)`.

        The difference between two classes is the feature's weight of evidence: what it adds to their log odds, before
        any calibration.

        Args:
            x: rows, (..., d).
            observed: as for `posterior`.

        Returns:
            (..., C, d), with 0 for a feature that is ignored or not observed.

        Raises:
            ValueError: when the density cannot leave a feature out.

        Examples:
            >>> import jbayes as jb
            >>> evidence = jb.Classifier(jb.Gaussian([[0, 0], [2, 1]], [[1, 0], [0, 1]])).feature_evidence([2, 0])
            >>> evidence[1] - evidence[0]
            array([ 2. , -0.5])
        """
        return self._with_ignored_zeros(compute(self, "feature_evidence", x, observed))

    def typicality(self, x: Any, *, observed: Any = None) -> Float[AnyArray, "..."]:
        """The probability that a class gives a row farther out than `x`, for the class where that is greatest.

        For Gaussian classes this is the chi-square tail of the squared Mahalanobis distance.

        Args:
            x: rows, (..., d).
            observed: as for `posterior`.

        Returns:
            A number from 0 to 1 for each row.

        Raises:
            ValueError: when the density has no notion of distance, as those of counts and categories do not.
        """
        return compute(self, "typicality", x, observed)

    def transform(self, x: Any, *, observed: Any = None) -> Float[AnyArray, "... k"]:
        """Each row's coordinates `z = (x - m) W` along the axes of `project`, or else along all of Fisher's.

        Args:
            x: rows, (..., d); or a table, whose nulls are missing features.
            observed: as for `posterior`. A row that lacks features gets its expected coordinates.

        Returns:
            (..., k), for k axes.

        Raises:
            ValueError: when the model is not projected and has no Fisher's axes, as with one class or counts.
        """
        axes = Axes.of(self)
        if is_frame(x) and observed is None:
            return axes.of_batch(read_batch(x, self.schema))
        return axes.of_array(x, observed)

    def sample(self, key: Array, n: Any) -> tuple[Float[Array, "n d"], Int[Array, " n"]]:
        """Draws labelled rows from the model.

        Args:
            key: a JAX random key. It gives the same rows under `jit` and on any device, up to rounding.
            n: the number of rows, whose classes are drawn from the priors; or one count for each class.

        Returns:
            The rows `x`, (n, d), and their indices `y` into `classes`, as JAX arrays in the caller's precision.

        Raises:
            ValueError: when the density has no sampler, or `n` does not hold counts.
        """
        check_not_stacked(self.priors, 1, "priors")
        counts = as_numbers(n, "n")
        if counts.shape not in ((), (self.n_classes,)) or not np.all((counts >= 0) & (counts % 1 == 0)):
            raise ValueError(f"n is {n!r}, but must be a count, or one count for each of {self.n_classes} classes")
        limits.SAMPLED_CELLS.check(int(counts.sum()) * self.n_features, "the sample would have")
        class_key, row_key = jax.random.split(key)
        if counts.shape:
            y = jnp.asarray(np.repeat(np.arange(self.n_classes, dtype=np.int32), counts.astype(int)))
        else:
            y = draw_classes(class_key, self.priors, int(counts))
        return self.family.sample(row_key, y), y

    def subset(self, features: Any) -> "Classifier":
        """The model of some features, with the others integrated out.

        Args:
            features: names or indices, in the order that the new model takes them. Indices may be traced.

        Returns:
            A `Classifier` with the same classes, priors and loss. Ignored features stay so, unless it has no others.

        Raises:
            ValueError: when a feature is unknown or repeated, or the density has no `marginal`.
        """
        marginal, softened = self.family.marginal, self.calibration and self.calibration.softened()
        if is_traced(features):
            if self.ignored:
                raise ValueError("traced indices might name an ignored feature: take a subset of without_ignored()")
            return self.replace(
                density=marginal(jnp.asarray(features)),
                calibration=softened,
                features=None,
                missing_shares=None,
                profile=None,
            )
        indices = feature_indices(features, self.features, self.n_features)
        if not indices or len(set(indices)) < len(indices):
            raise ValueError(f"subset needs one or more different features, not [{listing(list(features))}]")
        names = None if self.features is None else [self.features[index] for index in indices]
        ignored = np.flatnonzero(marked := np.isin(indices, self.ignored))
        keeps_all = bool(np.isin(self.used, indices).all())
        return self.replace(
            density=marginal(np.array(indices)),
            features=names,
            ignored=() if marked.all() else ignored,
            calibration=self.calibration if keeps_all else softened,
            missing_shares=None if self.missing_shares is None else self.missing_shares[indices],
            profile=self.profile and self.profile.subset(indices, keeps_all),
        )

    def discriminants(self) -> Discriminants:
        """For Gaussian classes, the terms of `log p(x|j) + log P(j)`, after any calibration.

        Returns:
            The `Discriminants`, in which an ignored feature has zeros.

        Raises:
            ValueError: when the classes are not Gaussian.
        """
        family = self.without_ignored().family
        if (low_rank := family.as_low_rank()) is None and family.as_gaussian() is None:
            raise ValueError(f"discriminants needs Gaussian classes, not {type(self.density).__name__}")
        quadratic, linear, constant = (low_rank or family.as_gaussian().to_gaussian()).discriminants()
        # A matrix that wide classes share is not copied for each.
        shared = isinstance(quadratic, np.ndarray) and not quadratic.strides[0]
        quadratic = quadratic[:1] if shared else quadratic
        if self.calibration is not None:
            temperature, offsets = self.calibration
            quadratic, linear, constant = (
                quadratic / temperature,
                linear / temperature,
                constant / temperature + offsets,
            )
        quadratic = self._with_ignored_zeros(self._with_ignored_zeros(quadratic), -2)
        return Discriminants(
            np.broadcast_to(quadratic, (self.n_classes, *quadratic.shape[1:])) if shared else quadratic,
            self._with_ignored_zeros(linear),
            constant + safe_log(lift(self.priors)[1]),
        )

    def thresholds(self) -> Thresholds:
        """For two classes, the likelihood ratios `p(x|0) / p(x|1)` at which the action of least risk changes.

        Returns:
            The `Thresholds`. They allow for calibration, and say nothing of outliers.

        Raises:
            ValueError: when the model does not have two classes, or its priors or loss are traced.
        """
        self._require_two_classes("thresholds")
        check_not_stacked(self.priors, 1, "priors")
        if is_traced(self.priors, self.loss_matrix, self.calibration):
            raise ValueError("the number of thresholds depends on the priors and loss: call this outside jit")
        _, priors, loss = lift(self.priors, self.loss_matrix)
        found = find_thresholds(priors, loss, self.actions)
        if self.calibration is None:
            return found
        with np.errstate(over="ignore"):
            return found._replace(cuts=np.exp(raw_log_ratio(np.log(found.cuts), cast(self.calibration, FLOAT64))))

    def _with_ignored_zeros(self, values: AnyArray, axis: int = -1) -> AnyArray:
        """Values of the `used` features, with a 0 inserted for each of the others."""
        if not self.ignored:
            return values
        return module_of(values).insert(values, np.subtract(self.ignored, range(len(self.ignored))), 0, axis)

    def _require_two_classes(self, method: str) -> None:
        if self.n_classes != 2:
            raise ValueError(f"{method} needs two classes, and this model has {self.n_classes}")
