import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import jbayes as jb
from jbayes.cli.options import LabelledReading, ModelPath, OutputFile, Policy, split_list
from jbayes.cli.terminal import note, say

_KINDS = "densities", "regions", "projection", "confusion", "reliability", "roc", "error-reject", "snr", "selection"
_KIND_HELP = (
    "densities, regions, projection (the first two axes), confusion, reliability, roc, error-reject, snr (p(e) against "
    "SNR) or selection (the best SNR against k). [default: densities for one feature, else regions]"
)
_FONT_NOTE = "the font lacks some letters of the names: set font.family in a matplotlibrc file to one that has them"
_DEFAULT_K = 5
_SEARCH_SECONDS = 30.0


@dataclass
class Drawing:
    kind: Annotated[str | None, Option(metavar="NAME", help=_KIND_HELP)] = None
    features: Annotated[
        list[str] | None, Option(metavar="A,B", help="One for densities, two for regions. [default: the best or first]")
    ] = None
    data: Annotated[Path | None, Option(metavar="FILE", help="Labelled rows, to draw or measure on.")] = None
    label: Annotated[str | None, Option(metavar="COL", help="Their class column: a name, or a position.")] = None
    k: Annotated[
        int | None, Option("-k", metavar="K", min=1, help="The most features, for selection. [default: up to 5]")
    ] = None
    n: Annotated[
        float, Option("-n", metavar="N", show_default="1e5", help="How many samples, if there is no exact form.")
    ] = 1e5
    seed: Annotated[int, Option(metavar="S", min=0, max=2**32 - 1, help="The seed of the samples.")] = 0
    title: Annotated[str | None, Option(metavar="TEXT", help="A title in place of the plot's own.")] = None


def plot(model_path: ModelPath, out: OutputFile, drawing: Drawing, policy: Policy, reading: LabelledReading) -> None:
    """Draw a model's classes, decisions or errors, as .png, .svg or .pdf.

    Example: jbayes plot configs/catch.toml -o regions.png
    """
    from jbayes.plot import canvas

    canvas.check_format(output := out.output)
    model = policy.load(model_path)
    one_feature = (len(split_list(drawing.features)) or model.n_features) == 1
    kind = drawing.kind or ("densities" if one_feature else "regions")
    _check_options(kind, drawing, reading)
    _check_model(kind, model)
    _draw(kind, model, drawing, reading, ax := canvas.offscreen_axes())
    if drawing.title is not None:
        canvas.set_title(ax, drawing.title)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        canvas.save(ax, output)
    for text in {_FONT_NOTE if "Glyph" in str(each.message) else str(each.message) for each in caught}:
        note(text)
    say(f"Wrote {output}")


def _check_options(kind: str, drawing: Drawing, reading: LabelledReading) -> None:
    if kind not in _KINDS:
        raise ValueError(f"--kind is {kind!r}, but must be one of {', '.join(_KINDS)}")
    for option, given, kinds in (
        ("--features", drawing.features, ("densities", "regions")),
        ("--data", drawing.data, ("regions", "projection", "confusion", "reliability", "roc")),
        ("-k", drawing.k, ("selection",)),
    ):
        if given and kind not in kinds:
            raise ValueError(f"{option} does not apply to --kind {kind}, only to {', '.join(kinds)}")
    if (drawing.data is None) != (drawing.label is None) or (drawing.data is None and reading != LabelledReading()):
        raise ValueError("labelled rows need both --data FILE and --label COL")
    if not (1 <= drawing.n < 2**53 and drawing.n % 1 == 0):
        raise ValueError(f"-n is {drawing.n:g}, but must be a whole number of samples")


def _check_model(kind: str, model: "jb.Classifier") -> None:
    from jbayes.evaluation.problem import are_gaussian

    if kind in ("roc", "snr") and model.n_classes != 2:
        raise ValueError(f"--kind {kind} needs two classes, and this model has {model.n_classes}: try --kind confusion")
    if kind in ("snr", "selection") and not (model.family.as_low_rank() or are_gaussian(model)):
        raise ValueError(f"--kind {kind} needs Gaussian classes: fit the model with --density lda or qda")


def _draw(kind: str, model: "jb.Classifier", drawing: Drawing, reading: LabelledReading, ax: Any) -> None:
    from jbayes.evaluation.curves import measured_roc
    from jbayes.plot.canvas import set_title, shortened
    from jbayes.plot.view import choose_features
    from jbayes.support.labels import names_or_positions

    features, data = names_or_positions(split_list(drawing.features), model.features) or None, drawing.data
    match kind:
        case "densities":
            jb.plot.densities(model, *choose_features(model, features, 1), ax=ax)
        case "regions":
            jb.plot.regions(model, features, **_some_rows(model, drawing, reading), ax=ax)
        case "projection":
            jb.plot.projection(model, **_some_rows(model, drawing, reading), ax=ax)
        case "confusion" if data:
            jb.plot.confusion(model, _evaluated(model, drawing, reading, probabilities=False), ax=ax)
        case "confusion":
            report = _exact_or_simulated(drawing, model, jb.analyze, lambda model, key, n: jb.simulate(key, model, n))
            jb.plot.confusion(model, report, ax=ax)
        case "reliability":
            jb.plot.reliability(_evaluated(model, drawing, reading, probabilities=True), ax=ax)
            set_title(ax, f"P({shortened(model.classes[1])})" if model.n_classes == 2 else "The greatest posterior")
        case "roc":
            if data:
                curve = measured_roc(model, reading.rows(model, [data], drawing.label))
            else:
                curve = _exact_or_simulated(drawing, model, jb.roc, jb.roc)
            set_title(jb.plot.roc(curve, ax=ax), f"Detecting {shortened(model.classes[1])}")
        case "error-reject":
            jb.plot.error_reject(_exact_or_simulated(drawing, model, jb.error_reject, jb.error_reject), ax=ax)
        case "snr":
            jb.plot.error_against_snr(model, n=drawing.n, seed=drawing.seed, ax=ax)
        case "selection":
            ks = range(1, 1 + (drawing.k or min(model.n_features, _DEFAULT_K)))
            selections = jb.select_features(model, ks, time_limit=None if drawing.k else _SEARCH_SECONDS)
            if not all(selection.optimal for selection in selections):
                note("the search stopped early, so hollow points are only the best so far; with -k it runs to the end")
            jb.plot.best_against_k(selections, ax=ax)


def _exact_or_simulated(drawing: Drawing, model: "jb.Classifier", exact: Any, simulated: Callable[..., Any]) -> Any:
    import jax
    import numpy as np

    try:
        return exact(model)
    except jb.NoExactFormError:
        note(f"there is no exact form, so this is from {drawing.n:,.0f} samples")
        return simulated(model, key=jax.random.key(np.uint32(drawing.seed)), n=drawing.n)


def _some_rows(model: "jb.Classifier", drawing: Drawing, reading: LabelledReading) -> dict[str, Any]:
    """As many random rows of the file as a plot draws, and their labels, as its keywords."""
    from jbayes.jobs.collect import usable_rows
    from jbayes.plot.classes import MOST_POINTS

    if drawing.data is None:
        return {}
    with reading.inputs([drawing.data], drawing.label) as inputs:
        batch = usable_rows(inputs, model.schema, MOST_POINTS, drawing.seed)
    if not len(batch):
        raise ValueError(f"{drawing.data} has no labelled rows to draw")
    return {"data": batch.rows[:], "y": [model.classes[code] for code in batch.codes]}


def _evaluated(model: "jb.Classifier", drawing: Drawing, reading: LabelledReading, probabilities: bool) -> Any:
    if drawing.data is None or drawing.label is None:
        raise ValueError(f"--kind {drawing.kind} needs labelled rows: pass --data FILE and --label COL")
    with reading.keywords() as keywords:
        report = jb.evaluate_files(model, drawing.data, drawing.label, probabilities=probabilities, **keywords)
    if left_out := report.n_invalid + report.n_unlabelled:
        note(f"left out {left_out:,.0f} row(s) with no posterior or no label")
    return report
