"""The commands that correct a model on real rows, and save the result."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import jbayes as jb
from jbayes.cli.options import (
    AsJson,
    DataPaths,
    LabelColumn,
    LabelledReading,
    MaxMissing,
    ModelPath,
    OutputFile,
    Policy,
    WeightColumn,
)
from jbayes.cli.show import print_policy
from jbayes.cli.terminal import print_json, say


def calibrate(
    model_path: ModelPath,
    data: DataPaths,
    label: LabelColumn,
    out: OutputFile,
    reading: LabelledReading,
    weights: WeightColumn = None,
    max_missing: MaxMissing = None,
    as_json: AsJson = False,
) -> None:
    """Correct a model's posteriors, on labelled rows that it has not seen.

    It fits a temperature, and an offset for each class.

    Example: jbayes calibrate model.jbayes test.csv --label species -o calibrated.jbayes
    """
    from jbayes.fitting.calibration import calibrate_on

    model = jb.load(model_path)
    batch = reading.rows(model, data, label, weights, **_columns(model, max_missing))
    _finish(calibrate_on(model, batch), out.output, as_json)


def operating_point(
    model_path: ModelPath,
    data: DataPaths,
    out: OutputFile,
    policy: Policy,
    reading: LabelledReading,
    label: Annotated[
        str | None, Option(metavar="COL", help="The class column. [default: all rows are of the first class]")
    ] = None,
    false_alarm: Annotated[
        float | None,
        Option(metavar="P", help="The greatest share of the first class that may be taken for the second."),
    ] = None,
    reject_rate: Annotated[
        float | None, Option(metavar="P", help="The greatest share of rows that may be rejected, outliers included.")
    ] = None,
    outlier_rate: Annotated[
        float | None, Option(metavar="P", help="The greatest share of rows that may be rejected as outliers.")
    ] = None,
    action: Annotated[
        str | None, Option(metavar="NAME", help="The action that --reject-rate caps, such as review. [default: reject]")
    ] = None,
    max_missing: MaxMissing = None,
    as_json: AsJson = False,
) -> None:
    """Cap a model's false alarms or rejections, on rows that it has not seen.

    It sets thresholds so that the rate holds on new rows with 95% confidence. The model that it writes holds them,
    and any --policy, so score needs no other option.

    Example: jbayes operating-point model.jbayes test.csv --reject-rate 0.1 -o capped.jbayes
    """
    from jbayes.fitting.operating_point import Targets

    targets = Targets(model := jb.load(model_path), policy.read(), action, false_alarm, reject_rate, outlier_rate)
    batch = reading.rows(model, data, label, **_columns(model, max_missing, targets.schema))
    _finish(targets.met_on(batch, label is not None), out.output, as_json)


def adapt_priors(
    model_path: ModelPath,
    data: DataPaths,
    out: OutputFile,
    reading: LabelledReading,
    reference: Annotated[
        Path | None,
        Option(metavar="FILE", help="Labelled rows that the model has not seen. With them it need not be calibrated."),
    ] = None,
    label: Annotated[str | None, Option(metavar="COL", help="The class column of the reference.")] = None,
    weights: WeightColumn = None,
    max_missing: MaxMissing = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a model's priors again, from unlabelled rows whose mix of classes has changed.

    Example: jbayes adapt-priors model.jbayes new.parquet -o adapted.jbayes
    """
    from jbayes.fitting.priors import adapt_priors_on

    if (reference is None) != (label is None):
        raise ValueError("reference rows need both --reference FILE and --label COL")
    model = jb.load(model_path)
    batch = reading.rows(model, data, None, weights, **_columns(model, max_missing))
    known = None if reference is None else reading.rows(model, [reference], label, **_columns(model, max_missing))
    _finish(adapt_priors_on(model, batch, known), out.output, as_json)


def _columns(model: Any, max_missing: float | None, schema: Any = None) -> dict[str, Any]:
    """What to read besides the features: the columns of the policy that a model's budget holds, or of a schema."""
    from jbayes.decision.scoring import Scorer

    schema = schema or Scorer(model).schema
    return {"key": schema.key, "amounts": schema.amounts, "max_missing": max_missing}


def _finish(model: Any, output: Path, as_json: bool) -> None:
    from jbayes.persistence.description import describe_policy

    jb.save(model, output)
    if as_json:
        print_json(describe_policy(model) | {"actions": model.actions})
    else:
        say(f"Wrote {output}")
        print_policy(model)
