"""Files, folders, globs and Hive data sets, as a list of files with their partition values."""

import fnmatch
import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from jbayes.support.atomic import read_json
from jbayes.support.stores import StorePath, as_path
from jbayes.support.transfers import is_remote, map_requests

# One path or glob, or several.
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# The start of the name of the folder in which a scoring job keeps its parts until it has them all.
UNFINISHED = "_unfinished-"
SUCCESS = "_SUCCESS"

_MARKERS = (SUCCESS, "_metadata", "_common_metadata", "_temporary", "_delta_log")
# Any other file in a folder is read, so that an unusual name cannot lose rows.
_NOT_DATA = re.compile(
    r"readme(\.\w+)?|thumbs\.db|desktop\.ini|~\$.*|.*(~|\.(md|toml|ya?ml|crc|jbayes|bak|orig|old|tmp|swp)|\$folder\$)",
    re.IGNORECASE,
)
# What marks the top folder of a table whose files also hold deleted and replaced rows.
_VERSIONED = {"_delta_log": "a Delta", "metadata/*.metadata.json": "an Iceberg", ".hoodie": "a Hudi"}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class DataFile(NamedTuple):
    path: Path
    # From the folders called key=value on its path.
    partitions: dict[str, pa.Scalar]
    # The file, folder or glob that the user gave.
    given: Path

    def spelled_keys(self) -> list[str]:
        """The keys that the user's own path spells out. They can be asked for, but are no features by default."""
        return list(partition_values(_root(self.given)))


def find_files(data: Paths) -> list[DataFile]:
    """In the order given, and by name within a folder or glob, with part-2 before part-10."""
    given: list[Any] = [data] if isinstance(data, str) or not isinstance(data, Iterable) else list(data)
    if hasattr(data, "columns") or not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise ValueError("the data must be one or more paths of files or folders, or globs")
    given = [path.remembering() if isinstance(path, StorePath) else path for path in map(as_path, given)]
    # A shell that expands folder/* passes what its writer keeps beside the data too.
    markers = [path for path in given if path.name in _MARKERS or is_unfinished(path.name)]
    paths = [path for path in given if path not in markers]
    globbed = {*(marker.parent for marker in markers), *_holders_of_parts(paths)}
    above = {top for path in (*paths, *globbed) for top in _tops(_root(path))}
    map_requests(lambda folder: _check_whole(folder, [*paths, *globbed]), globbed | above, is_remote(*given))
    if not paths:
        raise ValueError(f"{markers[0]} is not data, and no other file is given")
    expanded = map_requests(_expand, paths, is_remote(*paths))
    found = [(file, path) for path, files in zip(paths, expanded, strict=True) for file in files]
    _refuse_versioned({file.resolve().parent for file, _ in found})
    values = [partition_values(file.parent) for file, _ in found]
    texts = {key for own in values for key, value in own.items() if value and not _WHOLE_NUMBER.fullmatch(value)}

    def typed(own: dict[str, str | None]) -> dict[str, pa.Scalar]:
        return {key: pa.scalar(own[key], "string").cast("string" if key in texts else "int64") for key in own}

    return [DataFile(file, typed(own), path) for (file, path), own in zip(found, values, strict=True)]


def _holders_of_parts(paths: Sequence[Path]) -> list[Path]:
    """The folders from which several parts are given, as they are when a shell expands folder/*.parquet."""
    parts = {path for path in paths if path.name.startswith("part-")}
    partitions = {each for parent in {part.parent for part in parts} for each in [parent, *_tops(parent)][:-1]}
    return [folder for folder, count in Counter(each.parent for each in parts | partitions).items() if count > 1]


def _refuse_versioned(folders: set[Path]) -> None:
    def check(question: tuple[Path, str]) -> None:
        folder, marker = question
        # A user's rights may end at the data's own folder.
        with suppress(PermissionError):
            if any(folder.glob(marker)):
                kind = _VERSIONED[marker]
                raise ValueError(f"{folder} is {kind} table, whose files also hold deleted rows: export it as Parquet")

    every = {above for each in folders for above in (each, *each.parents)}
    map_requests(check, itertools.product(every, _VERSIONED), is_remote(*folders))


def is_unfinished(name: str) -> bool:
    return bool(re.fullmatch(UNFINISHED + "[0-9a-f]{16}", name))


def refuse_inside(output: Path, files: Iterable[DataFile], part: str | None) -> None:
    """Raise for an output that would become part of what it is made from. `part` names a file in an output folder."""
    target = output.resolve() / (part or "")
    for given in {file.given for file in files if part or file.given.is_dir()}:
        if _covers(given, target) and not _is_hidden(target, _root(given).resolve()):
            raise ValueError(f"{output} would be read as part of {given} from now on: choose an output elsewhere")


def _covers(given: Path, target: Path) -> bool:
    """Whether a file, folder or glob takes in this resolved path, which need not exist."""
    root = _root(given)
    start = root.resolve().parts
    return target.parts[: len(start)] == start and _leads_to(given.parts[len(root.parts) :], target.parts[len(start) :])


def _leads_to(pattern: Sequence[str], names: Sequence[str]) -> bool:
    """Whether a glob matches this path, or a folder above it."""
    if not pattern or not names:
        return not pattern
    if pattern[0] == "**":
        return any(_leads_to(pattern[1:], names[start:]) for start in range(len(names) + 1))
    return fnmatch.fnmatch(names[0], pattern[0]) and _leads_to(pattern[1:], names[1:])


def _root(path: Path) -> Path:
    """The part of a path before any wildcard."""
    return path if path.exists() else next(each for each in (path, *path.parents) if not glob.has_magic(str(each)))


def _matches(path: Path, root: Path) -> list[Path]:
    if path == root:
        return [root]
    remote = is_remote(path)
    found = root.glob("/".join(path.parts[len(root.parts) :])) if remote else glob.glob(str(path), recursive=True)
    return [match for match in map(as_path, found) if not _is_hidden(match, root)]


def _expand(path: Path) -> list[Path]:
    root = _root(path)
    if root == path and not path.is_dir():
        return [path]
    wanted = _matches(path, root)
    folders: list[Any] = [match for match in wanted if is_remote(match) and match.is_dir()]
    map_requests(StorePath.list_all, folders, remote=bool(folders))
    found = {each: each.is_dir() for match in wanted for each in _walk(match)}
    # A folder that has lost its parts, or has none yet, holds no match of a glob.
    passed = (each for above in path.parents[: len(path.parts) - len(root.parts)] for each in _matches(above, root))
    folders = [*filter(found.get, found), *(each for each in passed if each.is_dir())]
    map_requests(lambda folder: _check_whole(folder, [path]), dict.fromkeys(folders), is_remote(path))
    # A writer with no rows for a part may leave it empty.
    files = [file for file, is_dir in found.items() if not is_dir and (not file.is_file() or file.stat().st_size)]
    if not files:
        raise ValueError(f"{path}: {'the folder holds no data files' if root == path else 'no data file matches it'}")
    # A link such as latest -> day1 leads to the same rows again.
    different: dict[tuple[Path, str], Path] = {}
    for file in sorted(files, key=lambda file: ([_natural(part) for part in file.parts], file.parts)):
        different.setdefault((file.resolve(), repr(partition_values(file.parent))), file)
    return list(different.values())


def _walk(path: Path) -> Iterator[Path]:
    """This file or folder, and all below it."""
    yield path
    for child in path.iterdir() if path.is_dir() else ():
        if not _is_skipped(child):
            yield from _walk(child)


def _tops(folder: Path) -> list[Path]:
    """The folders of which this is a partition, unless it is a finished output itself."""
    inner = is_partition(folder.name) and folder.is_dir() and not (folder / SUCCESS).exists()
    return [folder.parent, *_tops(folder.parent)] if inner else []


def _check_whole(folder: Path, given: Sequence[Path]) -> None:
    """Raise for a job's output that is not finished, or has since lost a part that the `given` paths take in."""
    with suppress(PermissionError):
        if not (success := folder / SUCCESS).is_file():
            if any(is_unfinished(path.name) for path in folder.glob(f"{UNFINISHED}*")):
                raise ValueError(f"{folder} is the output of a job that has not finished: run that command again")
            return
        # Other writers, such as Spark, record no parts.
        if not (success.stat().st_size and isinstance(sizes := read_json(success).get("parts"), dict)):
            return
        if isinstance(folder, StorePath):
            folder.list_all()
        for name, size in sizes.items():
            is_there = (part := folder / name).is_file()
            if not (is_there and part.stat().st_size == size) and any(_covers(own, part.resolve()) for own in given):
                raise ValueError(
                    f"{part} is {'changed' if is_there else 'gone'} since its job wrote it: run that command again, "
                    f"or delete {success} to read the folder as it is"
                )


def _is_skipped(path: Path) -> bool:
    """A partition's value may look like any file's name."""
    name = path.name
    if is_partition(name) and not (name.startswith(".") or path.is_file()):
        return False
    return name.startswith((".", "_")) or bool(_NOT_DATA.fullmatch(name))


def _is_hidden(path: Path, root: Path) -> bool:
    """Whether it, or a folder between it and the root, is skipped."""
    return any(map(_is_skipped, [path, *path.parents][: len(path.parts) - len(root.parts)]))


def _natural(name: str) -> list[str | int]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", name))]


def is_partition(name: str) -> bool:
    return "=" in name[1:]


def partition_values(folder: Path) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in folder.parts if is_partition(part))
    return {unquote(key): None if value in ("", _HIVE_NULL) else unquote(value) for key, value in pairs}
