"""How docstrings and signatures appear in the API reference."""

import contextlib
import re
import textwrap

import griffe

# A capitalised name in backticks, or any name after "as for".
_NAME = re.compile(r"(?<=[Aa]s for )`(\w+)`|`([A-Z]\w+)`")
_RETURNS = re.compile(r"^Returns:\n((?: .*\n?)+)", re.MULTILINE)


def _telling(annotation: str | griffe.Expr | None) -> str | griffe.Expr | None:
    """A type, unless it says nothing to users."""
    return None if re.search("Any|Array|Static|Aside", str(annotation)) else annotation


class Reference(griffe.Extension):
    def on_object(self, *, obj: griffe.Object, **_: object) -> None:
        """Link public names, and give the result as a sentence."""
        if not obj.docstring:
            return
        public = obj.package.members

        def link(found: re.Match[str]) -> str:
            name = found[1] or found[2]
            return f"[`{name}`][jbayes.{name}]" if name in public and public[name].is_alias else found[0]

        text = _NAME.sub(link, obj.docstring.value)
        obj.docstring.value = _RETURNS.sub(lambda found: f"**Returns:** {textwrap.dedent(found[1])}", text)

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        """Show the constructor that a pytree gets from its fields."""
        if cls.docstring and "Args:" in cls.docstring.value and "__init__" not in cls.all_members:
            fields = [each for each in cls.members.values() if each.is_attribute and each.annotation]
            parameters = [griffe.Parameter(each.name, default=each.value) for each in fields]
            cls.set_member(
                "__init__",
                griffe.Function("__init__", parameters=griffe.Parameters(griffe.Parameter("self"), *parameters)),
            )

    def on_function(self, *, func: griffe.Function, **_: object) -> None:
        """Show the values of defaults, in place of the names of constants."""
        for parameter in func.parameters:
            parameter.annotation = _telling(parameter.annotation)
            if isinstance(parameter.default, griffe.ExprName) and parameter.default.name.isupper():
                # griffe does not see a constant that is assigned in a tuple.
                with contextlib.suppress(KeyError, griffe.AliasResolutionError):
                    parameter.default = func.module[parameter.default.name].value

    def on_attribute(self, *, attr: griffe.Attribute, **_: object) -> None:
        attr.annotation = _telling(attr.annotation)
