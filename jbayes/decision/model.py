"""What a classifier consists of, apart from the methods that compute with it."""

from typing import Any, Self

import numpy as np
from jaxtyping import Float

from jbayes.arrays import AnyArray
from jbayes.data.schema import Schema
from jbayes.decision.budget import NEEDS_COLUMNS, Budget
from jbayes.decision.policy import Calibration, is_keyed, is_large_zero_one, with_reject_row, zero_one_view
from jbayes.decision.profile import Profile, read_profile
from jbayes.densities.family import Family
from jbayes.pytree import Aside, Pytree, Static
from jbayes.support.labels import Label, as_labels, find_labels, listing


class Model(Pytree):
    """The fields of `Classifier`, which describes them."""

    family: Family
    priors: AnyArray
    loss: AnyArray
    reject_cost: AnyArray | None
    calibration: Calibration | None
    outlier_level: AnyArray | None
    classes: Static[tuple[Label, ...]]
    actions: Static[tuple[Label, ...]]
    features: Static[tuple[str, ...] | None]
    ignored: Static[tuple[int, ...]]
    budget: Budget | None = None
    missing_shares: Aside[np.ndarray | None] = None
    profile: Aside[Profile | None] = None
    codes: Aside[tuple[int, ...] | None] = None

    @property
    def density(self) -> Any:
        """The densities `p(x|j)`, as they were given."""
        return self.family.unwrapped

    @property
    def n_classes(self) -> int:
        """The number of classes, C."""
        return len(self.classes)

    @property
    def n_features(self) -> int:
        """The number of features, d, with any that are ignored."""
        return self.family.n_features

    @property
    def used(self) -> np.ndarray:
        """The indices of the features that are not `ignored`."""
        return self._cached("used", lambda: np.setdiff1d(np.arange(self.n_features), self.ignored))

    def without_ignored(self) -> Self:
        """The model of the `used` features alone, which is the one that scores rows.

        Returns:
            A `Classifier` with no feature names; or this one, if it ignores nothing.
        """
        if not self.ignored:
            return self
        return self.derived(
            "without_ignored", lambda: self.replace(density=self.family.marginal(self.used), features=None, ignored=())
        )

    @property
    def loss_actions(self) -> tuple[Label, ...]:
        """The actions of the rows of `loss`: all but the one that `reject_cost` adds."""
        return self.actions if self.reject_cost is None else self.actions[:-1]

    @property
    def loss_matrix(self) -> Float[AnyArray, "A C"]:
        """`loss` and the reject row: one row for each of `actions`."""
        self._require_fixed_policy()
        return with_reject_row(self.loss, self.reject_cost)

    @property
    def real_costs(self) -> Float[AnyArray, "A C"]:
        """`loss_matrix` without what a budget has added to it. Reports count these."""
        return self.loss_matrix if self.budget is None else self.budget.real_costs(self.loss_matrix)

    def _require_fixed_policy(self) -> None:
        if self.budget is not None and self.budget.needs_columns:
            raise ValueError(NEEDS_COLUMNS)

    @property
    def action_classes(self) -> tuple[int | None, ...]:
        """For each action, the index of the class that it names, or None."""
        return self._cached("action_classes", lambda: tuple(find_labels(self.actions, self.classes)))

    @property
    def schema(self) -> Schema:
        """How to read data for this model."""
        holes: dict[str, Any] = {"ignored": self.ignored, "missing_shares": self.missing_shares}
        return self._cached(
            "schema", lambda: Schema(self.features, self.classes, self.family.levels, codes=self.codes, **holes)
        )

    def replace(self, **changes: Any) -> Self:
        """A model with some arguments changed. Nothing is fitted again, and a calibration stays.

        Args:
            **changes: any arguments of `Classifier`. `reject_cost=None` removes the reject action, and `loss=None`
                gives 0-1 loss. New `classes` rename the old ones in order.

        Returns:
            A new `Classifier`.

        Raises:
            ValueError: when a name is no argument of `Classifier`, or that refuses a value; or for a new `loss`
                under a budget, unless `budget=None` or a `reject_cost` comes with it.
        """
        changes = changes if self.budget is None else self.budget.revise(self.loss, changes)
        fields = super().__getstate__()
        if changes.keys() == {"profile"}:
            # Checking all the rest again would slow a small fit.
            model = object.__new__(type(self))
            vars(model).update(fields, profile=read_profile(changes["profile"], self.n_classes, self.n_features))
            return model
        arguments: dict[str, Any] = {"density": fields.pop("family").unwrapped, **fields, "actions": self.loss_actions}
        if unknown := [name for name in changes if name not in arguments]:
            raise ValueError(f"cannot replace {listing(unknown)}: the choices are {listing(list(arguments))}")
        if changes.get("classes") is not None:
            # Actions that name a class take its new name.
            renamed = changes["classes"] = as_labels(changes["classes"], "classes", self.n_classes)
            pairs = zip(self.loss_actions, self.action_classes, strict=False)
            arguments["actions"] = [action if index is None else renamed[index] for action, index in pairs]
        if getattr(changes.get("density"), "n_features", self.n_features) != self.n_features:
            arguments |= {"ignored": (), "missing_shares": None}
        if "loss" in changes and (changes["loss"] is None or is_keyed(changes["loss"])):
            arguments["actions"] = None
        changed = type(self)(**arguments | changes)
        if self.profile is None or "profile" in changes:
            return changed
        if changed.density is self.density and changed.ignored == self.ignored:
            return changed
        alike = changed.family.levels == self.family.levels
        return changed.replace(profile=Profile(self.profile.histograms) if alike else None)

    def minimum_error(self) -> Self:
        """The rule that errs least if these densities and priors are true.

        Returns:
            A `Classifier` with 0-1 loss, and no reject action, calibration or outlier level.
        """
        return self.replace(loss=None, reject_cost=None, calibration=None, outlier_level=None)

    def __getstate__(self) -> dict[str, Any]:
        # Pickle would write out all C² numbers of the default loss, and the copy would compute with them.
        return super().__getstate__() | ({"loss": None} if is_large_zero_one(self.loss) else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        default = state["loss"] is None
        vars(self).update(state, loss=zero_one_view(len(state["classes"])) if default else state["loss"])

    def __repr__(self) -> str:
        actions = "" if self.actions == self.classes else f", actions=[{listing(self.actions)}]"
        calibrated = "" if self.calibration is None else ", calibrated"
        return f"Classifier({self.density!r}, classes=[{listing(self.classes)}]{actions}{calibrated})"
