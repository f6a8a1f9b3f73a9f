"""Measuring a model on files of labelled rows."""

from collections.abc import Iterable, Mapping
from typing import Any

from jbayes.data.files.inputs import OnProgress
from jbayes.data.files.paths import Paths
from jbayes.data.files.scan import run_on_files
from jbayes.data.raster.opening import open_inputs
from jbayes.decision.classifier import Classifier
from jbayes.engine.cluster import Executor
from jbayes.evaluation.measured import Evaluating, Evaluation


def evaluate_files(
    model: Classifier,
    data: Paths,
    label: str | int,
    *,
    weights: str | int | None = None,
    priors: Any = None,
    policy: Mapping[str, Any] | None = None,
    max_missing: float | None = None,
    probabilities: bool = True,
    executor: Executor = None,
    on_progress: OnProgress | None = None,
    ignore: Iterable[str | int] | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    missing: Iterable[str] | None = None,
    relabel: Mapping[Any, Any] | None = None,
) -> Evaluation:
    """Measure a model on files of labelled rows, as `evaluate` does, in bounded memory.

    Args:
        model: the classifier to measure.
        data: files, as for `score_files`.
        label: the name or position of the class column. For images, an image of class codes.
        weights: the name or position of a column of frequencies. For images, an image of them.
        priors: as for `evaluate`.
        policy: as for `evaluate`.
        max_missing: as for `score_files`.
        probabilities: as for `evaluate`.
        executor: as for `score_files`.
        on_progress: as for `score_files`.
        ignore: as for `score_files`.
        delimiter: as for `score_files`.
        header: as for `score_files`.
        decimal: as for `score_files`.
        encoding: as for `score_files`.
        missing: as for `score_files`.
        relabel: new names for some labels, such as `{"Y": "yes"}`. Several may get one name, and None means no label.

    Returns:
        An `Evaluation`.

    Raises:
        ValueError: when a file is damaged or lacks a column, a label is not one of the model's classes, or a feature is
            missing too often.
        TemporaryError: when a store or a cluster is out of reach.

    Examples:
        >>> import tempfile, pathlib, jbayes as jb
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     data = pathlib.Path(folder, "test.csv")
        ...     _ = data.write_text("light,species\\n3,salmon\\n5,salmon\\n5,bass\\n8,bass\\n")
        ...     report = jb.evaluate_files(fish, data, "species")
        >>> float(report.error.value), report.counts.tolist()
        (0.25, [[2, 1], [0, 1]])
    """
    inputs, job = open_inputs(locals()), Evaluating(model, policy, priors, max_missing, probabilities)
    return job.report(run_on_files(inputs, job))
