"""The `jbayes` command. Commands import the library only when they run, so that --help is instant."""

import io
import sys

import typer

from jbayes.cli import error, evaluate, fit, sample, score, select, show, study
from jbayes.cli.terminal import printable

app = typer.Typer(
    help="Bayes decisions at scale. MODEL is a saved model or a TOML file.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    fit.fit,
    score.score,
    evaluate.evaluate,
    error.error,
    study.study,
    select.select,
    sample.sample,
    show.show,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label that the terminal's encoding lacks must not stop a report.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="jbayes")
    except (ValueError, OSError) as problem:
        print(f"jbayes: {printable(str(problem))}", file=sys.stderr)
        sys.exit(2)
