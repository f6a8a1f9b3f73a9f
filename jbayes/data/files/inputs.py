"""A job's data files, and which of their columns it reads."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jbayes.data.columns import number_column
from jbayes.data.files.paths import find_files
from jbayes.data.files.plans import Plan, Roles, with_common_types
from jbayes.data.files.sparse import holds_sparse, sparse_plans
from jbayes.data.files.table import Table, about, names_among
from jbayes.data.formats.records import TextOptions
from jbayes.data.formats.source import is_position_name
from jbayes.data.schema import Schema
from jbayes.data.screening import MOST_SCREENED, point_out_codes, without_identifiers
from jbayes.support.labels import as_list, as_names, listing
from jbayes.support.stores import as_path
from jbayes.support.transfers import is_remote, map_requests

# Called with the rows that are done, and an estimate of all rows.
OnProgress = Callable[[int, int], None]


class Inputs:
    """Takes the arguments of the public functions on files by name. `n_rows` and `n_blank` count what is read."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        if not isinstance(weights := given.get("weights"), str | int | None):
            raise ValueError("weights must be the name or position of a column of the files")
        self.files, self.options = find_files(given["data"]), TextOptions.of(given)
        self.label = [str(given["label"])] if "label" in given else []
        self.weights, self.ignore = as_list(weights), as_list(given["ignore"])
        self.relabel = dict(given.get("relabel") or {})
        self.executor, self.on_progress = given.get("executor"), given.get("on_progress")
        self.paths, self.n_rows, self.n_blank = [file.path for file in self.files], 0, 0
        # Whether the job will wait for an object store.
        self.remote = is_remote(*self.paths, as_path(given.get("output", "")))

    def plans(self, schema: Schema) -> list[Plan]:
        """All files are opened before any work, so that a bad one does not stop a job near its end."""
        features = (schema.features or ()) if schema.levels else names_among(schema.features or ())
        others = [*self.label, *schema.kept, *schema.policy_columns, *self.weights]
        tables = map_requests(lambda file: Table(file, self.options, features, others), self.files, self.remote)
        if holds_sparse(tables):
            return sparse_plans([self._without_features(table, schema) for table in tables], schema, self.ignore)
        _align_positions(tables, [*others, *self.ignore])
        # Only one of the files need have a column that is ignored.
        if lacked := [name for name in self.ignore if not any(table.has(name) for table in tables)]:
            with about(tables[0].path):
                tables[0].positions(lacked)
        plans = self._for_fit(tables, schema) if schema.levels is None else self._for_model(tables, schema)
        return [dataclasses.replace(plan, relabel=self.relabel) for plan in plans]

    def has_text_labels(self, table: Table) -> bool:
        """Whether its labels come as text, whose type is known only when all are read."""
        return table.is_text or bool(self.relabel)

    def column_names(self, lists: Sequence[Sequence[str]]) -> list[list[str]]:
        """Lists of columns, each given by name or by position, under their names in the first file."""
        table = Table(self.files[0], self.options, (), self.label)
        if holds_sparse([table]):
            return list(map(list, lists))
        with about(table.path):
            return [[table.names[at] for at in _listed_features(table, columns)] for columns in lists]

    def _labelled(self, table: Table) -> tuple[int | None, int | None, list[int]]:
        """The positions of the label and the weights, and of all columns that therefore are not features."""
        labels, weights = table.positions(self.label), table.positions(self.weights)
        ignored = table.positions(list(filter(table.has, self.ignore)))
        return next(iter(labels), None), next(iter(weights), None), labels + weights + ignored

    def _without_features(self, table: Table, schema: Schema) -> Plan:
        with about(table.path):
            label_at, weights_at, _ = self._labelled(table)
            roles = Roles({}, label_at, weights_at, *_others(table, schema))
        return Plan(table, roles, schema, relabel=self.relabel)

    def _for_model(self, tables: list[Table], schema: Schema) -> list[Plan]:
        names = schema.feature_names
        categorical = set(itertools.compress(names, schema.levels or ()))
        # The first file with a header says which column is which, for a model that cannot.
        spelled: list[str] = []

        def plan(table: Table) -> Plan:
            with about(table.path):
                label_at, weights_at, taken = self._labelled(table)
                kept_at, policy_at = table.positions(schema.kept), table.positions(schema.policy_columns)
                own = schema.features if table.can_match(schema.features) else None
                if own and is_position_name(own[0]) and {*table.feature_positions(own)} & {*taken, *kept_at}:
                    # The columns have moved, since one with another use is never a feature.
                    own = None
                columns = table.model_features(own, len(names), [*taken, *kept_at, *table.partitions], policy_at)
                _refuse_clash(table, columns, taken)
                if own is None and table.source.named:
                    spelled.extend([] if spelled else [table.names[at] for at in columns])
                    columns = table.feature_positions(spelled)
                roles = Roles(dict(zip(names, columns, strict=True)), label_at, weights_at, *_others(table, schema))
            return Plan(table, roles, schema, categorical)

        plans = list(map(plan, tables))
        _check_headerless(plans)
        return with_common_types(plans)

    def _for_fit(self, tables: list[Table], schema: Schema) -> list[Plan]:
        """The first file with rows settles the features. The others may hold them in any order."""
        first = next((table for table in tables if table.source.n_rows), tables[0])
        with about(first.path):
            columns = first.new_features(schema.features, self._labelled(first)[2] + first.positions(schema.kept))
            kept = _screened(first, columns, schema)
            left_out, columns = [first.names[at] for at in columns if at not in kept], kept
            names = as_names([first.names[at] for at in columns], "the list of feature columns")
            categorical = {first.names[at] for at in _categorical_columns(first, columns, schema.categorical)}

        def plan(table: Table) -> Plan:
            with about(table.path):
                label_at, weights_at, taken = self._labelled(table)
                found = dict(zip(names, table.feature_positions(names), strict=True))
                _refuse_clash(table, found.values(), taken)
                unread = table.remaining([*taken, *found.values(), *table.positions(schema.kept)])
                unread = [at for at in unread if table.names[at] not in left_out]
                if schema.features is None and table.source.n_rows and unread:
                    raise ValueError(
                        f"it has the column {listing([table.names[at] for at in unread])}, which {first.path} lacks: "
                        "add it there, or leave it out with `ignore=`"
                    )
                return Plan(table, Roles(found, label_at, weights_at, *_others(table, schema)), schema, categorical)

        return list(map(plan, tables))


def _others(table: Table, schema: Schema) -> tuple[int | None, dict[str, int], dict[str, int]]:
    """The `key`, `amounts` and `kept` of `Roles`."""
    kept_at, policy_at = table.positions(schema.kept), table.positions(schema.policy_columns)
    kept = dict(zip(as_names([table.names[at] for at in kept_at], "`keep=`"), kept_at, strict=True))
    return policy_at[-1] if schema.key else None, dict(zip(schema.amounts, policy_at, strict=False)), kept


def _screened(table: Table, columns: list[int], schema: Schema) -> list[int]:
    """The columns that stay features."""
    if sum(at not in table.elements for at in columns) > MOST_SCREENED:
        return columns
    samples, listed = table.samples(columns), schema.categorical
    numbers = {
        name: cells
        for name, cells in samples.values()
        if pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)
    }
    if numbers and not schema.screened:
        point_out_codes(np.stack([number_column(cells, name) for name, cells in numbers.items()], 1), list(numbers))
    if schema.features is not None:
        return columns
    asked = [] if isinstance(listed, bool) else _listed_features(table, listed)
    return without_identifiers(columns, {at: sample for at, sample in samples.items() if at not in asked})


def _align_positions(tables: Sequence[Table], wanted: Sequence[str]) -> None:
    """A position means the column that has it in the first file with a header, wherever another has that name."""
    first, *rest = [table for table in tables if table.source.named] or tables[:1]
    names = {text: first.names[first.positions([text])[0]] for text in wanted if first.has(text)}
    for table in rest:
        table.aliases = {text: name for text, name in names.items() if name and table.names.count(name) == 1}


def _refuse_clash(table: Table, features: Iterable[int], taken: Sequence[int]) -> None:
    if clash := [table.names[at] for at in dict.fromkeys(map(table.column_of, features)) if at in taken]:
        raise ValueError(f"column {listing(clash)} cannot be a feature and also a label, weight or ignored")


def _listed_features(table: Table, listed: Iterable[Any]) -> list[int]:
    return table.spread(table.feature_positions(as_list(listed)))


def _categorical_columns(table: Table, columns: list[int], listed: Iterable[Any] | bool) -> list[int]:
    if isinstance(listed, bool):
        return columns if listed else []
    named = _listed_features(table, listed)
    if stray := [table.names[at] for at in named if at not in columns]:
        raise ValueError(f"column {listing(stray)} is said to be categorical, but is not a feature")
    return [at for at in columns if at in named or table.holds_categories(at)]


def _check_headerless(plans: Sequence[Plan]) -> None:
    """A file with no header is read by position, which is wrong if it was cut from one with another order."""
    orders = {plan.table: list(plan.columns.features.values()) for plan in plans if plan.table.source.n_rows}
    bare = [table for table in orders if not table.source.named]
    shuffled = [table for table, order in orders.items() if order != sorted(order)]
    if bare and shuffled and shuffled[0].source.named:
        raise ValueError(
            f"{bare[0].path} has no header, and {shuffled[0].path} holds the features in another order than the "
            "model: give every file a header"
        )
