"""The folders called key=value in which an output keeps its input's partitions."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from jbayes.data.files.paths import DataFile, is_partition, partition_values
from jbayes.decision.scoring import Scorer
from jbayes.jobs.scoring import column_names


def partition_keys(files: Sequence[DataFile], output: Path) -> list[str]:
    """The inputs' keys whose values will stand in the parts' paths, and so need not be written into the parts."""
    keys = list(dict.fromkeys(key for file in files for key in file.partitions))
    if not keys:
        raise ValueError("no input lies in a folder called key=value: leave out `keep_partitions=True`")
    spelled = partition_values(output)
    values = {key: {partition_values(file.path.parent).get(key) for file in files} for key in keys if key in spelled}
    for key, own in values.items():
        if len(own) > 1:
            raise ValueError(f"the inputs have several values of {key!r}, so {output} cannot name one")
    return [key for key in keys if key not in spelled or spelled[key] in values[key]]


def partition_folders(paths: Sequence[Path], output: Path, scorer: Scorer) -> dict[Path, str]:
    """For each input, the folder below the output where its rows go.

    A folder's name is copied as it is spelled. So whatever its value holds, it is one folder and means the same.
    """
    spelled, taken = partition_values(output), {own for name in scorer.outputs for own in column_names(scorer, name)}

    def folder(path: Path) -> str:
        names = {unquote(name.partition("=")[0]): name for name in path.parent.parts if is_partition(name)}
        return "".join(f"{'input_' * (key in taken)}{name}/" for key, name in names.items() if key not in spelled)

    return {path: folder(path) for path in paths}
