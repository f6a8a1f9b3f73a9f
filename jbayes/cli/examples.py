from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jbayes.cli.terminal import say

_PACKAGE = Path(__file__).parent.parent


def examples(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Where to put them.")] = Path("configs"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the files that you have changed.")] = False,
) -> None:
    """Write the example models and studies that the manual uses.

    Example: jbayes examples
    """
    from jbayes.support.atomic import refuse_existing, replacing

    # A wheel holds them inside the package, and a clone beside it.
    source = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file: name a folder for the examples")
    contents = {folder / path.relative_to(source): path.read_bytes() for path in sorted(source.rglob("*.toml"))}
    stale = [path for path, content in contents.items() if not (path.is_file() and path.read_bytes() == content)]
    # All are checked before any is written.
    for path in stale:
        refuse_existing(path, overwrite)
    for path in stale:
        with replacing(path) as temporary:
            temporary.write_bytes(contents[path])
    for path in contents:
        say(str(path))
