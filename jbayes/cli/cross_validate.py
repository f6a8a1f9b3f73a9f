from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Option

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
    WeightColumn,
    split_list,
)
from jbayes.cli.terminal import say


@dataclass
class PosteriorFile(OutputFile):
    output: Annotated[Path | None, Option("--output", "-o", help="A table for each row's held-out posterior.")] = None  # type: ignore[assignment]


def cross_validate(
    *,
    data: DataPaths,
    label: LabelColumn,
    folds: Annotated[
        str, Option(metavar="K", help="A number of stratified folds, loo (leave one out) or bootstrap (.632+).")
    ] = "5",
    repeats: Annotated[
        int | None, Option(metavar="N", help="How many times to split. [default: 1, or 50 for the bootstrap]")
    ] = None,
    groups: GroupColumn = None,
    fold_seed: Annotated[int, Option(metavar="S", min=0, help="The seed of the splits.")] = 0,
    features: Features = None,
    weights: WeightColumn = None,
    out: PosteriorFile,
    as_json: AsJson = False,
    fitting: Fitting,
    policy: Policy,
    reading: LabelledReading,
) -> None:
    """Estimate how well a fit will do on new rows, by fitting to some rows and measuring on the others.

    All rows are loaded into memory.

    Example: jbayes cross-validate train.csv --label species --density lda --folds 10
    """
    import pyarrow as pa

    from jbayes.cli.evaluate import print_evaluation
    from jbayes.data.columns import labels_at
    from jbayes.data.files.paths import refuse_inside
    from jbayes.data.formats.writers import table_suffix, write_tables
    from jbayes.data.schema import Schema
    from jbayes.decision.row_policy import apply_policy, with_policy_columns
    from jbayes.fitting.held_out import BOOTSTRAP, LEAVE_ONE_OUT, Trial, Validator
    from jbayes.jobs.collect import all_rows

    if folds not in (LEAVE_ONE_OUT, BOOTSTRAP) and not (folds.isdecimal() and int(folds) >= 2):
        raise ValueError(f"--folds is {folds!r}, but must be 2 or more, {LEAVE_ONE_OUT} or {BOOTSTRAP}")
    trial = Trial(fitting.fitter(), {}, policy.read())
    schema = Schema.of(split_list(features) or None, None, trial.fitter.needs.categorical)
    schema = schema if groups is None else replace(schema, kept=(groups,), grouped=True)
    with reading.inputs(data, label, weights) as inputs:
        if out.output is not None:
            table_suffix(out.output)
            refuse_inside(out.output, inputs.files, None)
        batch = all_rows(inputs, with_policy_columns(schema, trial.policy))
    validator = Validator(batch, int(folds) if folds.isdecimal() else folds, repeats, fold_seed)
    (report,) = validator.run([trial])
    if out.output is not None and report.posterior is not None:
        columns = {f"posterior_{name}": own for name, own in zip(batch.classes, report.posterior.T, strict=True)}
        write_tables([pa.table({"true_label": labels_at(batch.classes, batch.codes)} | columns)], out.output)
    if not as_json:
        how = {LEAVE_ONE_OUT: "leave-one-out", BOOTSTRAP: "the .632+ bootstrap"}.get(folds, f"{folds} folds")
        if groups is None and validator.groups is not None:
            how += f" of {validator.groups.max() + 1:,} patches"
        say(f"Validated {trial.fitter.name} by {how}" + f", {validator.repeats} times" * (validator.repeats > 1))
    model = apply_policy(trial.stand_in(batch.classes), trial.policy)[0]
    print_evaluation(model, replace(report, posterior=None), as_json)
