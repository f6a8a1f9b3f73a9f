import math
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import jbayes as jb
from jbayes.cli.options import AsJson, Features, LabelledReading, Scheduler, WeightColumn, split_list
from jbayes.cli.terminal import note, print_json, print_table, row_progress, say

if TYPE_CHECKING:
    from jbayes.data.files.inputs import Inputs
    from jbayes.selection.options import Options
    from jbayes.selection.validation import Validation

_FOLDS = 10
# Cross-validation that was not asked for stays within these.
_QUICK_SECONDS = 15.0
_QUICK_NUMBERS = 1 << 24
_SIZES = re.compile(r"(\d{1,6})(?:\s*(?:-|\.\.)\s*(\d{1,6}))?")


@dataclass
class Constraints:
    include: Annotated[list[str] | None, Option(metavar="A,B", help="Features that every subset has.")] = None
    exclude: Annotated[list[str] | None, Option(metavar="A,B", help="Features that no subset has.")] = None
    group: Annotated[
        list[str] | None, Option(metavar="A,B", help="Features that enter together. Repeat it for each group.")
    ] = None

    def lists(self) -> list[list[str]]:
        return [split_list(self.include), split_list(self.exclude), *(split_list([each]) for each in self.group or ())]


def select(
    paths: Annotated[list[Path], Argument(metavar="DATA|MODEL", help="Data with --label, or a Gaussian model.")],
    k: Annotated[str, Option("-k", metavar="K", help="How many features: 3, or several as 1-5 or 2,4.")],
    constraints: Constraints,
    reading: LabelledReading,
    label: Annotated[
        str | None, Option(metavar="COL", help="The class column: a name, or a position. Or a label image.")
    ] = None,
    top: Annotated[int, Option(metavar="M", help="How many subsets to list.")] = 1,
    criterion: Annotated[
        str,
        Option(
            metavar="NAME",
            help="snr, pairwise_error, bhattacharyya, jeffries_matusita or error; auto is snr for two classes.",
        ),
    ] = "auto",
    method: Annotated[
        str, Option(metavar="NAME", help="auto, enumerate or prune find the best; greedy and floating may not.")
    ] = "auto",
    features: Features = None,
    weights: WeightColumn = None,
    folds: Annotated[
        int | None,
        Option(metavar="K", help="Folds to cross-validate the search on; 0 for none. [default: 10, if that is quick]"),
    ] = None,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="Stop after this long, and report the best so far.")
    ] = None,
    checkpoint: Annotated[Path | None, Option(metavar="FILE", help="Save to this file, and resume from it.")] = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Find the K features that together separate the classes best. Ctrl-C reports the best so far.

    Example: jbayes select train.csv --label species -k 3 --top 5
    """
    from jbayes.data.summary import Needs
    from jbayes.jobs.fit import file_summary
    from jbayes.selection.criteria import UNPOOLED
    from jbayes.selection.options import HEURISTICS, Options
    from jbayes.selection.search import Search
    from jbayes.support.labels import feature_indices, listing, names_or_positions

    source: Any
    lists: Sequence[Sequence[str | int]]
    ks = _read_sizes(k)
    options = Options(top, criterion, method=method)
    if folds is not None and (folds < 0 or folds == 1):
        raise ValueError(f"--folds is {folds}, but must be 2 or more, or 0 for no cross-validation")
    if label is None:
        if folds or features or weights or reading != LabelledReading():
            raise ValueError(
                "--folds, --features, --weights and the options for reading are for data: pass --label too"
            )
        source, inputs = _load_model(paths), None
        lists = [names_or_positions(each, source.features) for each in constraints.lists()]
    else:
        with reading.inputs(paths, label, weights, scheduler) as inputs:
            lists = inputs.column_names(constraints.lists())
            needs = Needs(products=True, pooled=criterion not in UNPOOLED)
            source = file_summary(inputs, needs, split_list(features)).moments
            if source.n_incomplete:
                source, lists = _without_scarce(inputs, source, lists)
        if not source.classes:
            raise ValueError("there are no labelled rows to choose features on")
        _note_rows(source)
    count = len(source.features) if source.features else source.n_features
    include, exclude, *groups = (feature_indices(each, source.features, count) for each in lists)
    options = replace(options, include=include, exclude=exclude, groups=groups)
    search = Search(source, ks, options)
    if (space := search.scorers[ks[0]].space).unusable:
        note(f"left out feature {space.describe(space.unusable)}: constant in a class, or in all")
    if not as_json:
        say(f"Choosing {k.strip()} of {count:,} features: {_count(sum(search.totals))} subset(s)")
        sys.stdout.flush()
    started = time.monotonic()
    with row_progress(100, "%") as on_progress:
        selections = search.run(time_limit, checkpoint, lambda share: on_progress(int(100 * share)), scheduler)
    seconds = time.monotonic() - started
    stopped = method not in HEURISTICS and not all(selection.optimal for selection in selections)
    if small := selections[-1].small_classes:
        note(f"class {listing(small)} has few complete rows: it takes the pooled covariance, or with none is left out")
    if stopped:
        how = "run the same command to go on" if checkpoint else "--checkpoint FILE would let it resume"
        note(f"stopped early, so these are the best so far; {how}")
    if not as_json:
        for selection in selections:
            _print_selection(selection)
    validation = None
    if inputs is not None and folds != 0:
        quick = not stopped and seconds < _QUICK_SECONDS / 3 and inputs.n_rows * count <= _QUICK_NUMBERS
        validation = _validate(inputs, source, ks, folds, quick, options, scheduler)
    if as_json:
        reports = [_report(selection, validation, index) for index, selection in enumerate(selections)]
        print_json(reports[0] if k.strip().isdecimal() else reports)
    elif validation is not None:
        title = f"Error of choosing and fitting {validation.density}, by {validation.folds}-fold cross-validation"
        rows = ((size, error.value, error.low, error.high) for size, error in zip(ks, validation.errors, strict=True))
        print_table(title, ["k", "error", "low", "high"], rows)


def _read_sizes(text: str) -> list[int]:
    ranges = [_SIZES.fullmatch(part) for part in split_list([text])]
    sizes = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in ranges if match]
    if not sizes or len(sizes) < len(ranges) or not all(sizes):
        raise ValueError(f"-k is {text!r}, but must be a number of features, a rising range such as 1-5, or a list")
    return sorted({size for each in sizes for size in each})


def _load_model(paths: Sequence[Path]) -> "jb.Classifier":
    if len(paths) > 1:
        raise ValueError(f"there are {len(paths)} files: give one model, or name the data's class column with --label")
    try:
        return jb.load(paths[0])
    except ValueError as error:
        if paths[0].suffix.lower() == ".toml" or not paths[0].exists():
            raise
        raise ValueError(f"{error}. If it holds data, name the class column with --label") from None


def _without_scarce(
    inputs: "Inputs", source: "jb.Moments", lists: Sequence[Sequence[Any]]
) -> tuple["jb.Moments", list[Any]]:
    """Moments and constraints in which excluded or mostly missing features do not cost their rows."""
    from jbayes.data.summary import Needs
    from jbayes.jobs.fit import file_summary
    from jbayes.selection.holes import excluding_scarce, moments_without

    def moments_of(features: Sequence[str], products: bool) -> "jb.Moments":
        inputs.n_rows = inputs.n_blank = 0
        return file_summary(inputs, Needs(products, pooled=source.pooled), features).moments

    names = source.features or ()
    include, exclude, groups, notice = excluding_scarce(moments_of(names, False), lists[0], lists[1], lists[2:])
    if notice:
        note(f"{notice}: --include keeps one")
    source = moments_without(source, exclude, lambda kept: moments_of([names[at] for at in kept], True))
    return source, [include, exclude, *groups]


def _note_rows(summary: "jb.Moments") -> None:
    from jbayes.support.labels import listing

    if lone := [label for label, count in zip(summary.classes, summary.counts, strict=True) if count == 1]:
        note(f"class {listing(lone)} has one row: remove it if it is a total or a typo")
    if summary.n_incomplete or summary.n_unlabelled:
        note(
            f"left out {summary.n_incomplete:,} row(s) with a missing feature "
            f"and {summary.n_unlabelled:,} with no label"
        )


def _validate(
    inputs: "Inputs",
    summary: "jb.Moments",
    ks: list[int],
    folds: int | None,
    quick: bool,
    options: "Options",
    scheduler: str | None,
) -> "Validation | None":
    from jbayes.data.schema import Schema
    from jbayes.jobs.collect import usable_rows
    from jbayes.selection.validation import validate_search

    validation, why = None, "it was stopped" if folds else f"it would be slow, and --folds {_FOLDS} asks for it"
    try:
        if folds or quick:
            inputs.executor = inputs.on_progress = None
            rows = usable_rows(inputs, Schema(summary.features, summary.classes, screened=True))
            validation = validate_search(
                rows, ks, options, folds or _FOLDS, math.inf if folds else _QUICK_SECONDS, scheduler
            )
    except KeyboardInterrupt:
        why = "it was stopped"
    except ValueError as error:
        why = f"without one fold, {error}"
    if validation is None:
        note(f"scores on the rows that chose the features are optimistic. There is no cross-validation: {why}")
    return validation


def _print_selection(selection: "jb.Selection") -> None:
    from jbayes.selection.criteria import ERRORS

    columns = {selection.criterion: selection.scores}
    if selection.plugin_errors is not None and not (selection.criterion in ERRORS and selection.k > 1):
        columns["plug-in p(e)"] = selection.plugin_errors
    names = (", ".join(map(str, row)) for row in selection.names or selection.subsets)
    cells = ([f"{value:.6g}" for value in column] for column in columns.values())
    proof = "proven best" if selection.optimal else "not proven best"
    title = f"k = {selection.k}, {proof} ({selection.method}, {_count(selection.evaluated)} evaluated)"
    print_table(title, ["features", *columns], zip(names, *cells, strict=True))


def _report(selection: "jb.Selection", validation: "Validation | None", index: int) -> dict[str, Any]:
    names = "k", "names", *selection.leaf_names, *selection.static_names
    report = {name: getattr(selection, name) for name in names}
    checked = validation and {
        "folds": validation.folds,
        "density": validation.density,
        "error": validation.errors[index],
    }
    return report | {"cross_validation": checked}


def _count(count: int) -> str:
    # A count can be past the largest float.
    return f"{count:,}" if count < 10**15 else f"about 10^{math.log10(count):.1f}"
