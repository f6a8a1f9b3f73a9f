"""Model files: safetensors, with versioned JSON metadata and a checksum."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jbayes.decision.classifier import Classifier
from jbayes.persistence.description import build_density, describe
from jbayes.support import limits
from jbayes.support.atomic import replacing
from jbayes.support.stores import as_path
from jbayes.support.transfers import local_copy

# Version 2 adds keys and families to version 1, and changes none.
FORMAT_VERSION = 2


def save(model: Classifier, path: str | os.PathLike[str]) -> None:
    """Writes a model to a safetensors file, which appears whole or not at all.

    Args:
        model: a `Classifier` whose densities are of built-in or registered families.
        path: a local path or an object store's address. An existing file is replaced.

    Raises:
        ValueError: when a density is not registered, the parameters are invalid, or the name ends in `.toml`.

    Examples:
        >>> import tempfile, jbayes as jb
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jb.save(fish, f"{folder}/fish.jbayes")
        ...     jb.load(f"{folder}/fish.jbayes").classes
        ('salmon', 'bass')
    """
    if not isinstance(model, Classifier):
        raise ValueError(f"save takes a Classifier and then a path, not a {type(model).__name__}")
    path = as_path(path)
    if _is_toml(path):
        raise ValueError(f"cannot save as {path}: a .toml model is written by hand, so use a name such as model.jbayes")
    text, arrays = _stored(model)
    limits.MODEL_BYTES.check(sum(array.nbytes for array in arrays.values()), "the model takes")
    # A model that an optimiser has made invalid must fail now, and not when it is loaded.
    _build(json.loads(text)["model"], arrays)
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, {"jbayes": text, "sha256": _checksum(text, arrays)}))


def checksum(model: Classifier) -> str:
    """The SHA-256 that `save` would write into the model's file."""
    return _checksum(*_stored(model))


def _stored(model: Classifier) -> tuple[str, dict[str, np.ndarray]]:
    """The description as JSON, and the tensors to which it refers."""
    arrays: dict[str, np.ndarray] = {}

    def stored(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.floating | jax.Array):
            return value
        # safetensors scrambles an array that is not C-contiguous.
        arrays[name := str(len(arrays))] = np.asarray(value, "<f8", order="C")
        return {"tensor": name}

    description = {"version": FORMAT_VERSION, "model": jax.tree.map(stored, describe(model), is_leaf=_is_names)}
    return json.dumps(description), arrays


def load(path: str | os.PathLike[str]) -> Classifier:
    """Reads a model that `save` wrote, or one written by hand in TOML. No code in the file is run.

    Args:
        path: a local path or an object store's address. It is read as TOML if it ends in `.toml`.

    Returns:
        A `Classifier`.

    Raises:
        ValueError: when the file is damaged, has a newer format, or describes no valid model.
        FileNotFoundError: when there is no such file. This error is a `ValueError` too.

    Examples:
        >>> import pathlib, tempfile, jbayes as jb
        >>> text = 'density = { family = "gaussian", means = [[4], [7]], cov = [[1]] }'
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = (path := pathlib.Path(folder, "fish.toml")).write_text(text)
        ...     jb.load(path).posterior([5.5])
        array([0.5, 0.5])
    """
    path = as_path(path)
    if not path.is_file():
        raise MissingFileError(f"there is no model file {path}")
    try:
        if _is_toml(path):
            # Configs need pydantic, which is slow to import.
            from jbayes.persistence.toml import read_model

            return read_model(path)
        return _read(path)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


class MissingFileError(FileNotFoundError, ValueError):
    """Both what Python raises for a missing file and what jbayes raises for bad input."""


def _is_toml(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def _read(path: Path) -> Classifier:
    limits.MODEL_BYTES.check(path.stat().st_size, "it has")
    try:
        with local_copy(path) as local, safetensors.safe_open(local, "numpy") as file:
            metadata = file.metadata() or {}
            if "jbayes" not in metadata:
                raise ValueError("this safetensors file is not a jbayes model, or is damaged")
            description = json.loads(metadata["jbayes"])
            if description["version"] > FORMAT_VERSION:
                raise ValueError(
                    f"the file has format version {description['version']}, newer than the {FORMAT_VERSION} that "
                    "this jbayes reads: upgrade jbayes, unless the file is damaged"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata.get("sha256") != _checksum(metadata["jbayes"], arrays):
            raise ValueError("the file is damaged (its checksum does not match): copy or fit it again")
        return _build(description["model"], arrays)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"the file is damaged, or is not a jbayes model ({error})") from None


def _is_names(value: Any) -> bool:
    """There may be a million, which need not be visited one by one."""
    return isinstance(value, list | tuple) and {*map(type, value)} == {str}


def _build(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Classifier:
    def is_tensor(value: Any) -> bool:
        return isinstance(value, dict) and "tensor" in value

    arguments = jax.tree.map(
        lambda v: arrays[v["tensor"]] if is_tensor(v) else v,
        description,
        is_leaf=lambda v: is_tensor(v) or _is_names(v),
    )
    density = build_density(arguments.pop("density"))
    limits.FEATURES.check(density.n_features, "the model has")
    return Classifier(density, **arguments)


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.str, array.shape]).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
