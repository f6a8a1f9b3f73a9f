from typing import Annotated

from typer import Option

import jbayes as jb
from jbayes.cli.options import (
    AsJson,
    DataPaths,
    Keep,
    MaxMissing,
    ModelPath,
    Overwrite,
    Policy,
    Reading,
    Scheduler,
    note_blank_rows,
    split_list,
)
from jbayes.cli.terminal import MOST_SHOWN, note, print_json, print_table, say

_OUTPUT_HELP = "A file; or a folder such as scores/ or scores.csv/, whose parts the same command resumes after a crash."
_OUTPUTS_HELP = (
    "Such as label, action, posterior, risk or typicality; a wrong name lists them all. "
    "[default: label,posterior, and action if the actions are not just the classes]"
)


def score(
    model_path: ModelPath,
    data: DataPaths,
    output: Annotated[str, Option("--output", "-o", metavar="OUT", help=_OUTPUT_HELP)],
    policy: Policy,
    reading: Reading,
    outputs: Annotated[list[str] | None, Option(metavar="A,B", help=_OUTPUTS_HELP)] = None,
    keep: Keep = None,
    top: Annotated[int | None, Option(metavar="K", help="Write the K likeliest classes, not all posteriors.")] = None,
    reasons: Annotated[
        int | None, Option(metavar="K", help="Write the K features that most favour each row's class.")
    ] = None,
    instead_of: Annotated[
        str | None, Option(metavar="ACTION", help="Write why each row did not take this action.")
    ] = None,
    outlier_level: Annotated[
        float | None,
        Option(metavar="P", help="Reject rows whose typicality, a p-value, is below this for every class."),
    ] = None,
    max_missing: MaxMissing = None,
    keep_partitions: Annotated[
        bool, Option("--keep-partitions", help="Repeat the input's folders key=value in the output.")
    ] = False,
    overwrite: Overwrite = False,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Write a row of results for each input row, as .parquet, .arrow, .csv or .tsv; or an image's class map, as .tif.

    Example: jbayes score model.jbayes new.parquet -o scores.parquet --keep id
    """
    from jbayes.data.raster.formats import GEOTIFF_SUFFIXES
    from jbayes.support.atomic import refuse_input
    from jbayes.support.labels import listing
    from jbayes.support.stores import as_path

    refuse_input(path := as_path(output), [model_path, policy.policy])
    with reading.keywords(scheduler) as keywords:
        report = jb.score_files(
            model := jb.load(model_path),
            data,
            output,
            outputs and split_list(outputs),
            keep=split_list(keep),
            policy=policy.read(),
            outlier_level=outlier_level,
            max_missing=max_missing,
            top=top,
            reasons=reasons,
            instead_of=instead_of,
            keep_partitions=keep_partitions,
            overwrite=overwrite,
            **keywords,
        )
    note_blank_rows(report.n_blank, path.suffix.lower() in GEOTIFF_SUFFIXES)
    if report.n_incomplete:
        lacking = listing(sorted(report.missing, key=lambda name: -report.missing[name]), 5)
        if model.family.offers("observed"):
            note(f"{report.n_incomplete:,} row(s) are scored without a missing feature or unseen category: {lacking}")
        else:
            note(f"{report.n_incomplete:,} row(s) lack a feature, which this model cannot do without: {lacking}")
    if report.n_invalid:
        lack = "" if model.family.offers("observed") else "lack a feature, "
        note(f"{report.n_invalid:,} row(s) have no posterior: they {lack}hold infinity, or no class can produce them")
    for text in report.drift.notes() if report.drift else ():
        note(text)
    if as_json:
        print_json(vars(report))
        return
    n, scored = report.n, report.n - report.n_resumed
    if report.already_finished:
        say(f"Nothing to do: this job has already written {n:,} rows to {path}")
    else:
        if report.n_resumed:
            say(f"Resumed: {report.n_resumed:,} of {n:,} rows were written already")
        rate = scored / report.seconds
        say(f"Scored {scored:,} rows in {report.seconds:.2f} s ({rate:,.0f} rows/s), and wrote {path}")
    say(f"Rows with missing values: {report.n_incomplete:,}. Invalid rows: {report.n_invalid:,}")
    rows = [(a, count, f"{count / max(n, 1):.2%}") for a, count in zip(report.actions, report.counts, strict=True)]
    if len(rows) > MOST_SHOWN:
        rows.sort(key=lambda row: -row[1])
    print_table("Decisions", ["", "rows", "share"], rows, MOST_SHOWN)
