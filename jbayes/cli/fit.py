from typing import Annotated

from typer import Option

from jbayes.cli.options import (
    AsJson,
    DataPaths,
    LabelColumn,
    Output,
    Policy,
    Reading,
    WeightColumn,
    split_list,
    with_option_groups,
)
from jbayes.cli.terminal import note, print_json, print_table, say


@with_option_groups
def fit(
    data: DataPaths,
    label: LabelColumn,
    out: Output,
    policy: Policy,
    reading: Reading,
    density: Annotated[str, Option(help="lda, qda or naive.")] = "qda",
    features: Annotated[list[str] | None, Option(metavar="A,B", help="[default: all other columns]")] = None,
    weights: WeightColumn = None,
    ddof: Annotated[float, Option(help="1 for unbiased covariances, 0 for maximum likelihood.")] = 1,
    shrinkage: Annotated[float | None, Option(help="Toward the pooled variances. [default: only if singular]")] = None,
    pooling: Annotated[float, Option(help="From QDA (0) to LDA (1).")] = 0.0,
    as_json: AsJson = False,
) -> None:
    """Fit a model to labelled rows.

    Example: jbayes fit train.csv --label species --density lda -o model.jbayes
    """
    from jbayes.fitting import fit as fitting
    from jbayes.io.jobs import file_moments
    from jbayes.io.models import save
    from jbayes.labels import listing

    output, changes = out.checked([*data, policy.policy]), policy.changes()
    amount = "auto" if shrinkage is None else shrinkage
    fitting.check_options(density, ddof, amount, pooling)
    with reading.inputs(data, weights) as inputs:
        summary = file_moments(inputs, label, split_list(features), diagonal=density == "naive")
    model, details = fitting.fit(
        summary, None, density, ddof=ddof, shrinkage=amount, pooling=pooling, details=True, **changes
    )
    save(model, output)
    for text in fitting.notes(model, details, automatic=shrinkage is None):
        note(text)
    if as_json:
        report = {
            "classes": model.classes,
            "features": model.features,
            "counts": summary.counts,
            "priors": model.priors,
        }
        print_json(report | details._asdict())
        return
    say(f"Fitted {density} to {inputs.n_rows - details.n_incomplete - details.n_unlabelled:,} rows, and wrote {output}")
    say(f"Features ({model.n_features}): {listing(model.features or (), 8)}")
    print_table("Classes", ["", "rows", "prior"], zip(model.classes, summary.counts, model.priors, strict=True))
