"""The `jbayes` command. Commands import the library only when they run, so that --help is instant."""

import inspect
import io
import sys
from collections.abc import Collection
from contextlib import nullcontext
from typing import Annotated, Any

import typer

from jbayes.cli import (
    adjust,
    cross_validate,
    drift,
    error,
    evaluate,
    examples,
    export,
    fit,
    plot,
    project,
    sample,
    score,
    select,
    show,
    study,
)
from jbayes.cli.startup import own_process
from jbayes.cli.terminal import Commands, exit_status, printable, warnings_as_notes, with_flags
from jbayes.cli.wrapping import wrapped
from jbayes.support.atomic import never_replacing
from jbayes.support.extras import MissingExtraError

# In the order of --help.
_FUNCTIONS: Any = (
    *(fit.fit, score.score, evaluate.evaluate, cross_validate.cross_validate),
    *(adjust.calibrate, adjust.operating_point, adjust.adapt_priors, drift.drift, drift.add_profile),
    *(select.select, project.project, project.transform, error.error, study.study, sample.sample),
    *(show.show, plot.plot, export.export, examples.examples),
)
COMMANDS = {each.__name__.replace("_", "-"): each for each in _FUNCTIONS}
_WITHOUT_DEVICE = ("show", "plot", "export", "examples")


def build_app(wanted: Collection[str]) -> typer.Typer:
    """Only the `wanted` commands get their options, since those of a fit come from the densities, which need JAX."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(cls=Commands)(_jbayes)
    for name, command in COMMANDS.items():
        summary, mark, example = inspect.cleandoc(command.__doc__ or "").partition("Example:")
        run = wrapped(command, name not in _WITHOUT_DEVICE) if name in wanted else lambda: None
        # A line with \b keeps the example from being wrapped, so that it can be pasted.
        app.command(name, help=f"{summary}\b\n{mark}{example}", short_help=summary.partition("\n\n")[0])(run)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"jbayes {version('jbayes')}, with JAX {version('jax')}")
        raise typer.Exit


def _jbayes(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Bayes decisions at scale. To start, fit a model to a table, or let `jbayes examples` write some models to try.

    Example: jbayes show configs/fish.toml
    """


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label that the terminal's encoding lacks must not stop a report.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with own_process() if arguments is None else nullcontext(), never_replacing(), warnings_as_notes():
            build_app(sys.argv[1:] if arguments is None else arguments)(arguments, prog_name="jbayes")
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError, MissingExtraError) as problem:
        print(f"jbayes: {printable(with_flags(str(problem)))}", file=sys.stderr)
        sys.exit(exit_status(problem))
