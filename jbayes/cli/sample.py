from typing import Annotated

from typer import Option

import jbayes as jb
from jbayes.cli.options import ModelPath, OutputFile
from jbayes.cli.terminal import say

_MOST_ROWS = 1e12


def sample(
    model_path: ModelPath,
    n: Annotated[float, Option("-n", metavar="N", help="How many rows; 1e6 is a million.")],
    out: OutputFile,
    seed: Annotated[
        int | None,
        Option(metavar="S", min=0, max=2**63 - 1, help="The seed of the rows. [default: random, and printed]"),
    ] = None,
    label: Annotated[str, Option(metavar="NAME", help="The name of the class column.")] = "label",
    float32: Annotated[bool, Option("--float32", help="Round the features to float32.")] = False,
) -> None:
    """Draw labelled rows from a model, as .parquet, .arrow, .csv or .tsv.

    Example: jbayes sample configs/fish.toml -n 1e6 --seed 1 -o fish.parquet
    """
    import secrets

    import numpy as np

    from jbayes.jobs.sample import sample_file

    if not (0 <= n <= _MOST_ROWS and n.is_integer()):
        raise ValueError(f"-n is {n:g}, but must be a whole number of rows, up to {_MOST_ROWS:.0e}")
    seed = secrets.randbits(32) if seed is None else seed
    sample_file(jb.load(model_path), int(n), seed, out.output, label, np.dtype(np.float32 if float32 else np.float64))
    say(f"Wrote {int(n):,} rows to {out.output}, with seed {seed}")
