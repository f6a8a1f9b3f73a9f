"""The API reference has every public name, and each docstring has what the reference promises."""

import inspect
import operator
import re

import pytest

import jbayes as jb
from tests.conftest import ROOT

NAMES = [*jb.__all__, *(f"{name}.{each}" for name in ("plot", "sklearn") for each in getattr(jb, name).__all__)]
PAGES = "".join(page.read_text(encoding="utf-8") for page in sorted((ROOT / "docs/reference").glob("*.md")))
# A name, and the indented options under it.
ENTRIES = re.findall(r"^::: jbayes\.(\S+)\n((?: .*\n)*)", PAGES, re.MULTILINE)
MEMBERS = [
    f"{name}.{member}"
    for name, options in ENTRIES
    for listed in re.findall(r" members: \[(.*?)\]", options, re.DOTALL)
    for member in re.findall(r"\w+", listed)
]
# Results whose fields are partly the package's own, and which users do not construct.
RESULTS = [name for name, options in ENTRIES if "merge_init_into_class: false" in options]


def test_the_reference_has_each_public_name_once():
    assert sorted(name for name, _ in ENTRIES) == sorted(NAMES)


def lacks(thing, is_member):
    """What its docstring should have, and does not."""
    text = inspect.getdoc(thing) if is_member else inspect.cleandoc(thing.__doc__ or "")
    if not text:
        return ["a docstring"]
    sections = dict(re.findall(r"^(\w+):\n((?:(?: .*)?\n)+)", text + "\n", re.MULTILINE))
    missing = [] if is_member or ">>>" in sections.get("Examples", "") else ["Examples"]
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return missing
    if thing.__name__ in RESULTS:
        return missing + ["Attributes"] * ("Attributes" not in sections)
    signature, entries = inspect.signature(thing), sections.get("Args", "")
    if inspect.isclass(thing):
        # A result's fields are its parameters, and may be described in its base class.
        entries += "".join(re.findall(r"^Attributes:\n((?: .*\n)+)", bases_text(thing), re.MULTILINE))
    else:
        wanted = ["Returns"] * (signature.return_annotation is not None) + ["Raises"] * (not is_member)
        missing += [section for section in wanted if section not in sections]
    described = {"self", "args", "kwargs", *re.findall(r"^    \**(\w+):", entries, re.MULTILINE)}
    return missing + [name for name in signature.parameters if name not in described and not name.startswith("_")]


def bases_text(kind):
    return "".join(inspect.cleandoc(base.__doc__ or "") + "\n\n" for base in kind.__mro__)


def test_docstrings_have_arguments_result_errors_and_an_example():
    things = {name: operator.attrgetter(name)(jb) for name in (*NAMES, *MEMBERS) if name != "INVALID"}
    assert {name: found for name, thing in things.items() if (found := lacks(thing, name in MEMBERS))} == {}


@pytest.mark.parametrize("part", ["Args", "x", "Returns", "Raises", "Examples"])
def test_a_missing_part_is_found(part):
    def function(x): ...

    text = "Do.\n\nArgs:\n    x: it.\n\nReturns:\n    It.\n\nRaises:\n    ValueError: if.\n\nExamples:\n    >>> 1"
    function.__doc__ = text
    assert lacks(function, False) == []
    function.__doc__ = text.replace(f"{part}:", "Other:")
    assert lacks(function, False) == ["x" if part == "Args" else part]
