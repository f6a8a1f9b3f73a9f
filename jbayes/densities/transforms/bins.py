"""Numbers as the indices of their bins."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jbayes.arrays import AnyArray, namespace, parameter, probabilities
from jbayes.densities.discrete import gather
from jbayes.densities.transforms.base import Columns, Transform, require_increasing
from jbayes.pytree import Static
from jbayes.support.labels import Levels

# The scale of the exponential tail beyond an outer bin, as a share of that bin's width.
_TAIL_SCALE = 0.1
_COMPARED_BITS = 4


class Bins(Transform):
    """Each number to the index of its bin, for `Transformed`.

        t(x) = b, where edges[b] <= x < edges[b + 1]

    The density is flat within a bin. The two outer bins take in all that lies beyond, in exponential tails whose scale
    is a tenth of the bin's width.

    Args:
        edges: for each feature, the B + 1 increasing edges of its bins; or an empty list, and it passes unchanged, as a
            category does.
        shares: for each feature, its bins' B shares of all rows, from which typicality is found; or an empty list.

    Raises:
        ValueError: when a feature does not have one edge more than shares, its edges do not increase, or its shares are
            not probabilities.

    Examples:
        >>> import jbayes as jb
        >>> bins = jb.Bins(edges=[[0, 1, 5]], shares=[[0.5, 0.5]])
        >>> histograms = jb.Transformed(jb.Categorical([[[0.8, 0.2], [0.2, 0.8]]]), bins)
        >>> jb.Classifier(histograms).posterior([[0.5], [99.0]]).round(3)
        array([[0.8, 0.2],
               [0.2, 0.8]])
    """

    kind = "bins"
    # (d, 2^k) each, filled up with the last edge and with 0, for a binary search.
    padded_edges: AnyArray
    padded_shares: AnyArray
    sizes: Static[tuple[int, ...]]

    def __init__(self, edges: Iterable[Any], shares: Iterable[Any]) -> None:
        edges = [parameter(own, f"edges[{i}]") for i, own in enumerate(edges)]
        shares = [parameter(own, f"shares[{i}]") for i, own in enumerate(shares)]
        sizes = [own.shape for own in edges], [own.shape for own in shares]
        if not edges or sizes[0] != [(own.size and own.size + 1,) for own in shares] or max(map(len, sizes[1])) != 1:
            raise ValueError(
                f"edges and shares have shapes {sizes[0]} and {sizes[1]}, but each feature must have one edge more "
                "than it has shares, or neither"
            )
        for i, own in enumerate(edges):
            require_increasing(own, f"edges[{i}]")
        shares = [probabilities(own, f"shares[{i}]") if own.size else own for i, own in enumerate(shares)]
        xp, counts = namespace(edges, shares), tuple(own.size for own in shares)
        width = 1 << max(*counts, 1).bit_length()
        edges = [own if own.size else np.array([0.0, 1.0]) for own in edges]
        self.padded_edges = xp.stack([xp.pad(own, (0, width - own.size), "edge") for own in edges])
        self.padded_shares = xp.stack([xp.pad(own, (0, width - own.size)) for own in shares])
        self.sizes = counts

    @property
    def edges(self) -> tuple[AnyArray, ...]:
        return tuple(own[: size and size + 1] for own, size in zip(self.padded_edges, self.sizes, strict=True))

    @property
    def shares(self) -> tuple[AnyArray, ...]:
        return tuple(own[:size] for own, size in zip(self.padded_shares, self.sizes, strict=True))

    @property
    def n_features(self) -> int:
        return len(self.sizes)

    @property
    def _last(self) -> np.ndarray:
        """(d, 1), the index of each feature's last bin, or -1 if it has none."""
        return np.array(self.sizes, np.int32)[:, None] - 1

    def feature_levels(self, inner: Levels) -> Levels:
        for i, (size, levels) in enumerate(zip(self.sizes, inner, strict=True)):
            if size and levels != tuple(range(size)):
                raise ValueError(f"feature {i} has {size} bins, so the density must give it the levels 0 to {size - 1}")
        return tuple(None if size else levels for size, levels in zip(self.sizes, inner, strict=True))

    def _bins(self, x: Columns) -> Array:
        most = max(*self.sizes, 1)
        searched = max((most - 1).bit_length() - _COMPARED_BITS, 0)

        def search(feature: tuple[Array, Array]) -> Array:
            # Comparing with a few edges fills the vector units, where a binary search among the rest must gather.
            (cells, edges), found = feature, jnp.zeros(x.shape[1], np.int32)
            for edge in range(1 << searched, most, 1 << searched):
                found = jnp.where(cells >= edges[edge], np.int32(edge), found)
            for power in reversed(range(searched)):
                found += jnp.where(cells >= gather(edges, found + (1 << power)), np.int32(1 << power), 0)
            return found

        # Outside a loop, XLA would repeat the search wherever its result is read.
        found = lax.map(search, (x, jnp.asarray(self.padded_edges)))
        return jnp.minimum(found, np.maximum(self._last, 0))

    def _extent(self, bins: Array) -> tuple[Array, Array, Array, Array]:
        """Each bin's lower edge and width, and the mass of its lower and upper tails, where its own is 1."""
        low = _look_up(self.padded_edges, bins)
        below, above = (jnp.where(bins == end, _TAIL_SCALE, 0).astype(low.dtype) for end in (0, self._last))
        return low, _look_up(self.padded_edges, bins + 1) - low, below, above

    def forward(self, x: Columns) -> Columns:
        return jnp.where(self._last >= 0, self._bins(x).astype(x.dtype), x)

    def log_jacobian(self, x: Columns) -> Columns:
        low, width, below, above = self._extent(self._bins(x))
        place = (x - low) / width
        log_density = -abs(place - jnp.clip(place, 0, 1)) / _TAIL_SCALE - jnp.log(width * (1 + below + above))
        return jnp.where(self._last >= 0, log_density, 0)

    def inverse(self, key: Array, z: Columns) -> Columns:
        low, width, below, above = self._extent(jnp.where(self._last >= 0, z, 0).astype(np.int32))
        spot_key, tail_key = jax.random.split(key)
        spot = jax.random.uniform(spot_key, z.shape, z.dtype) * (1 + below + above) - below
        inside = jnp.clip(spot, 0, 1)
        place = inside + jnp.sign(spot - inside) * _TAIL_SCALE * jax.random.exponential(tail_key, z.shape, z.dtype)
        return jnp.where(self._last >= 0, low + width * place, z)

    def tails(self, x: Columns, observed: Bool[Array, "d T"] | None) -> Float[Array, " T"] | None:
        # Šidák's correction of the least two-sided tail of any feature, among the rows of all classes.
        if not any(self.sizes):
            return None
        bins, shares = self._bins(x), jnp.asarray(self.padded_shares)
        low, width, below, above = self._extent(bins)
        place, scale = (x - low) / width, _look_up(shares, bins) / (1 + below + above)

        def beyond(others: Array, tail: Array, place: Array) -> Array:
            within = tail * jnp.exp(jnp.minimum(place, 0) / _TAIL_SCALE) + jnp.maximum(place, 0)
            return _look_up(others - shares, bins) + scale * within

        sides = beyond(shares.cumsum(1), below, place), beyond(lax.cumsum(shares, 1, reverse=True), above, 1 - place)
        counted = jnp.broadcast_to((self._last >= 0) & (True if observed is None else observed), x.shape)
        least = jnp.where(counted, jnp.clip(2 * jnp.minimum(*sides), 0, 1), 1).min(0)
        return -jnp.expm1(jnp.maximum(counted.sum(0), 1).astype(x.dtype) * jnp.log1p(-least))

    def restricted(self, kept: Sequence[int]) -> "Bins":
        edges, shares = self.edges, self.shares
        return Bins([edges[i] for i in kept], [shares[i] for i in kept])

    def variable_names(self, names: Sequence[Any]) -> list[Any]:
        return [f"bin of {name}" if size else name for name, size in zip(names, self.sizes, strict=True)]


def _look_up(table: Float[AnyArray, "d K"], indices: Array) -> Array:
    """Each row of `table` at that row of the (d, T) `indices`, which must be in range."""
    flat = indices + np.arange(0, table.size, table.shape[1], dtype=np.int32)[:, None]
    return gather(jnp.ravel(table), flat)
