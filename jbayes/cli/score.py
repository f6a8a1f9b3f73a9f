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
    "Any of label, action, decision, posterior, log_posterior, log_likelihood, log_evidence and risk. "
    "[default: label,posterior, and action if the actions are not just the classes]"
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
    as_json: AsJson = False,
) -> None:
    """Write a row of results for each input row, as .parquet, .arrow, .csv or .tsv.

    Example: jbayes score model.jbayes new.parquet -o scores.parquet --keep id
    """
    from jbayes.io.jobs import score_files

    output, model = out.checked([model_path, *data, policy.policy]), policy.load(model_path)
    start = time.perf_counter()
    with reading.inputs(data) as inputs:
        *counts, n_invalid = score_files(model, inputs, output, outputs and split_list(outputs), split_list(keep))
    n, seconds = inputs.n_rows, time.perf_counter() - start
    if n_invalid:
        note(f"{n_invalid:,} row(s) have no posterior, and so no label: a feature is missing or not finite")
    if as_json:
        print_json({"n": n, "n_invalid": n_invalid, "seconds": seconds, "actions": model.actions, "counts": counts})
        return
    say(f"Scored {n:,} rows in {seconds:.2f} s ({n / seconds:,.0f} rows/s), and wrote {output}")
    rows = ((action, count, f"{count / max(n, 1):.2%}") for action, count in zip(model.actions, counts, strict=True))
    print_table("Decisions", ["", "rows", "share"], rows)
