from typing import Annotated, Any

from typer import Option

import jbayes as jb
from jbayes.cli.confusion import MOST_TABULATED, Worst, with_sparse_cells
from jbayes.cli.options import (
    AsJson,
    DataPaths,
    LabelColumn,
    LabelledReading,
    MaxMissing,
    ModelPath,
    Policy,
    Scheduler,
    WeightColumn,
)
from jbayes.cli.terminal import note, number, print_json, print_table, say

_MOST_JSON_CELLS = 1_000_000


def evaluate(
    model_path: ModelPath,
    data: DataPaths,
    label: LabelColumn,
    policy: Policy,
    reading: LabelledReading,
    weights: WeightColumn = None,
    reweight: Annotated[
        bool, Option("--reweight", help="Report for the model's priors, not for the mix of classes in the data.")
    ] = False,
    max_missing: MaxMissing = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Measure error, risk, confusion and the quality of the posteriors on labelled rows.

    Example: jbayes evaluate model.jbayes test.csv --label species
    """
    from jbayes.data.files.scan import run_on_files
    from jbayes.decision.row_policy import apply_policy
    from jbayes.evaluation.measured import Evaluating

    loaded, changes = jb.load(model_path), policy.read()
    model = apply_policy(loaded, changes)[0]
    job = Evaluating(loaded, changes, model.priors if reweight else None, max_missing)
    with reading.inputs(data, label, weights, scheduler) as inputs:
        report = job.report(run_on_files(inputs, job))
    print_evaluation(model, report, as_json)


def print_evaluation(model: Any, report: Any, as_json: bool) -> None:
    if report.n_invalid:
        note(f"{number(report.n_invalid)} row(s) have no posterior, and count as errors at the greatest loss")
    if report.n_unlabelled:
        note(f"left out {number(report.n_unlabelled)} row(s) with no label")
    if as_json:
        figures = with_sparse_cells(report, {"count": report.counts}, _MOST_JSON_CELLS)
        print_json({"classes": model.classes, "actions": model.actions} | figures)
        return
    say(
        f"{number(report.n)} rows"
        if report.error is None
        else f"{number(report.n_errors)} errors in {number(report.n)} rows"
    )
    names = "error", "risk", "log_loss", "brier", "auc"
    estimates = [(name.replace("_", " "), *value) for name in names if (value := getattr(report, name)) is not None]
    print_table("Estimates, with 95% intervals", ["", "value", "stderr", "low", "high"], estimates)
    if report.kappa == report.kappa:
        say(f"  Cohen's kappa is {report.kappa:.4f}")
    (_print_counts if model.n_classes <= MOST_TABULATED else _print_worst)(model, report)
    if report.reliability is not None:
        event = f"P({model.classes[1]})" if len(model.classes) == 2 else "the greatest posterior"
        *columns, observed = report.reliability
        bins = zip(*columns, observed.value, observed.low, observed.high, strict=True)
        cells = ((f"{low:g} to {high:g}", n, *(f"{p:.4f}" for p in rest)) for low, high, n, *rest in bins if n)
        print_table(f"Reliability of {event}", ["", "rows", "predicted", "observed", "low", "high"], cells)


def _shares(report: Any, action: int) -> tuple[str, str]:
    right = report.precision.value[action]
    return f"{report.action_rates.value[action]:.2%}", f"{right:.2%}" * int(right == right)


def _print_counts(model: Any, report: Any) -> None:
    rows = ((action, *report.counts[at], *_shares(report, at)) for at, action in enumerate(model.actions))
    print_table("Rows by action (down) and true class (across)", ["", *model.classes, "rate", "precision"], rows)


def _print_worst(model: Any, report: Any) -> None:
    import numpy as np

    totals, taken = report.counts.sum(0), report.counts.sum(1)
    errors = (worst := Worst(model, report.counts, np.ones(model.n_classes))).errors
    say(f"  {np.count_nonzero(totals):,} of {model.n_classes:,} classes have rows")
    title, header = "Classes with the most errors", ["rows", "errors", "share"]
    worst.print_errors(title, header, lambda j: (totals[j], errors[j], f"{errors[j] / totals[j]:.2%}"), "rows")
    worst.print_actions(taken, ["rows", "rate", "precision"], lambda at: (taken[at], *_shares(report, at)))
