"""Which faults are worth retrying."""

import errno

_PASSING = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOMEM}


class TemporaryError(OSError):
    """A fault that is not in the job itself, so that the same call may succeed later.

    It is an `OSError`, raised when another job holds the output, a store or a cluster does not answer, a disk is full,
    or an input changes while it is scored. The command line then exits with status 75.

    Examples:
        >>> import tempfile, pathlib, jbayes as jb
        >>> fish = jb.Classifier(jb.Gaussian([[4.0], [7.0]], [[1.0]]), features=["light"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     data = pathlib.Path(folder, "new.csv")
        ...     _ = data.write_text("light\\n3.1\\n")
        ...     try:
        ...         jb.score_files(fish, data, f"{folder}/out.csv", on_progress=lambda *_: data.write_text("light"))
        ...     except jb.TemporaryError as error:
        ...         print(str(error).removeprefix(f"{folder}/"))
        new.csv changed while it was read: score it again when it is whole
    """


class InputChangedError(TemporaryError):
    """An input changed while it was read, so the next try cannot use the parts that were made of it."""


def is_temporary(error: BaseException) -> bool:
    return isinstance(error, TemporaryError) or (isinstance(error, OSError) and error.errno in _PASSING)


def busy(output: object, holder: str) -> TemporaryError:
    return TemporaryError(
        f"another job is writing {output}{f' ({holder})' * bool(holder)}: try again when it has ended"
    )
