"""Arguments and options that several commands share."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import jbayes as jb
from jbayes.cli.terminal import note, row_progress

if TYPE_CHECKING:
    from jbayes.data.files.inputs import Inputs


_MOST_HELD_NUMBERS = 1 << 24
# How many stored cells a sparse row is assumed to have.
_USUAL_STORED = 300


def _quieten_dask(address: str | None) -> str | None:
    # Its client logs tracebacks for a lost connection, which we report in one line.
    logging.getLogger("distributed.client").disabled |= address is not None
    return address


ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A model that jbayes saved, or one written in TOML.")]
DataPaths = Annotated[
    list[Path], Argument(metavar="DATA", help="Files, folders or globs of text, Parquet, Arrow, images and more.")
]
LabelColumn = Annotated[
    str, Option(metavar="COL", help="The class column: a name, or a position (0 first, -1 last). Or a label image.")
]
WeightColumn = Annotated[str | None, Option(metavar="COL", help="A column that says how many times each row counts.")]
GroupColumn = Annotated[
    str | None, Option(metavar="COL", help="Rows that share a value of this column are held out together.")
]
AsJson = Annotated[bool, Option("--json", help="Report as JSON.")]
MaxMissing = Annotated[
    float | None,
    Option(
        metavar="SHARE",
        help="The share of rows, 0 to 1, that may lack a feature. [default: judged by the training rows]",
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", callback=_quieten_dask, help="Run on the Dask cluster at this address.")
]
Features = Annotated[list[str] | None, Option(metavar="A,B", help="The feature columns. [default: all other columns]")]
Keep = Annotated[list[str] | None, Option(metavar="A,B", help="Columns to copy to the output.")]


def split_list(values: Sequence[str] | None) -> list[str]:
    """The items of an option that may be repeated and may hold commas."""
    return [item.strip() for value in values or () for item in value.split(",") if item.strip()]


@dataclass
class OutputFile:
    """Before a command runs, this is checked not to be one of its inputs, nor to exist unless it may be replaced."""

    output: Annotated[Path, Option("--output", "-o", help="The file to write.")]
    overwrite: Overwrite = False


@dataclass
class Policy:
    policy: Annotated[
        Path | None, Option(metavar="FILE.toml", help="Priors, actions and losses to use in place of the model's.")
    ] = None
    reject_cost: Annotated[
        float | None, Option(metavar="COST", help="Add the action 'reject'. An error costs 1 by default.")
    ] = None

    def read(self) -> dict[str, Any]:
        changes = {} if self.policy is None else jb.load_policy(self.policy)
        return changes if self.reject_cost is None else changes | {"reject_cost": self.reject_cost}

    def changes(self) -> dict[str, Any]:
        """`read`, for a command that cannot take a policy that depends on columns."""
        from jbayes.decision.row_policy import refuse_columns

        refuse_columns(changes := self.read())
        return changes

    def load(self, path: Path) -> "jb.Classifier":
        return jb.load(path).replace(**self.changes())


@dataclass
class Fitting:
    """--density, --transform, and every registered fitter's options."""

    @staticmethod
    def more_options() -> dict[str, Any]:
        from jbayes.densities.registry import FITTERS, complete

        fitters, kinds = complete(FITTERS), {}
        kinds["density"] = Annotated[
            str | None, Option(metavar="NAME", help=f"One of {', '.join(fitters)}. [default: auto]")
        ]
        kinds["transform"] = Annotated[
            str | None,
            Option(metavar="NAME", help="normal_scores: first map each feature so that it is about normal."),
        ]
        for name, option in {name: own for each in fitters.values() for name, own in each.options.items()}.items():
            readers = ", ".join(key for key, each in fitters.items() if name in each.options)
            text = f"{option.help} For {readers}.{f' [default: {option.default}]' * (option.default is not None)}"
            kind: Any = list[str] | None if option.many else str | None
            kinds[name] = Annotated[kind, Option(metavar="A,B" if option.many else "VALUE", help=text)]
        return kinds

    def fitter(self) -> Any:
        from jbayes.densities.registry import FITTERS, choose_fitter
        from jbayes.fitting.preparation import with_transform

        given, options = vars(self).copy(), {n: own for each in FITTERS.values() for n, own in each.options.items()}
        density, transform = given.pop("density"), given.pop("transform")
        for name, text in given.items():
            parse = options[name].parse
            given[name] = text and (list(map(parse, split_list(text))) if options[name].many else parse(text))
        return with_transform(choose_fitter("auto" if density is None else density, given), transform)


@dataclass
class Reading:
    ignore: Annotated[list[str] | None, Option(metavar="A,B", help="Columns that are not features.")] = None
    delimiter: Annotated[
        str | None,
        Option(metavar="CHAR", help="What separates cells: a character, 'tab' or 'space'. [default: detected]"),
    ] = None
    header: Annotated[
        bool | None,
        Option("--header/--no-header", help="Whether text files start with column names. [default: detected]"),
    ] = None
    decimal: Annotated[str | None, Option(metavar="CHAR", help="The decimal mark, '.' or ','. [default: detected]")] = (
        None
    )
    encoding: Annotated[str, Option(metavar="NAME", help="The encoding of text files.")] = "utf-8"
    missing: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="What marks a missing cell, in place of NA, ? and the like."),
    ] = None

    def options(self) -> dict[str, Any]:
        missing = None if self.missing is None else split_list(self.missing)
        return vars(self) | {"ignore": split_list(self.ignore), "missing": missing}

    @contextmanager
    def keywords(self, executor: Any = None) -> Iterator[dict[str, Any]]:
        """Those that the library's functions on files share. Progress is shown within the block."""
        with row_progress() as on_progress:
            yield self.options() | {"executor": executor, "on_progress": on_progress}

    @contextmanager
    def inputs(self, data: Sequence[Path], label: Any, weights: Any = None, executor: Any = None) -> Iterator["Inputs"]:
        from jbayes.data.raster.opening import holds_images, open_inputs

        with self.keywords(executor) as given:
            columns = {"weights": weights} | ({} if label is None else {"label": label})
            yield (inputs := open_inputs({"data": data} | columns | given))
        note_blank_rows(inputs.n_blank, holds_images(inputs))

    def rows(self, model: "jb.Classifier", data: Sequence[Path], label: Any, weights: Any = None, **schema: Any) -> Any:
        """A `Batch` of the files' rows for this model, or of as many random ones as memory easily holds."""
        from jbayes.data.formats.libsvm import is_libsvm
        from jbayes.jobs.collect import usable_rows

        with self.inputs(data, label, weights) as inputs:
            width = min(model.n_features, _USUAL_STORED) if all(map(is_libsvm, inputs.paths)) else model.n_features
            most = max(_MOST_HELD_NUMBERS // (width + model.n_classes), 1000)
            batch = usable_rows(inputs, dataclasses.replace(model.schema, **schema), most)
        if len(batch) == most < inputs.n_rows:
            note(f"using {most:,} random rows of {inputs.n_rows:,}")
        return batch


@dataclass
class LabelledReading(Reading):
    relabel: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="Read a label as another, or with OLD= as none. It may be repeated."),
    ] = None

    def options(self) -> dict[str, Any]:
        if bad := [pair for pair in self.relabel or () if "=" not in pair]:
            raise ValueError(f"--relabel takes OLD=NEW, not {bad[0]!r}")
        return super().options() | {"relabel": dict(pair.rsplit("=", 1) for pair in self.relabel or ())}


def note_blank_rows(count: int, pixels: bool) -> None:
    if count:
        note(f"skipped {count:,} {'pixel(s) with no data' if pixels else 'empty row(s)'}")
