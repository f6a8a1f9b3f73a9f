import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import jbayes as jb
from jbayes.cli.confusion import MOST_TABULATED, Worst, with_sparse_cells
from jbayes.cli.options import AsJson, ModelPath, Policy, Scheduler
from jbayes.cli.terminal import number, print_json, print_table, row_progress, say

if TYPE_CHECKING:
    from jbayes.evaluation.comparison import Comparison

_SAMPLES, _MOST_SAMPLES = 1e6, 1e10
# Below this the error is printed from its logarithm.
_LEAST_PRINTED = 1e-300
_MOST_JSON_CELLS = 1_000_000
# The bounds take about d³ + _PAIR_STEPS steps for each pair of classes, and are left out past the second number.
_PAIR_STEPS, _MOST_BOUND_STEPS = 4000, 1 << 32


def error(
    model_path: ModelPath,
    policy: Policy,
    n: Annotated[
        float | None, Option("-n", metavar="N", help="How many samples. [default: 1e6; with --rtol, at most 1e10]")
    ] = None,
    rtol: Annotated[
        float | None,
        Option(metavar="R", help="Stop when the 95% interval is within this share of the estimate, such as 0.01."),
    ] = None,
    method: Annotated[
        str, Option(metavar="NAME", help="How to simulate: auto, count, conditional or importance.")
    ] = "auto",
    truth: Annotated[Path | None, Option(metavar="MODEL", help="The model that the data really come from.")] = None,
    seed: Annotated[
        int | None,
        Option(metavar="S", min=0, max=2**32 - 1, help="The seed of the samples. [default: random, and printed]"),
    ] = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's exact error rate p(e) and risk beside a simulation of them.

    Example: jbayes error configs/fish.toml -n 1e8
    """
    import secrets

    import jax
    import numpy as np

    from jbayes.evaluation.comparison import compare

    model, true_model = policy.load(model_path), None if truth is None else jb.load(truth)
    n = n if n is not None else _SAMPLES if rtol is None else _MOST_SAMPLES
    seed = secrets.randbits(32) if seed is None else seed
    with row_progress(int(n) if rtol is None and math.isfinite(n) else None) as on_progress:
        key = jax.random.key(np.uint32(seed))
        run: Any = {"method": method, "rtol": rtol, "on_progress": on_progress, "executor": scheduler}
        both = compare(jb.simulate(key, model, n, truth=true_model, **run), model, true_model)
    theory = _theory(true_model or model)
    if as_json:
        print_json(
            {"classes": model.classes, "actions": model.actions, "seed": seed, **theory}
            | {"analytic": both.exact and _fields(both.exact), "simulated": _fields(both.simulated)}
            | {"agree": {name: both.agrees(name) for name in ("error", "risk")}}
        )
        return
    say(f"{number(both.simulated.n)} samples by the {both.simulated.method} method, with seed {seed}")
    if truth is None:
        say("These figures take the model's densities as true. jbayes evaluate measures a fitted model on real rows.")
    _print_figures(both)
    _print_confusion(model, true_model or model, both)
    if theory:
        figures = {name: theory[name] for name in theory.keys() & {"snr"}}
        figures |= {f"{name} bound": value for name, value in theory["error_bounds"]._asdict().items()}
        print_table(
            "The true classes, and bounds on the error of the best rule for them", ["", "value"], figures.items()
        )


def _fields(report: Any) -> dict[str, Any]:
    tables = report.confusion._asdict() if hasattr(report.confusion, "stderr") else {"value": report.confusion}
    return with_sparse_cells(report, tables, _MOST_JSON_CELLS)


def _theory(model: "jb.Classifier") -> dict[str, Any]:
    from jbayes.evaluation.problem import are_gaussian
    from jbayes.evaluation.reduction import reduced_classes

    if not are_gaussian(model := reduced_classes(model)):
        return {}
    steps = math.comb(model.n_classes, 2) * (model.n_features**3 + _PAIR_STEPS)
    if model.n_classes > MOST_TABULATED and steps > _MOST_BOUND_STEPS:
        return {}
    return ({"snr": jb.snr(model)} if model.n_classes == 2 else {}) | {"error_bounds": jb.error_bounds(model)}


def _print_figures(both: "Comparison") -> None:
    rows = []
    for name in ("error", "risk"):
        exact, estimate = both.figure(name)
        if estimate is None:
            continue
        cells = [exact, estimate.value, estimate.low, estimate.high]
        if name == "error" and min(cell for cell in cells[:2] if cell is not None) < _LEAST_PRINTED:
            exact, estimate = both.figure("log_error")
            cells = [_from_log(log) for log in (exact, estimate.value, estimate.low, estimate.high)]
        verdicts = {False: "NO", True: "yes" if both.agrees(name, widths=1) else "yes*"}
        verdict = "" if exact is None else "untested" if (agrees := both.agrees(name)) is None else verdicts[agrees]
        rows.append([name, *("none" if cell is None else cell for cell in cells), verdict])
    print_table("With 95% intervals", ["", "analytic", "simulated", "low", "high", "agree"], rows)
    if any(row[-1] == "yes*" for row in rows):
        say("  * a little outside the interval, as 1 run in 20 is by chance")
    if any(row[-1] == "untested" for row in rows):
        say("  untested: the interval is wider than the figure itself, so these samples cannot check it")
    if both.exact is None:
        say("  This model has no exact form.")


def _from_log(log: float | None) -> str | None:
    from decimal import MIN_EMIN, Context, Decimal

    if log is None:
        return None
    return "0" if log == -math.inf else f"{Decimal(log).exp(Context(prec=5, Emin=MIN_EMIN)):g}"


def _print_confusion(model: "jb.Classifier", truth: "jb.Classifier", both: "Comparison") -> None:
    if both.exact is None:
        way, confusion, rates = "Simulated", both.simulated.confusion.value, both.simulated.action_rates.value
    else:
        way, confusion, rates = "Analytic", both.exact.confusion, both.exact.action_rates
    if max(confusion.shape) > MOST_TABULATED:
        _print_worst(way, model, truth.priors, confusion, rates)
        return
    rows = ((action, *row, rate) for action, row, rate in zip(model.actions, confusion, rates, strict=True))
    print_table(
        f"{way} P(action | class), by action (down) and true class (across)", ["", *model.classes, "rate"], rows
    )


def _print_worst(way: str, model: "jb.Classifier", priors: Any, confusion: Any, rates: Any) -> None:
    errors = (worst := Worst(model, confusion, priors)).errors
    title, total = f"{way}: the classes with the most errors, of {model.n_classes:,}", errors @ priors
    header, unit = ["P(error | class)", "of all errors"], "P(action | class)"
    worst.print_errors(title, header, lambda j: (errors[j], f"{errors[j] * priors[j] / total:.2%}"), unit)
    worst.print_actions(rates, ["rate"], lambda at: [rates[at]])
