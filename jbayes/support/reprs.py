"""Short reprs for results: numbers to a few digits, and long arrays by their shape."""

import dataclasses
from typing import Any, TypeVar

import jax
import numpy as np

Kind = TypeVar("Kind", bound=type)

MOST_ITEMS = 6


def brief(kind: Kind) -> Kind:
    """Give a named tuple or a dataclass a short repr. Its `_stand_ins` are shown in place of costly fields."""
    names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]

    def describe(result: Any) -> str:
        stand_ins = getattr(result, "_stand_ins", {})
        values = {name: stand_ins[name] if name in stand_ins else getattr(result, name) for name in names}
        return f"{kind.__name__}({', '.join(f'{name}={_shown(value)}' for name, value in values.items())})"

    kind.__repr__ = describe  # type: ignore[assignment, method-assign]
    return kind


def _shown(value: Any) -> str:
    if getattr(value, "_fields", None) == ("value", "stderr", "low", "high"):
        spread = f" ({_shown(value.low)} to {_shown(value.high)})" if getattr(value.value, "shape", ()) == () else ""
        return _shown(value.value) + spread
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(value, jax.core.Tracer):
        value = value.tolist() if value.size <= MOST_ITEMS else value
    if hasattr(value, "shape"):
        return f"<shape {value.shape}>"
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.4g}"
    if type(value) in (list, tuple, dict):
        if len(value) > MOST_ITEMS or (type(value) is list and any(isinstance(item, tuple) for item in value)):
            return f"<{len(value):,} items>"
        return repr(value) if isinstance(value, dict) else f"[{', '.join(map(_shown, value))}]"
    return repr(value)
