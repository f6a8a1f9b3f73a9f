"""Scoring files, to one file or to a folder of parts."""

import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jbayes.data.files.inputs import Inputs, OnProgress
from jbayes.data.files.paths import Paths, refuse_inside
from jbayes.data.formats.writers import TABLE_SUFFIXES, table_suffix, write_encoded
from jbayes.data.raster.opening import holds_images, open_inputs
from jbayes.decision.classifier import Classifier
from jbayes.decision.monitor import Drift
from jbayes.decision.scoring import Scorer
from jbayes.engine.cluster import Executor
from jbayes.jobs.folder import OutputFolder
from jbayes.jobs.partitions import partition_folders, partition_keys
from jbayes.jobs.parts import Parts, Scored, part_name
from jbayes.jobs.provenance import fingerprint, job_fingerprints, provenance
from jbayes.jobs.scoring import Encoder, ScoringPass, TableEncoder
from jbayes.support.atomic import never_replacing, refuse_existing, refuse_input, remove_leftovers
from jbayes.support.labels import Label
from jbayes.support.locks import exclusive
from jbayes.support.reprs import brief
from jbayes.support.stores import as_path, ends_in_slash

_METADATA_KEY = "jbayes"
# Takes what the encoder made of each batch, the output file, and the metadata to put in it.
Writer = Callable[[Iterable[Any], Path, dict[str, str]], Any]


@brief
@dataclass(frozen=True)
class ScoreReport:
    """What `score_files` did.

    Attributes:
        n: the number of rows in the output.
        seconds: how long the call took.
        actions: the actions that a row could take.
        counts: how many rows took each of `actions`.
        n_invalid: how many rows have no posterior.
        n_incomplete: how many rows have a missing feature or an unseen category.
        missing: for each feature that some rows lack, how many do.
        n_blank: how many empty rows of text files, or pixels with no data, were skipped.
        n_resumed: how many of the rows an earlier run had written.
        already_finished: whether an earlier run had finished this very job, so that nothing was done.
        provenance: the `version`, `model_checksum` and `policy` that the output records.
        drift: how far a sample of the rows is from the training rows; None if the model has no profile.

    Examples:
        >>> import tempfile, pathlib, jbayes as jb
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "new.csv").write_text("id,light\\n1,3.1\\n2,7.4\\n3,4.0\\n")
        ...     first, again = (jb.score_files(fish, f"{folder}/new.csv", f"{folder}/scores/") for _ in range(2))
        >>> first.n, first.actions, first.counts.tolist()
        (3, ('salmon', 'bass'), [2, 1])
        >>> first.already_finished, again.already_finished
        (False, True)
    """

    n: int
    seconds: float
    actions: tuple[Label, ...]
    counts: np.ndarray
    n_invalid: int
    n_incomplete: int
    missing: dict[str, int]
    n_blank: int
    n_resumed: int
    already_finished: bool
    provenance: dict[str, Any]
    drift: Drift | None


@never_replacing()
def score_files(
    model: Classifier,
    data: Paths,
    output: str | os.PathLike[str],
    outputs: Iterable[str] | None = None,
    *,
    keep: Iterable[str | int] = (),
    policy: Mapping[str, Any] | None = None,
    outlier_level: float | None = None,
    max_missing: float | None = None,
    top: int | None = None,
    reasons: int | None = None,
    instead_of: Any = None,
    keep_partitions: bool = False,
    overwrite: bool = False,
    executor: Executor = None,
    on_progress: OnProgress | None = None,
    ignore: Iterable[str | int] | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    missing: Iterable[str] | None = None,
) -> ScoreReport:
    """Write a row of scores for each row of some files, in order and in bounded memory.

    The output appears whole or not at all. Images are scored to maps, a GeoTIFF for each output.

    Args:
        model: the classifier. It finds its features among the columns by name.
        data: one or more files, folders, globs or Hive data sets of Parquet, Arrow IPC, delimited text or another
            format that jbayes reads; or local images. Each may be an address such as `s3://bucket/events`.
        output: a file, whose suffix names its format; or a folder, which is a folder already, ends in a slash or
            has no suffix. A folder is written in parts, and the same call resumes after a crash, or does nothing
            if it has finished. It may be on an object store too.
        outputs: as for `score`. For images the default is `label` alone.
        keep: columns to copy to the output, by name or position.
        policy: as for `score`.
        outlier_level: as for `score`.
        max_missing: as for `score`. It applies to all rows together; by default each file is also judged alone.
        top: as for `score`.
        reasons: as for `score`.
        instead_of: as for `score`.
        keep_partitions: whether each part lies in the same folders `key=value` as its input.
        overwrite: whether to replace an earlier output.
        executor: a Dask client or scheduler address, or a `concurrent.futures.Executor`. For tables the output must
            then be a folder.
        on_progress: called after each batch with the number of rows that are done, and an estimate of all rows.
        ignore: columns that are not features, by name or position.
        delimiter: the separator in text files: one character, "tab" or "space". By default it is detected.
        header: whether text files start with column names. By default it is detected.
        decimal: the decimal mark in text files, "." or ",". By default it is detected.
        encoding: the encoding of text files.
        missing: what marks a missing cell, in place of NA, ? and the like. A number matches by value in any format.

    Returns:
        A `ScoreReport`, with the counts of rows and decisions.

    Raises:
        ValueError: when a file is damaged or lacks a feature, a feature is missing too often, or the output is an
            input or exists already.
        TemporaryError: when the same call may succeed later, as when another job is writing this output.

    Examples:
        >>> import tempfile, pathlib, jbayes as jb
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), classes=["salmon", "bass"], features=["light"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     data, output = pathlib.Path(folder, "new.csv"), pathlib.Path(folder, "scores.csv")
        ...     _ = data.write_text("id,light\\n1,3.1\\n2,7.4\\n")
        ...     report = jb.score_files(fish, data, output, ["label"], keep=["id"])
        ...     print(output.read_text(), end="")
        "id","label"
        "1","salmon"
        "2","bass"
    """
    start, inputs, path = time.perf_counter(), open_inputs(locals()), as_path(output)
    outputs = ["label"] if outputs is None and holds_images(inputs) else outputs
    scorer = Scorer(model, outputs, policy, outlier_level, max_missing, keep, top, reasons, instead_of)
    refuse_input(path, inputs.paths)
    record, was_finished = provenance(model, scorer), False
    if holds_images(inputs):
        from jbayes.jobs.raster import prepare_maps

        painter, write = prepare_maps(inputs, scorer, path, keep_partitions, overwrite)
        totals = _to_file(inputs, scorer, path, record, overwrite, painter, write)
    elif path.is_dir() or ends_in_slash(output) or not (path.suffix or path.exists()):
        totals, was_finished = _to_folder(inputs, scorer, path, record, overwrite, keep_partitions)
    else:
        encoder = TableEncoder(table_suffix(path))
        if executor is not None or keep_partitions:
            why = "partitions are folders" if keep_partitions else "workers write their own parts"
            raise ValueError(f"{why}, so the output must be a folder, such as {path.stem}/")
        totals = _to_file(inputs, scorer, path, record, overwrite, encoder, write_encoded)
    total, n = Scored(**totals["scored"]), totals["n"]
    return ScoreReport(
        n=n,
        seconds=time.perf_counter() - start,
        actions=scorer.model.actions,
        counts=np.array(total.counts),
        n_invalid=total.n_invalid,
        n_incomplete=total.n_incomplete,
        missing=totals["missing"],
        n_blank=totals["n_blank"],
        n_resumed=n if was_finished else total.n_resumed,
        already_finished=was_finished,
        provenance={name: totals.get(name, value) for name, value in record.items()},
        drift=scorer.monitor.report(total.tally, total.counts),
    )


def _to_file(
    inputs: Inputs, scorer: Scorer, path: Path, record: dict[str, Any], overwrite: bool, encoder: Encoder, write: Writer
) -> dict[str, Any]:
    refuse_inside(path, inputs.files, None)
    refuse_existing(path, overwrite)
    scoring = ScoringPass(inputs, scorer, encoder)
    with exclusive(path) as check_lock:
        # The last holder of the lock may have written it meanwhile.
        refuse_existing(path, overwrite)
        remove_leftovers(path)
        with closing(scoring.outcomes(check_lock)) as outcomes:
            write((outcome.result.encoded for outcome in outcomes), path, {_METADATA_KEY: json.dumps(record)})
    return scoring.totals()


def _to_folder(
    inputs: Inputs, scorer: Scorer, path: Path, record: dict[str, Any], overwrite: bool, keep_partitions: bool
) -> tuple[dict[str, Any], bool]:
    suffix = table_suffix(path) if path.suffix.lower() in TABLE_SUFFIXES else ".parquet"
    keys = partition_keys(inputs.files, path) if keep_partitions else []
    folders = partition_folders(inputs.paths, path, scorer) if keys else {}
    refuse_inside(path, inputs.files, folders.get(inputs.paths[0], "") + part_name(0, 0, suffix))
    scoring = ScoringPass(inputs, scorer, TableEncoder(suffix, keys))
    job = job_fingerprints(scorer, inputs, record, scoring.versions) | {"partitioning": fingerprint(keys)}
    division = [(repr(unit.segment), unit.batch_rows) for unit in scoring.units]
    # A job may resume with another `max_missing`, but is finished only for the one that it ended with.
    resuming = {"version of jbayes": record["version"], "division into parts": fingerprint(division)}
    ending = {"allowed share of missing values": fingerprint(scorer.schema.max_missing)}

    def produce(parts: Parts, check_lock: Callable[[], None]) -> tuple[dict[str, Path], dict[str, Any]]:
        units = scoring.units
        recalled = parts.recall([unit.number for unit in units])
        scoring.units = [unit._replace(recalled=own) for unit, own in zip(units, recalled, strict=True)]
        written = {}
        for place, *_ in scoring.outcomes(check_lock, parts.keep):
            part = parts.path(place.segment, place.batch)
            written[folders.get(units[place.segment].plan.table.path, "") + part.name] = part
        given = list(dict.fromkeys(str(file.given) for file in inputs.files))
        return written, record | {"inputs": given} | scoring.totals()

    folder = OutputFolder(path, suffix, {_METADATA_KEY: json.dumps(record)}, job, resuming, ending)
    return folder.write(produce, overwrite)
