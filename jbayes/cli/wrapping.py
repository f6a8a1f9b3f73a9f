"""What is done around every command: option groups, paths on stores, the check of its output, and its device."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from typer import Option

from jbayes.cli.options import OutputFile, Reading
from jbayes.cli.startup import load_library
from jbayes.cli.terminal import say
from jbayes.support.atomic import refuse_existing, refuse_input
from jbayes.support.stores import as_path, ends_in_slash

_PATHS_AS_TEXT: dict[Any, Any] = {
    Path: str,
    Path | None: str | None,
    list[Path]: list[str],
    list[Path] | None: list[str] | None,
}
_Device = Annotated[
    str | None, Option(metavar="NAME", help="cpu, gpu, gpu:1 or gpu:0,2. [default: all GPUs, or else the CPU]")
]


def wrapped(command: Callable[..., None], on_device: bool) -> Callable[..., None]:
    """The function that Typer calls. With `on_device` it takes --device, and says where the command ran.

    A parameter whose type is a dataclass is a group, and becomes an option for each field and for any `more_options()`.
    """
    own = inspect.signature(command).parameters
    groups: Any = {name: each.annotation for name, each in own.items() if dataclasses.is_dataclass(each.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    more = {name: _optional(getattr(group, "more_options", dict)()) for name, group in groups.items()}
    flat: dict[str, inspect.Parameter] = {}
    # The options for reading are rarely needed, so --help lists them after the command's own.
    for name in sorted(own, key=lambda name: issubclass(groups.get(name, object), Reading)):
        flat |= {**fields[name], **more[name]} if name in groups else {name: own[name]}
    flat |= _optional({"device": _Device} if on_device else {})
    paths = {name: text for name, each in flat.items() if (text := _path_as_text(each))}
    writes_file = any(issubclass(group, OutputFile) for group in groups.values())

    @functools.wraps(command)
    def run(**given: Any) -> None:
        if given.get("output") == "-":
            raise ValueError("-o is -, but results are not written to stdout: name a file")
        if writes_file and ends_in_slash(given["output"] or ""):
            raise ValueError(f"-o is the folder {given['output']}, but this command writes one file: name it")
        found = {name: _as_paths(given[name]) for name in paths if given[name] is not None}
        given |= {name: each[0] if isinstance(given[name], str) else each for name, each in found.items()}
        if command.__name__ != "examples":
            load_library(found.get("data", []))
        if writes_file and "output" in found:
            _check_output(given, {name: each for name, each in found.items() if name != "output"})
        for name, group in groups.items():
            given[name] = group(**{key: given.pop(key) for key in fields[name]})
            vars(given[name]).update({key: given.pop(key) for key in more[name]})
        with _on_device(given) if on_device else nullcontext():
            command(**given)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (flat | paths).values()]
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _optional(kinds: dict[str, Any]) -> dict[str, inspect.Parameter]:
    keyword = inspect.Parameter.KEYWORD_ONLY
    return {name: inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in kinds.items()}


def _path_as_text(parameter: inspect.Parameter) -> inspect.Parameter | None:
    """Typer would make a `Path` of a store's address, and so spoil it."""
    kind, *details = get_args(own) if get_origin(own := parameter.annotation) is Annotated else [own]
    if kind not in _PATHS_AS_TEXT or not details:
        return None
    details[0].metavar = details[0].metavar or "FILE"
    default = str(parameter.default) if isinstance(parameter.default, Path) else parameter.default
    return parameter.replace(annotation=Annotated[_PATHS_AS_TEXT[kind], *details], default=default)


def _as_paths(given: str | list[str]) -> list[Path]:
    return list(map(as_path, [given] if isinstance(given, str) else given))


def _check_output(given: dict[str, Any], inputs: dict[str, list[Path]]) -> None:
    """The output may not be any file that the command reads, even one that a folder, a glob or an image leads to."""
    if (output := given["output"]).exists():
        from jbayes.data.raster.formats import data_file, is_image
        from jbayes.data.raster.opening import open_inputs

        refuse_input(output, [path for paths in inputs.values() for path in paths])
        if given.get("groups") and is_image(groups := Path(given["groups"])):
            refuse_input(output, [groups, data_file(groups)])
        columns = {name: given[name] for name in ("label", "weights") if given.get(name) is not None}
        for data in filter(None, (inputs.get("data"), inputs.get("reference"))):
            refuse_input(output, open_inputs({"data": data} | columns | Reading().options()).paths)
    refuse_existing(output, given["overwrite"])


@contextmanager
def _on_device(given: dict[str, Any]) -> Iterator[None]:
    from jbayes.engine.devices import describe_devices, devices, use_device

    device, remote = given.pop("device"), given.get("scheduler") is not None
    if remote and device is not None:
        raise ValueError("Dask workers use their own devices: leave out --device or --scheduler")
    with use_device(devices() if device is None else device):
        yield
        if not given.get("as_json"):
            say(f"Device: {'those of the Dask workers' if remote else describe_devices()}")
