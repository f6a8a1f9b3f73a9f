"""The immutable pytree that models, densities and kernels are made of."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar, Self, TypeVar

import jax

T = TypeVar("T")


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a JAX tracer, whose value cannot be inspected."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def _with_types(value: Any) -> tuple[Any, ...]:
    return tuple(map(_with_types, value)) if isinstance(value, tuple) else (type(value), value)


class _Static:
    """Static fields, compared by type as well: (0, 1) and (False, True) must not share compiled code."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values
        self._key = _with_types(values)
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Static) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return repr(self.values)


class Pytree:
    """A subclass lists its array fields in `leaf_names` and its hashable ones in `static_names`.

    Unflattening skips `__init__`, since JAX passes tracers, None and batched arrays as leaves.
    """

    leaf_names: ClassVar[tuple[str, ...]] = ()
    static_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        keys = [jax.tree_util.GetAttrKey(name) for name in cls.leaf_names]

        def flatten_with_keys(node: Self) -> tuple[Iterable[tuple[Any, Any]], _Static]:
            leaves, static = node._flatten()
            return zip(keys, leaves, strict=True), static

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, cls._unflatten, cls._flatten)

    def _flatten(self) -> tuple[list[Any], _Static]:
        static = self._cached("static", lambda: _Static(tuple(getattr(self, n) for n in self.static_names)))
        return [getattr(self, name) for name in self.leaf_names], static

    @classmethod
    def _unflatten(cls, static: _Static, leaves: Iterable[Any]) -> Self:
        node = object.__new__(cls)
        node._set(**dict(zip(cls.leaf_names + cls.static_names, (*leaves, *static.values), strict=True)))
        return node

    def _set(self, **fields: Any) -> None:
        self.__dict__.update(fields)

    def _cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        cache = self.__dict__.setdefault("_cache", {})
        if key not in cache:
            cache[key] = compute()
        return cache[key]

    def derived(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, kept beside the pytree unless it would outlive a trace."""
        return compute() if self.traced else self._cached(key, compute)

    @property
    def traced(self) -> bool:
        return self._cached("traced", lambda: is_traced(self))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable: build a new one to change {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.leaf_names + self.static_names}
