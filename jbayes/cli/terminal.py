"""Reports on stdout, and notes and progress on stderr. Users' text is never read as markup or control codes."""

import itertools
import json
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from typer.core import TyperGroup

from jbayes.support.addresses import without_credentials
from jbayes.support.faults import is_temporary
from jbayes.support.plain import plain

# The second is EX_TEMPFAIL of sysexits.h.
_BAD_INPUT, _TRY_AGAIN = 2, 75
_LOG_SECONDS = 10.0
# Of a table with a row or a column for each class or feature.
MOST_SHOWN = 50

_ARGUMENT = re.compile(
    r"`(categorical|decimal|delimiter|density|encoding|header|ignore|keep|label|max_missing|missing|overwrite"
    r"|false_alarm|features|reject_rate|outlier_rate|repeats|folds|top|reasons|instead_of|keep_partitions|relabel"
    r"|binarize|criterion|ddof)=([^`]*)`"
)


def exit_status(problem: BaseException) -> int:
    return _TRY_AGAIN if is_temporary(problem) else _BAD_INPUT


class Commands(TyperGroup):
    """Keeps credentials out of usage errors, which quote the argument."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = without_credentials(message)
            raise


def printable(text: str) -> str:
    text = without_credentials(text) if ":/" in text else text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def with_flags(message: str) -> str:
    """The library's messages name Python arguments, as in `header=False`. This names their options: --no-header."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2].strip("'\"")
        value = re.sub(r"^{(-?\w+): (?:None|(-?\w+))}$", r"\1=\2", value)
        return {"True": f"--{name}", "False": f"--no-{name}"}.get(value, f"--{name} {value}".strip())

    return _ARGUMENT.sub(flag, message)


def say(text: str = "") -> None:
    print(printable(text))


def note(text: str) -> None:
    print(f"note: {printable(text)}", file=sys.stderr)


@contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Print each of jbayes's own warnings once, as a note."""
    with warnings.catch_warnings():
        warnings.filterwarnings("default", category=UserWarning, module="jbayes")
        warnings.showwarning = lambda message, *_, **__: note(with_flags(str(message)))
        yield


def number(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, tuple):
        return f"{number(value[0])} ({number(value[1])})"
    return f"{int(value):,}" if abs(value) < 1e15 and value == int(value) else f"{value:.5g}"


def print_table(title: str, header: Sequence[Any], rows: Iterable[Sequence[Any]], most: int = 1 << 30) -> None:
    """The header and each row's first cell are names; the other cells are numbers or text.

    Only `most` rows are shown, and as many columns.
    """
    from rich.cells import cell_len

    shown = list(itertools.islice(rows := iter(rows), most))
    lines = [list(map(str, header[: most + 1])), *([str(row[0]), *map(number, row[1 : most + 1])] for row in shown)]
    lines = [list(map(printable, line)) for line in lines]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{printable(title)}")
    # Lines are never wrapped or cut to the terminal's width, which would hide digits.
    for line in lines:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        print("", line[0] + pads[0], *(pad + cell for pad, cell in zip(pads[1:], line[1:], strict=True)), sep="  ")
    if len(header) > most + 1 or next(rows, None):
        print("  and more: see --json")


def print_json(report: Any) -> None:
    print(json.dumps(plain(report), allow_nan=False))


@contextmanager
def row_progress(total: int | None = None, unit: str = " rows") -> Iterator[Callable[..., None]]:
    """A function to call with the rows done so far, and the total if that has changed."""
    if not sys.stderr.isatty():
        yield _logged_progress(total, unit)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

    columns = BarColumn(), "{task.completed:,.0f}" + unit, TimeElapsedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=total)
        yield lambda done, total=None: progress.update(task, completed=done, total=total)


def _logged_progress(expected: int | None, unit: str) -> Callable[..., None]:
    """A plain line now and then, for a log. A short job writes none."""
    start = last = time.monotonic()

    def log(done: int, total: int | None = None) -> None:
        nonlocal last, expected
        expected = total or expected
        if (now := time.monotonic()) - last < _LOG_SECONDS:
            return
        last, line = now, f"progress: {done:,.0f}{unit} in {timedelta(seconds=round(now - start))}"
        if expected and done:
            line += f" ({done / expected:.0%})" * (unit != "%")
            line += f", about {timedelta(seconds=round((now - start) * max(expected / done - 1, 0)))} left"
        print(line, file=sys.stderr, flush=True)

    return log
