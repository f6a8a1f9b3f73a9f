import jbayes as jb
from jbayes.cli.options import (
    AsJson,
    DataPaths,
    Features,
    Fitting,
    GroupColumn,
    LabelColumn,
    LabelledReading,
    OutputFile,
    Policy,
    Scheduler,
    WeightColumn,
    split_list,
)
from jbayes.cli.terminal import MOST_SHOWN, note, print_json, print_table, say

_MANY_ROWS = 100_000


def fit(
    data: DataPaths,
    label: LabelColumn,
    out: OutputFile,
    fitting: Fitting,
    policy: Policy,
    reading: LabelledReading,
    features: Features = None,
    weights: WeightColumn = None,
    groups: GroupColumn = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Fit a model to labelled rows. By default the density is chosen by cross-validation, and calibrated.

    Example: jbayes fit train.csv --label species --density lda -o model.jbayes
    """
    from jbayes.data.raster.opening import with_codes
    from jbayes.fitting.fit import fit_summary, notes
    from jbayes.jobs.fit import file_summary
    from jbayes.support.labels import listing

    changes, fitter = policy.changes(), fitting.fitter()
    if fitter.needs.rows in ("all", "table"):
        note("this fit loads all rows into memory")
    with reading.inputs(data, label, weights, scheduler) as inputs:
        summary = file_summary(inputs, fitter.needs, split_list(features), profiles=True, groups=groups)
    if summary.holds == "incomplete" and summary.n_held > _MANY_ROWS:
        note(f"this fit holds {summary.n_held:,} rows with missing features in memory, which --density naive would not")
    model, details = fit_summary(summary, fitter, changes)
    jb.save(with_codes(model, inputs), out.output)
    for text in notes(model, details, fitter):
        note(text)
    if as_json:
        report = {"classes": model.classes, "features": model.features, "priors": model.priors} | details._asdict()
        print_json(report | {"candidates": [each._asdict() for each in details.candidates]})
        return
    used = inputs.n_rows - details.n_incomplete - details.n_unlabelled
    say(f"Fitted {model.density!r} to {used:,} rows, and wrote {out.output}")
    say(f"Features: {listing(model.features or (), 8)}")
    classes = zip(model.classes, details.counts, model.priors, strict=True)
    print_table("Classes", ["", "rows", "prior"], classes, MOST_SHOWN)
    if details.candidates:
        say(f"Chose: {details.candidates[0].description}")
    if len(details.candidates) > 1:
        say()
        say("Candidates, by cross-validated log loss")
        for description, log_loss in details.candidates:
            say(f"  {log_loss:<9.4g}  {description}")
