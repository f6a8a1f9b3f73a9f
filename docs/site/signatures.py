"""Signatures as users need them: the values of defaults, and only the types that say something."""

import contextlib

import griffe


def _telling(annotation: str | griffe.Expr | None) -> str | griffe.Expr | None:
    return None if "Any" in str(annotation) else annotation


class PlainSignatures(griffe.Extension):
    def on_function(self, *, func: griffe.Function, **_: object) -> None:
        func.returns = _telling(func.returns)
        for parameter in func.parameters:
            parameter.annotation = _telling(parameter.annotation)
            if isinstance(parameter.default, griffe.ExprName) and parameter.default.name.isupper():
                # griffe does not see a constant that is assigned in a tuple.
                with contextlib.suppress(KeyError, griffe.AliasResolutionError):
                    parameter.default = func.module[parameter.default.name].value

    def on_attribute(self, *, attr: griffe.Attribute, **_: object) -> None:
        attr.annotation = _telling(attr.annotation)
