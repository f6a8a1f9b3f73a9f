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

    def block(span: slice) -> Any:
        # Blocks have one size, so that the sampler is compiled once.
        drawn = model.sample(jax.random.fold_in(jax.random.key(seed), span.start // step), step)
        x, y = (np.asarray(part)[: min(span.stop, n) - span.start] for part in drawn)
        columns = [
            label_array(levels).take(pc.index_in(values, pa.array(level_values(levels))))
            if levels
            else values.astype(dtype, copy=False)
            for values, levels in zip(x.T.copy(), model.family.levels, strict=True)
        ]
        return encode(pa.table([*columns, classes.take(y)], names=[*features, label]), suffix)

    write_encoded(map_units(block, spans(max(n, 1), step)), output)
