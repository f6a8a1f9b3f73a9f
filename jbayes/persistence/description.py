"""Models as saved files and TOML describe them: for a density, its family's name and its constructor's arguments."""

import inspect
from typing import Any

from jbayes.decision.classifier import Classifier
from jbayes.decision.policy import is_large_zero_one
from jbayes.densities.family import Family, map_inner
from jbayes.densities.registry import FAMILIES, look_up
from jbayes.support.labels import listing


def describe(model: Classifier) -> dict[str, Any]:
    """The arguments that build the model, under the keys of a TOML model."""
    shares = {} if model.missing_shares is None else {"missing_shares": model.missing_shares}
    profile = {} if model.profile is None else {"profile": model.profile.description()}
    codes = {} if model.codes is None else {"codes": model.codes}
    return describe_policy(model) | shares | profile | codes | {"density": describe_density(model.density)}


def describe_policy(model: Classifier) -> dict[str, Any]:
    """All but the density."""
    names = {"classes": model.classes, "actions": model.loss_actions, "features": model.features}
    policy = {
        "priors": model.priors,
        "loss": None if is_large_zero_one(model.loss) else model.loss,
        "reject_cost": model.reject_cost,
    }
    if model.calibration is not None:
        policy["calibration"] = model.calibration._asdict()
    if model.outlier_level is not None:
        policy["outlier_level"] = model.outlier_level
    if model.budget is not None:
        policy["budget"] = model.budget.description()
    return names | policy | ({"ignored": model.ignored} if model.ignored else {})


def describe_density(density: Any) -> dict[str, Any]:
    if FAMILIES.get(getattr(density, "name", "")) is not type(density):
        raise ValueError(f"a {type(density).__name__} cannot be saved: model files hold only registered families")
    arguments = {name: map_inner(describe_density, value) for name, value in density.arguments().items()}
    return {"family": density.name, **arguments}


def build_density(description: Any, key: str = "density") -> Family:
    """`key` is where the description stands in its file."""
    if not isinstance(description, dict) or "family" not in description:
        raise ValueError(f"the key {key}.family is missing")

    def built(value: Any, key: str) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return [build_density(part, f"{key}[{index}]") for index, part in enumerate(value)]
        # A transform has a kind, and its density builds it.
        return build_density(value, key) if isinstance(value, dict) and "kind" not in value else value

    family = look_up(FAMILIES, description["family"], f"{key}.family")
    arguments = {name: built(value, f"{key}.{name}") for name, value in description.items() if name != "family"}
    try:
        return family(**arguments)
    except TypeError:
        taken = list(inspect.signature(family).parameters)
        raise ValueError(
            f"{key}: a {family.name} density takes {listing(taken)}, as lists, not {listing(list(arguments))}"
        ) from None
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
