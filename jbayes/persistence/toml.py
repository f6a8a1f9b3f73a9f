"""TOML files: models and policies."""

import os
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from jbayes.decision.classifier import Classifier
from jbayes.decision.row_policy import refuse_columns
from jbayes.persistence.description import build_density
from jbayes.support import limits
from jbayes.support.stores import as_path


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class PolicyConfig(Config):
    """The shapes of `priors` and `loss` are the classifier's to check."""

    priors: Any = None
    loss: Any = None
    reject_cost: float | None = None
    actions: list[Any] | None = None

    def options(self) -> dict[str, Any]:
        """The keys that the file sets, as arguments for `Classifier` or `replace`."""
        return {name: getattr(self, name) for name in self.model_fields_set & set(PolicyConfig.model_fields)}


class ModelConfig(PolicyConfig):
    density: dict[str, Any]
    classes: list[Any] | None = None
    features: list[str] | None = None
    calibration: dict[str, Any] | None = None
    outlier_level: float | None = None
    ignored: list[int | str] = []
    missing_shares: list[float] | None = None
    codes: list[int] | None = None

    def build(self) -> Classifier:
        refuse_columns(self.options())
        own = self.model_dump(exclude={"density", *PolicyConfig.model_fields}, exclude_none=True)
        return Classifier(build_density(self.density), **own, **self.options())


Kind = TypeVar("Kind", bound=Config)


def read_toml(path: Path) -> dict[str, Any]:
    limits.TOML_BYTES.check(path.stat().st_size, "it has")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"a TOML file must be saved as UTF-8 ({error})") from None
    except RecursionError:
        raise ValueError("its lists or tables are nested too deeply") from None


def checked(table: Any, schema: type[Kind], *within: str) -> Kind:
    """A table that stands at the key `within`, checked. A mistake is reported with its key."""
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        raise ValueError("; ".join(_explain(problem, within) for problem in error.errors())) from None


def _explain(problem: Any, within: tuple[str, ...]) -> str:
    key = ".".join(map(str, (*within, *problem["loc"])))
    if problem["type"] == "missing":
        return f"the key {key} is missing"
    if problem["type"] == "extra_forbidden":
        return f"the key {key} is unknown"
    return f"{key} is {problem['input']!r}: {problem['msg']}"


def read_model(path: Path) -> Classifier:
    return checked(read_toml(path), ModelConfig).build()


def load_policy(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a TOML file of `priors`, `loss`, `actions` or `reject_cost`.

    A cell of the loss may be `{ column = "amount", times = 0.6, plus = 50 }`. The priors may name a `column`, with
    the priors for each of its `values`.

    Args:
        path: a local path or an object store's address.

    Returns:
        A dict of the keys that the file sets, for the `policy` of `score`, `evaluate` and the like. Those check it
        against the model.

    Raises:
        ValueError: when the file is absent, is not TOML, or has another key.

    Examples:
        >>> import pathlib, tempfile, jbayes as jb
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = (path := pathlib.Path(folder, "policy.toml")).write_text("priors = { good = 0.95, bad = 0.05 }")
        ...     jb.load_policy(path)
        {'priors': {'good': 0.95, 'bad': 0.05}}
    """
    if not (path := as_path(path)).is_file():
        raise ValueError(f"there is no policy file {path}")
    try:
        return checked(read_toml(path), PolicyConfig).options()
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
