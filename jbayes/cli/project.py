"""The commands that find a model's axes, and put rows on them."""

from typing import Annotated

from typer import Option

import jbayes as jb
from jbayes.cli.options import DataPaths, Keep, MaxMissing, ModelPath, OutputFile, Policy, Reading, split_list
from jbayes.cli.terminal import say


def project(
    model_path: ModelPath,
    k: Annotated[int, Option("-k", metavar="K", min=1, help="The number of axes.")],
    out: OutputFile,
    policy: Policy,
    criterion: Annotated[
        str, Option(metavar="NAME", help="fisher for Fisher's axes, or error for those of least p(e).")
    ] = "fisher",
) -> None:
    """Make a Gaussian model decide from K linear combinations of its features.

    Example: jbayes project model.jbayes -k 1 -o projected.jbayes
    """
    jb.save(model := jb.project(policy.load(model_path), k, criterion), out.output)
    say(f"Wrote {model.density!r} to {out.output}")


def transform(
    model_path: ModelPath,
    data: DataPaths,
    out: OutputFile,
    reading: Reading,
    keep: Keep = None,
    max_missing: MaxMissing = None,
) -> None:
    """Write each row's coordinates along a model's axes: those from project, or else Fisher's.

    Example: jbayes transform model.jbayes new.parquet -o axes.parquet --keep id
    """
    from jbayes.jobs.transform import write_axes

    with reading.inputs(data, None) as inputs:
        write_axes(jb.load(model_path), inputs, out.output, split_list(keep), max_missing)
    say(f"Wrote {inputs.n_rows:,} rows to {out.output}")
