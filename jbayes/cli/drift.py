"""The commands that compare rows with a model's training rows."""

import math
import sys
from typing import Annotated, Any

from typer import Option

import jbayes as jb
from jbayes.cli.options import (
    AsJson,
    DataPaths,
    ModelPath,
    OutputFile,
    Policy,
    Reading,
    Scheduler,
    WeightColumn,
)
from jbayes.cli.terminal import print_json, print_table, say

_MOVED_STATUS, _MOST_ACTIONS = 3, 20


def drift(
    model_path: ModelPath,
    data: DataPaths,
    policy: Policy,
    reading: Reading,
    weights: WeightColumn = None,
    check: Annotated[bool, Option("--check", help=f"Exit with status {_MOVED_STATUS} if anything has moved.")] = False,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Tell how far rows are from the model's training rows, by feature and by action.

    Example: jbayes drift model.jbayes new.parquet
    """
    with reading.keywords(scheduler) as keywords:
        report = jb.drift(jb.load(model_path), data, weights=weights, policy=policy.read(), **keywords)
    if as_json:
        print_json(report)
    else:
        _print_drift(report)
    if check and (report.moved or report.actions_moved):
        sys.exit(_MOVED_STATUS)


def _print_drift(report: Any) -> None:
    say(f"Compared {report.n:,} rows with the training rows")
    for text in report.notes() or ["nothing has plainly moved"]:
        say(text[0].upper() + text[1:])
    if not report.changes:
        say("The profile has no features, because they are sparse or very many")
    else:
        psi, p_value = (dict(zip(report.features, each, strict=True)) for each in (report.psi, report.p_value))
        rows = (
            (name, f"{psi[name]:.3f}", f"{p_value[name]:.2g}", "yes" * (name in report.moved), change)
            for name, change in report.changes.items()
        )
        hidden = sum(not math.isnan(each) for each in report.psi) > len(report.changes)
        title = "Features, the farthest first" + " (--json has all)" * hidden
        print_table(title, ["", "PSI", "p-value", "moved", "largest change"], rows)
    if (now := report.action_shares) is None:
        return
    if (before := report.training_action_shares) is None:
        title, columns, sizes = "Actions, which are not known for the training rows", {"share": now}, now
    else:
        title, columns = f"Actions, with a PSI of {report.action_psi:.3f}", {"share": now, "in training": before}
        sizes = abs(now - before)
    shown = sorted((-sizes).argsort(kind="stable")[:_MOST_ACTIONS])
    cells = ((report.actions[at], *(f"{own[at]:.2%}" for own in columns.values())) for at in shown)
    print_table(title, ["", *columns], cells)


def add_profile(
    model_path: ModelPath,
    data: DataPaths,
    out: OutputFile,
    reading: Reading,
    weights: WeightColumn = None,
    scheduler: Scheduler = None,
) -> None:
    """Store a profile of these rows in a model, for drift to compare new rows with.

    Example: jbayes add-profile model.jbayes new.parquet -o profiled.jbayes
    """
    with reading.keywords(scheduler) as keywords:
        jb.save(jb.add_profile(jb.load(model_path), data, weights=weights, **keywords), out.output)
    say(f"Wrote {out.output}")
