import time
from typing import Annotated

from typer import Option

from jbayes.cli.options import (
    AsJson,
    DataPaths,
    ModelPath,
    Output,
    Policy,
    Reading,
    split_list,
    with_option_groups,
)
from jbayes.cli.terminal import note, print_json, print_table, say

_OUTPUTS_HELP = (
    "Any of label, action, decision, posterior, log_posterior, log_likelihood, log_evidence, risk, typicality and "
    "n_missing. [default: label,posterior, and action if the actions are not just the classes]"
)


@with_option_groups
def score(
    model_path: ModelPath,
    data: DataPaths,
    out: Output,
    policy: Policy,
    reading: Reading,
    outputs: Annotated[list[str] | None, Option(metavar="A,B", help=_OUTPUTS_HELP)] = None,
    keep: Annotated[list[str] | None, Option(metavar="A,B", help="Columns to copy to the output.")] = None,
    outlier_level: Annotated[float | None, Option(help="Reject rows less typical of every class than this.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a row of results for each input row, as .parquet, .arrow, .csv or .tsv.

    Example: jbayes score model.jbayes new.parquet -o scores.parquet --keep id
    """
    from jbayes.io.jobs import score_files
    from jbayes.scoring import with_reject_action

    output, model = out.checked([model_path, *data, policy.policy]), policy.load(model_path)
    model = model if outlier_level is None else with_reject_action(model)
    start = time.perf_counter()
    with reading.inputs(data) as inputs:
        total = score_files(model, inputs, output, outputs and split_list(outputs), split_list(keep), outlier_level)
    n, seconds, counts = inputs.n_rows, time.perf_counter() - start, total.counts
    if total.n_incomplete:
        note(f"{total.n_incomplete:,} row(s) have a missing feature or an unseen category, and are scored without it")
    if total.n_invalid:
        note(f"{total.n_invalid:,} row(s) have no posterior: they hold infinity, or no class can produce them")
    if as_json:
        print_json({"n": n, "seconds": seconds, "actions": model.actions, **vars(total)})
        return
    say(f"Scored {n:,} rows in {seconds:.2f} s ({n / seconds:,.0f} rows/s), and wrote {output}")
    rows = ((action, count, f"{count / max(n, 1):.2%}") for action, count in zip(model.actions, counts, strict=True))
    print_table("Decisions", ["", "rows", "share"], rows)
