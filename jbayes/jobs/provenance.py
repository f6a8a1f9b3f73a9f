"""What an output was made from: a record for people, and fingerprints that tell whether a job is the same."""

import dataclasses
import hashlib
import importlib.metadata
import json
import pickle
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jbayes.data.files.inputs import Inputs
from jbayes.decision.classifier import Classifier
from jbayes.decision.scoring import Scorer
from jbayes.densities.family import Family
from jbayes.engine.workers import in_float64
from jbayes.persistence.description import describe_policy
from jbayes.persistence.saved import checksum
from jbayes.support.plain import plain
from jbayes.support.transfers import map_requests, version

# Each part carries the record, so a larger table is given by its hash.
_MOST_RECORDED = 1000


def provenance(model: Classifier, scorer: Scorer) -> dict[str, Any]:
    """The version, the checksum of the model as it was given, and the policy that `scorer` applies. All is JSON."""
    try:
        model_checksum = checksum(model)
    except ValueError:
        # A user's own density cannot be saved.
        model_checksum = None
    used, keyed = scorer.model, scorer.policy.priors
    policy = {name: own for name, own in describe_policy(used).items() if name in ("priors", "loss", "reject_cost")}
    policy = {"classes": used.classes, "actions": used.actions, **policy, "outlier_level": scorer.outlier_level}
    if keyed is not None:
        policy["priors"] = {"column": keyed.column, "keys": _brief(keyed.keys), "values": _brief(keyed.table)}
    if scorer.policy.cells:
        policy["loss_columns"] = [
            {"action": used.actions[action], "class": used.classes[true_class], "column": column, "times": times}
            for action, true_class, column, times in scorer.policy.cells
        ]
    return {
        "version": importlib.metadata.version("jbayes"),
        "model_checksum": model_checksum,
        "policy": {name: plain(_brief(value)) for name, value in policy.items()},
    }


def _brief(value: Any) -> Any:
    size = len(value) if isinstance(value, list | tuple) else getattr(value, "size", 1)
    return value if size <= _MOST_RECORDED else {"size": size, "hash": fingerprint(value)}


def input_versions(inputs: Inputs) -> dict[str, Any]:
    """For each file, what changes when it does."""
    versions = map_requests(version, inputs.paths, inputs.remote)
    return {str(path.resolve()): own for path, own in zip(inputs.paths, versions, strict=True)}


def job_fingerprints(
    scorer: Scorer, inputs: Inputs, record: dict[str, Any], versions: dict[str, Any]
) -> dict[str, str]:
    """A hash of each thing that the rows of the output depend on, under the name that a message gives it."""
    options = (
        scorer.outputs,
        scorer.n_top,
        scorer.n_reasons,
        scorer.instead_of,
        scorer.outlier_level,
        scorer.schema.kept,
        inputs.ignore,
        vars(inputs.options),
    )
    files = [(str(file.path.resolve()), {k: v.as_py() for k, v in file.partitions.items()}) for file in inputs.files]
    job = {
        "model": record["model_checksum"] or _computation(scorer.model.family),
        "policy": (describe_policy(scorer.model), dataclasses.astuple(scorer.policy)),
        "options": options,
        "inputs": (files, versions),
    }
    return {name: fingerprint(value) for name, value in job.items()}


def _computation(density: Family) -> Any:
    """The program and the constants of a density that cannot be saved. A pickle would miss a change to its code."""

    def describe() -> Any:
        traced = jax.jit(lambda x: density.log_prob(x)).trace(np.zeros(density.n_features))
        program = traced.lower().as_text()
        # The program does not show what a callback reads.
        return density if "callback" in program else (program, list(_constants(traced.jaxpr)))

    return in_float64(describe)


def _constants(jaxpr: Any) -> Iterator[np.ndarray]:
    """A program's constants. Newer versions of JAX leave large ones out of its text."""
    from jax.extend.core import Literal, jaxprs_in_params

    literals = (each.val for equation in jaxpr.eqns for each in equation.invars if isinstance(each, Literal))
    for value in (*getattr(jaxpr, "consts", ()), *literals):
        is_key = jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
        yield np.asarray(jax.random.key_data(value) if is_key else value)
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from _constants(inner)


def fingerprint(value: Any) -> str:
    def hashed(item: Any) -> str:
        if hasattr(item, "__array__"):
            return fingerprint([np.shape(item), _digest(np.asarray(item).tobytes())])
        return _digest(pickle.dumps(item))

    return _digest(json.dumps(value, default=hashed).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
