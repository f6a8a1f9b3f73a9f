"""A quick start and end for a process that runs one command."""

import ctypes
import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_starting = False
# glibc's M_MMAP_THRESHOLD and M_TRIM_THRESHOLD.
_MALLOC_OPTIONS = {-3: 32 << 20, -1: 64 << 20}


@contextmanager
def own_process() -> Iterator[None]:
    """The garbage collector rests until `load_library`. It would search the imported modules again and again."""
    global _starting
    _starting = True
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        # A Ctrl-C while Python waits for its threads would print a traceback.
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def load_library(data: Sequence[Path]) -> None:
    """If this is `own_process`, tune its allocators, and import what a command with a model and these data needs."""
    if not _starting:
        return
    import pyarrow

    from jbayes.data.raster.formats import is_image

    if "jemalloc" in pyarrow.supported_memory_backends() and "ARROW_DEFAULT_MEMORY_POOL" not in os.environ:
        # The default allocator holds twice what is in use, when one thread reads batches and others free them.
        pyarrow.set_memory_pool(pyarrow.jemalloc_memory_pool())
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # Otherwise each batch's arrays go back to the system, and faulting them in again takes a third of a fit.
        for option in _MALLOC_OPTIONS.items():
            mallopt(*option)
    # Arrow imports pandas for its first array, unless it finds none. No command hands it anything of pandas.
    with _hiding("pandas"):
        pyarrow.array([])
    importlib.import_module("jbayes.persistence.saved")
    if any(isinstance(path, Path) and is_image(path) for path in data):
        # rasterio imports boto3 in the same way, and images are never read from a store.
        with _hiding("boto3"):
            importlib.import_module("jbayes.data.raster.gdal")
    gc.freeze()
    gc.enable()


@contextmanager
def _hiding(package: str) -> Iterator[None]:
    """Within the block, the package seems not to be installed."""

    def find_spec(name: str, *_: Any) -> None:
        if name == package:
            raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, finder := SimpleNamespace(find_spec=find_spec))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
