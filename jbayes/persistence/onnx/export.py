"""`to_onnx`."""

import json
import os
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes.decision.classifier import Classifier
from jbayes.engine.plan import use_cpu
from jbayes.support.atomic import replacing
from jbayes.support.stores import as_path

if TYPE_CHECKING:
    from onnx import ModelProto


def to_onnx(model: Classifier, path: str | os.PathLike[str] | None = None, *, missing: bool = False) -> "ModelProto":
    """Exports the whole classifier as an ONNX graph: transform, densities, calibration, priors, loss and outlier level.

    The input `x` is float32, (rows, d), as the array methods take it. The outputs are theirs too: `posterior`,
    (rows, C); `risk`, (rows, A); and `decision`, an int64 index into `actions`. A row with NaN or infinity in a feature
    that is not ignored, or that no class can produce, gets NaN and the decision -1. The metadata holds `features`,
    `levels`, `ignored`, `classes`, `actions` and `missing`, each as JSON.

    Args:
        model: a `Classifier`, of any density whose operations ONNX can express.
        path: a file to write the graph to, whole or not at all.
        missing: whether NaN is instead a feature that was not measured, and is integrated out as `score` does.

    Returns:
        An `onnx.ModelProto` of opset 17.

    Raises:
        ValueError: when the density needs an operation that ONNX lacks, which is named; or when `missing` is set and
            it cannot integrate features out.
        ImportError: when the extra `onnx` is not installed.

    Examples:
        >>> import jbayes as jb, numpy as np, onnxruntime
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"])
        >>> session = onnxruntime.InferenceSession(jb.to_onnx(fish).SerializeToString())
        >>> session.run(["decision"], {"x": np.float32([[3], [8], [np.nan]])})[0].tolist()
        [0, 1, -1]
    """
    # These need the extra.
    from jbayes.persistence.onnx.graph import NotExportableError
    from jbayes.persistence.onnx.passes import OUTPUTS, passes_of
    from jbayes.persistence.onnx.tiles import Tiles

    if not isinstance(model, Classifier):
        raise ValueError(f"to_onnx takes a Classifier, not a {type(model).__name__}: jb.from_sklearn may make one")
    if model.traced:
        raise ValueError("to_onnx needs the model's values: call it outside jit, vmap and grad")
    if missing and not model.family.offers("observed"):
        raise ValueError(f"{model.density!r} cannot integrate features out: export it without `missing=True`")
    graph = Tiles()
    x = graph.takes(np.float32, ("rows", model.n_features), "x")
    # Constants overflow and divide by 0 in NumPy as they would in JAX, which does not warn.
    with use_cpu(), jax.enable_x64(True), np.errstate(all="ignore"):
        results = graph.over_batch(x, model.n_features, list(passes_of(model, missing)))
    for name, result in zip(OUTPUTS, results, strict=True):
        graph.gives(result.name, result.dtype, ("rows", *result.shape), name)
    try:
        exported = graph.to_model(**_provenance(model))
    except NotExportableError as what:
        raise ValueError(f"cannot export {type(model.density).__name__} to ONNX: its formula needs {what}") from None
    for key, value in _metadata(model, missing).items():
        exported.metadata_props.add(key=key, value=json.dumps(value))
    if path is not None:
        with replacing(as_path(path)) as temporary:
            temporary.write_bytes(exported.SerializeToString())
    return exported


def _provenance(model: Classifier) -> dict[str, str]:
    from importlib.metadata import version

    about = f"A Bayes classifier of {type(model.density).__name__} densities. The decision -1 marks an invalid row."
    return {"producer_name": "jbayes", "producer_version": version("jbayes"), "doc_string": about}


def _metadata(model: Classifier, missing: bool) -> dict[str, Any]:
    names = {"features": model.features, "levels": model.family.levels, "ignored": model.ignored}
    meaning = "integrated out" if missing else "invalid"
    return names | {"classes": model.classes, "actions": model.actions, "missing": meaning}
