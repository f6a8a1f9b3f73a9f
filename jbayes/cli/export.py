"""The command that moves a model to where there is no JAX."""

from typing import Annotated

from typer import Option

import jbayes as jb
from jbayes.cli.options import ModelPath, OutputFile, Policy
from jbayes.cli.terminal import say


def export(
    model_path: ModelPath,
    out: OutputFile,
    policy: Policy,
    missing: Annotated[
        bool, Option("--missing", help="Score a row with NaN from its other features. [default: it is invalid]")
    ] = False,
) -> None:
    """Write a model as an ONNX graph, from float32 rows to posterior, risk and decision.

    Example: jbayes export model.jbayes -o model.onnx
    """
    jb.to_onnx(model := policy.load(model_path), out.output, missing=missing)
    say(f"Wrote {model.density!r} to {out.output}")
    if missing:
        say("NaN is integrated out. A row with infinity gets the decision -1.")
    else:
        say("A row with NaN or infinity gets the decision -1. With --missing, NaN is integrated out.")
