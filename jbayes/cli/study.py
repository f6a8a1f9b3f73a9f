from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import jbayes as jb
from jbayes.cli.options import AsJson, Scheduler
from jbayes.cli.terminal import note, number, print_json, print_table, row_progress, say

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_PRINTED_ROWS = 200


def study(
    config: Annotated[Path, Argument(metavar="CONFIG", help="A study, written in TOML.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="A folder, or the name of the table or of the plot.")
    ],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the outputs if they exist.")] = False,
    checkpoint: Annotated[
        Path | None,
        Option(metavar="FILE", help="Save the progress in this file. [default: beside the table, until done]"),
    ] = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Run a simulation study, and write a table and a plot. If it is stopped, the same command resumes.

    Example: jbayes study configs/snr.toml -o results
    """
    from jbayes.data.formats.writers import write_tables
    from jbayes.support.atomic import refuse_existing, refuse_input

    table_path, plot_path = _output_paths(config, output)
    for path in table_path, plot_path:
        refuse_input(path, [config])
        refuse_existing(path, overwrite)
    # A checkpoint is appended to, which a store does not allow.
    temporary = checkpoint is None and isinstance(table_path, Path)
    checkpoint = table_path.with_name(f"{table_path.name}.checkpoint") if temporary else checkpoint
    if checkpoint in (table_path, plot_path):
        raise ValueError(f"--checkpoint is {checkpoint}, which is also an output: choose another file")
    if checkpoint and checkpoint.is_file():
        note(f"going on from {checkpoint}, if it is of this study")
    with row_progress(100, "%") as on_progress:
        title, table, chart = jb.run_study(
            config, on_progress=lambda share: on_progress(round(100 * share)), executor=scheduler, checkpoint=checkpoint
        )
    write_tables([table], table_path)
    written = [table_path]
    try:
        from jbayes import plot
    except ImportError as error:
        note(str(error))
    else:
        plot.save(plot.draw(chart, title), plot_path)
        written.append(plot_path)
    if checkpoint and temporary:
        checkpoint.unlink(missing_ok=True)
    if as_json:
        print_json({"title": title, "table": table.to_pydict(), "files": list(map(str, written))})
        return
    shown = table.select([name for name in table.column_names if table[name].null_count < len(table)])
    rows = ([_cell(value) for value in row.values()] for row in shown.slice(0, _MOST_PRINTED_ROWS).to_pylist())
    print_table(title, shown.column_names, rows)
    if len(table) > _MOST_PRINTED_ROWS:
        say(f"  and {len(table) - _MOST_PRINTED_ROWS:,} more rows")
    say()
    say(f"Wrote {' and '.join(map(str, written))}")


def _output_paths(config: Path, output: Path) -> tuple[Path, Path]:
    from jbayes.data.formats.writers import TABLE_SUFFIXES

    suffix = "" if output.is_dir() else output.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        return output, output.with_suffix(".png")
    if suffix in _PLOT_SUFFIXES:
        return output.with_suffix(".csv"), output
    if suffix[1:].isalpha() or output.is_file():
        raise ValueError(
            f"-o is {output}, but must be a folder, or end in {', '.join(TABLE_SUFFIXES + _PLOT_SUFFIXES)}"
        )
    return output / f"{config.stem}.csv", output / f"{config.stem}.png"


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else number(value)
