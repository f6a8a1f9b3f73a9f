"""Optional dependencies, and what to say when one is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

# What each extra is for, and the package that it brings.
EXTRAS = {
    "plot": ("plotting", "matplotlib"),
    "sklearn": ("jbayes.sklearn", "scikit-learn"),
    "cluster": ("running on a cluster", "dask[distributed]"),
    "excel": ("reading a workbook", "python-calamine"),
    "raster": ("reading an image", "rasterio"),
    "onnx": ("exporting to ONNX", "onnx"),
    "cuda": ("running on a GPU", "jax[cuda13]"),
}


class MissingExtraError(ImportError):
    """Says what to install."""


def advice(extra: str) -> str:
    purpose, package = EXTRAS[extra]
    # jbayes is not on PyPI, so pip must not be sent there for it.
    return f'{purpose} needs the extra jbayes[{extra}]: pip install "{package}", or in a clone pip install ".[{extra}]"'


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wraps the imports of an extra's packages."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(f"{advice(extra)} ({error})") from error
