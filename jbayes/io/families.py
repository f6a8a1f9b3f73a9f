"""The densities that files can hold, by the name that files give them."""

from typing import Any

from jbayes.densities.diagonal import DiagonalGaussian
from jbayes.densities.gaussian import Gaussian
from jbayes.labels import listing

# A family's constructor takes its leaves, by name.
FAMILIES: dict[str, Any] = {"gaussian": Gaussian, "diagonal_gaussian": DiagonalGaussian}


def family_name(density: Any) -> str:
    for name, family in FAMILIES.items():
        if type(density) is family:
            return name
    raise ValueError(f"a {type(density).__name__} cannot be saved: model files hold only jbayes's own densities")


def build_density(name: str, parameters: dict[str, Any]) -> Any:
    if name not in FAMILIES:
        raise ValueError(f"density.family is {name!r}, but must be one of {listing(list(FAMILIES))}")
    family = FAMILIES[name]
    if set(parameters) != set(family.leaf_names):
        raise ValueError(f"a {name} density takes {listing(family.leaf_names)}, not {listing(list(parameters))}")
    return family(**parameters)
