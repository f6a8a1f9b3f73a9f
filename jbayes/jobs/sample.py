"""Drawing rows from a model into a file."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jbayes.data.columns import label_array
from jbayes.data.formats.writers import encode, table_suffix, write_encoded
from jbayes.decision.classifier import Classifier
from jbayes.engine.workers import map_units, spans
from jbayes.support.labels import level_values

_SAMPLE_NUMBERS = 1 << 20


def sample_file(model: Classifier, n: int, seed: int, output: Path, label: str, dtype: np.dtype) -> None:
    """Draw in float64. The same seed gives the same file on any number of cores."""
    features = model.schema.feature_names
    if label in features:
        raise ValueError(f"a feature is called {label!r}: give the label column another name with `label=`")
    classes, suffix = label_array(model.classes), table_suffix(output)
    step = min(max(_SAMPLE_NUMBERS // model.n_features, 1), max(n, 1))
    priors, family = np.asarray(model.priors, np.float64), model.family
    # Outside a trace, normal rows come from the fused kernel. Other samplers are quicker compiled whole.
    draw = family.sample if family.as_gaussian() is family else jax.jit(lambda key, y: family.sample(key, y))

    def block(span: slice) -> Any:
        # JAX's splitting of keys is slow to compile. Blocks have one size, so that the sampler compiles once.
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[span.start // step]))
        bits: Any = rng.integers(1 << 32, size=2, dtype=np.uint32)
        key = jax.random.wrap_key_data(bits, impl="threefry2x32")
        y = rng.choice(len(priors), step, p=priors / priors.sum()).astype(np.int32)
        x, y = (np.asarray(own)[: min(span.stop, n) - span.start] for own in (draw(key, y), y))
        columns = [
            label_array(levels).take(pc.index_in(values, pa.array(level_values(levels))))
            if levels
            else values.astype(dtype, copy=False)
            for values, levels in zip(x.T.copy(), family.levels, strict=True)
        ]
        return encode(pa.table([*columns, classes.take(y)], names=[*features, label]), suffix)

    write_encoded(map_units(block, spans(max(n, 1), step)), output)
