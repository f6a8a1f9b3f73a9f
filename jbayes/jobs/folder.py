"""An output folder that is written in parts, resumed after a crash, and left alone once it is finished.

Parts wait in a subfolder that readers of Parquet skip. When all are there they go up, and `_SUCCESS` is written.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jbayes.data.files.paths import SUCCESS, UNFINISHED, is_partition, is_unfinished
from jbayes.jobs.parts import JOB, Parts
from jbayes.jobs.provenance import fingerprint
from jbayes.support.atomic import read_json, remove_leftovers, replacing, write_json
from jbayes.support.faults import InputChangedError, TemporaryError, is_temporary
from jbayes.support.locks import FOLDER_LOCK, exclusive
from jbayes.support.stores import StorePath
from jbayes.support.transfers import is_remote, map_requests, put_in_place, remove_folder

_PART = re.compile(r"part-\d{6,}-\d{5,}\.\w+")
# While only some parts are in place this stands among them, so that a reader that ignores `_SUCCESS` fails.
_UNREADABLE_PART = "part-unfinished"
_WARNING = 'This output is not whole: run its command again.\n"unfinished,\t,\t\n'

# Writes the parts. It gives each one's name in the folder and where it waits, and the record for `_SUCCESS`.
Producer = Callable[[Parts, Callable[[], None]], tuple[Mapping[str, Path], dict[str, Any]]]


class OutputFolder:
    """`job` holds a fingerprint of each thing that the rows depend on.

    An earlier run's parts are resumed if it had the same `job` and `resuming`. Its finished output is taken as this
    job's if it had the same `job` and `ending`. `metadata` goes into each part.
    """

    def __init__(
        self,
        path: Path,
        suffix: str,
        metadata: dict[str, str],
        job: dict[str, str],
        resuming: dict[str, str],
        ending: dict[str, str],
    ) -> None:
        self._path, self._suffix, self._started, self._ended = path, suffix, job | resuming, job | ending
        # It is named for its job, so that a late worker of another job cannot write into it.
        self._waiting = path.absolute() / f"{UNFINISHED}{fingerprint(self._started)}"
        self._parts, self._unreadable_part = Parts(self._waiting, suffix, metadata), path / (_UNREADABLE_PART + suffix)

    def write(self, produce: Producer, overwrite: bool) -> tuple[dict[str, Any], bool]:
        """The record in `_SUCCESS`, and whether this job had finished before."""
        if not overwrite and (record := self._finished()) and not self._waiting.exists():
            return record, True
        if self._path.is_file():
            raise ValueError(f"{self._path} is a file, so it cannot be the output folder: choose another")
        with exclusive(self._path, is_folder=True) as check_lock:
            # The last holder may have finished it meanwhile, or died as it tidied up.
            record = {} if overwrite else self._finished()
            if not (was_finished := bool(record)):
                self._make_room(overwrite)
                with self._writing(check_lock):
                    record = self._publish(*produce(self._parts, check_lock), check_lock)
            # What stays does no harm, and the next run removes it.
            with suppress(OSError):
                remove_folder(self._waiting)
        return record, was_finished

    def _finished(self) -> dict[str, Any]:
        """This job's record, which is empty unless it has ended and its parts are as it left them."""
        with suppress(FileNotFoundError, NotADirectoryError):
            record = read_json(self._path / SUCCESS)
            if record.get("job") == self._ended and record["parts"] == self._sizes():
                return record
        return {}

    def _contents(self) -> Iterator[tuple[str, Path]]:
        """What lies in the folder and its partitions, each with its name from the top. Folders follow their files."""

        def below(folder: Path, prefix: str) -> Iterator[tuple[str, Path]]:
            for path in sorted(folder.iterdir(), key=str):
                if is_partition(path.name) and path.is_dir() and not path.is_symlink():
                    yield from below(path, f"{prefix}{path.name}/")
                    yield f"{prefix}{path.name}/", path
                else:
                    yield prefix + path.name, path

        top: Any = self._path
        if isinstance(top, StorePath):
            (top := top.remembering()).list_all()
        return below(top, "")

    def _is_part(self, name: str) -> bool:
        return bool(_PART.fullmatch(name.rpartition("/")[2])) and name.endswith(self._suffix)

    def _sizes(self) -> dict[str, int]:
        return {name: path.stat().st_size for name, path in self._contents() if self._is_part(name)}

    def _own_contents(self) -> dict[str, Path]:
        """`_contents`, unless a partition is another job's output. With its own lock, that may start at any time."""
        contents = dict(self._contents())
        for name, path in contents.items():
            if "/" in name and (path.name == SUCCESS or path.name.startswith((UNFINISHED, FOLDER_LOCK))):
                raise ValueError(f"{self._path} holds another job's output, in {name.rpartition('/')[0]!r}")
        return contents

    def _make_room(self, overwrite: bool) -> None:
        """Refuse a folder that holds what may not be replaced, and remove other jobs' unfinished parts."""
        contents = self._own_contents()
        for name, path in contents.items():
            is_ours = name.endswith("/") or self._is_part(name) or path.name == self._unreadable_part.name
            if not (is_ours or path.name.startswith((".", "_"))):
                raise ValueError(f"{self._path} holds {name!r}, which is no part of an output: choose an empty folder")
        others = [path for name, path in contents.items() if is_unfinished(name) and name != self._waiting.name]
        self._parts.resumed = (self._waiting / JOB).is_file()
        record, parts = read_json(self._path / SUCCESS), list(filter(self._is_part, contents))
        # This job's own output is mended without being asked.
        is_own = (earlier := record.get("job", {})) == self._ended
        if is_own and not overwrite and (added := [name for name in parts if name not in record["parts"]]):
            raise ValueError(
                f"{self._path} holds {added[0]!r}, which this job did not write: move it, or pass `overwrite=True`"
            )
        if not (overwrite or self._parts.resumed or is_own):
            if started := next(filter(None, (read_json(other / JOB) for other in others)), None):
                raise ValueError(
                    f"cannot resume {self._path}: the {_changed(self._started, started)} changed since it was started. "
                    "Repeat the first command, or pass `overwrite=True` to start again"
                )
            if parts:
                since = f", but the {_changed(self._ended, earlier)} changed since" * bool(earlier)
                raise ValueError(f"{self._path} exists and is finished{since}: pass `overwrite=True` to replace it")
        for other in others:
            remove_folder(other)

    @contextmanager
    def _writing(self, check_lock: Callable[[], None]) -> Iterator[None]:
        """A job that fails with no parts that are worth keeping leaves nothing behind."""
        try:
            for leftover in self._waiting.glob(".*.part"):
                leftover.unlink(missing_ok=True)
            for target in self._path / SUCCESS, self._unreadable_part:
                remove_leftovers(target)
            write_json(self._waiting / JOB, self._started)
            yield
        except BaseException as error:
            is_kept = True
            with suppress(OSError):
                check_lock()
                is_kept = not isinstance(error, InputChangedError) and any(self._waiting.glob("part-*.json"))
                if not is_kept:
                    remove_folder(self._waiting)
            if is_kept and isinstance(error, OSError):
                kind = TemporaryError if is_temporary(error) else OSError
                raise kind(f"{error}. The finished parts are kept, and the same command resumes") from None
            raise

    def _publish(
        self, parts: Mapping[str, Path], record: dict[str, Any], check_lock: Callable[[], None]
    ) -> dict[str, Any]:
        """Replace any earlier output with these parts."""
        waiting = {path.name: path for path in self._waiting.glob("part-*")}
        if not all(part.name in waiting for part in parts.values()):
            raise TemporaryError(f"parts were taken from {self._waiting} while the job ran")
        sizes = {name: waiting[part.name].stat().st_size for name, part in parts.items()}
        old, remote = self._own_contents(), is_remote(self._path)

        def remove(path: Path) -> None:
            check_lock()
            path.unlink(missing_ok=True)

        def place(name: str) -> None:
            check_lock()
            put_in_place(parts[name], self._path / name)

        remove(self._path / SUCCESS)
        with replacing(self._unreadable_part) as temporary:
            temporary.write_text(_WARNING)
        map_requests(remove, [path for name, path in old.items() if self._is_part(name)], remote)
        for name in _emptied([name for name in old if not self._is_part(name)], list(parts)):
            check_lock()
            remove_folder(old[name])
        map_requests(place, parts, remote)
        if wrong := sizes.items() ^ self._sizes().items():
            raise TemporaryError(f"cannot write {self._path}: the store has not kept the change to {min(wrong)[0]!r}")
        remove(self._unreadable_part)
        write_json(self._path / SUCCESS, record := record | {"job": self._ended, "parts": sizes})
        return record


def _emptied(others: list[str], parts: list[str]) -> list[str]:
    """The partition folders among `others` that hold none of its files, and get none of the new `parts`."""
    files = [name for name in (*others, *parts) if not name.endswith("/")]
    used = {name[: at + 1] for name in files for at, char in enumerate(name) if char == "/"}
    return [name for name in others if name.endswith("/") and name not in used]


def _changed(now: dict[str, str], earlier: dict[str, str]) -> str:
    return next((name for name, value in now.items() if earlier.get(name, value) != value), "job")
