"""Which reader a file gets."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from jbayes.data.formats.binary import ArrowSource, ArrowStreamSource, NpySource, ParquetSource
from jbayes.data.formats.libsvm import LibsvmSource, is_libsvm
from jbayes.data.formats.loaded import LoadedSource, load_arff, load_mat, load_npz
from jbayes.data.formats.records import TextOptions
from jbayes.data.formats.source import Source
from jbayes.data.formats.text import TextSource
from jbayes.data.formats.workbooks import WORKBOOKS

# Spark and Hive write some of these with no suffix, so their first bytes count too.
_BINARY = (
    (ArrowStreamSource, b"\xff\xff\xff\xff", (".arrows",)),
    (ParquetSource, b"PAR1", (".parquet", ".pq")),
    (ArrowSource, b"ARROW1", (".arrow", ".feather", ".ipc")),
    (NpySource, b"\x93NUMPY", (".npy",)),
)
_LOADERS = {".arff": load_arff, ".mat": load_mat, ".npz": load_npz}
# Read as text, these would get an error about their encoding, or pass for one column.
_UNREAD: dict[bytes | str, str] = {
    b"PK\x03\x04": "a zip archive",
    b"\xfd7zXZ": "compressed with xz",
    b"7z\xbc\xaf": "a 7z archive",
    b"\x89HDF": "an HDF5 file",
    b"SQLite f": "an SQLite database",
    b"Obj\x01": "an Avro file",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"%PDF": "a PDF",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"<?xml": "XML",
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), "a Python pickle"),
    **dict.fromkeys((".rds", ".rda", ".rdata"), "an R data file"),
    **dict.fromkeys((".sas7bdat", ".xpt"), "a SAS file"),
    **dict.fromkeys((".tif", ".tiff"), "an image"),
    **{".dta": "a Stata file", ".sav": "an SPSS file", ".orc": "an ORC file", ".duckdb": "a DuckDB database"},
    **{".html": "HTML", ".tar": "a tar archive", ".nc": "a NetCDF file", ".jbayes": "a model"},
}


def open_source(path: Path, options: TextOptions, features: Sequence[str], others: Sequence[str]) -> Source:
    """`features` and `others` are the columns that the caller will look for."""
    if not path.is_file():
        raise ValueError("it is not a regular file" if path.exists() else "there is no such file or folder")
    with path.open("rb") as file:
        start = file.read(8)
    for kind, magic, suffixes in _BINARY:
        if start.startswith(magic) or path.suffix.lower() in suffixes:
            return kind(path)
    if (suffix := path.suffix.lower()) in _LOADERS:
        return LoadedSource(_LOADERS[suffix], path)
    if is_libsvm(path):
        return LibsvmSource(path)
    if suffix in WORKBOOKS:
        return TextSource(path, dataclasses.replace(options, delimiter=",", encoding="utf-8"), features, others)
    for mark, what in _UNREAD.items():
        if start.startswith(mark) if isinstance(mark, bytes) else mark == suffix:
            raise ValueError(
                f"it is {what}, which jbayes does not read: unpack it, or save its table as CSV or Parquet"
            )
    return TextSource(path, options, features, others)
