"""Data frames: their columns are matched by name, and their rows must not be in different orders."""

import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hotloop.layers.core.arrays import as_array, is_frame, is_pandas
from hotloop.layers.core.screening import Excerpt, Origin

Names = tuple[Hashable, ...]
KnownColumns = dict[tuple[str, str], Names]  # by the argument, "x" or "y", and the name of the input or output layer
_MOST_SHOWN = 8  # names in a message


def _plain(name: Any) -> Hashable:
    """A column's name as a file can keep it. A date, an interval or another object stands for its text."""
    name = name.item() if isinstance(name, np.generic) else name
    if isinstance(name, tuple | list):
        return tuple(map(_plain, name))
    if name is None or isinstance(name, str | int) or (isinstance(name, float) and math.isfinite(name)):
        return name
    return str(name)


def _listed(names: Iterable[Hashable]) -> str:
    shown = list(itertools.islice(map(repr, names), _MOST_SHOWN + 1))
    return ", ".join(shown[:_MOST_SHOWN] + ["..."] * (len(shown) > _MOST_SHOWN))


def _index(value: Any) -> Any:
    """The labels of the rows of a frame or a series, and otherwise None."""
    return getattr(value, "index", None) if is_pandas(value) else None


def _first_labelled(value: Any) -> Any:
    """The first frame, series or named tuple in a list; or None."""
    if not isinstance(value, list | tuple):
        return None
    kinds = {kind for kind in set(map(type, value)) if hasattr(kind, "to_numpy") or hasattr(kind, "_fields")}
    return next(row for row in value if type(row) in kinds) if kinds else None


def column_names(value: Any) -> Names | None:
    """The names of a frame's columns, or of those of the first frame or frame's row in a list. Other data have none."""
    if isinstance(rows := value, list | tuple) and not is_frame(value := _first_labelled(rows)):
        names = _row_names(value, None)
        labels = [] if names is None else [index for row in rows if (index := _index(row)) is not None]
        windows = any(set(index) != set(labels[0]) for index in labels)  # cut from one series, and so no frame's rows
        return None if windows else names
    if not is_frame(value):
        return None
    labels = value.columns.tolist() if is_pandas(value) else value.columns
    return tuple(labels) if set(map(type, labels)) <= {str, int} else tuple(map(_plain, labels))


def check_distinct(name: str, names: Names) -> Names:
    if len(set(names)) < len(names):
        doubled = [label for label, count in collections.Counter(names).items() if count > 1]
        raise ValueError(f"{name} must have a different name for each column, got {_listed(doubled)} more than once")
    return names


def _order(name: str, given: Names, known: Names) -> list[int]:
    """Where each of the known columns is among the given ones."""
    places, needed = {label: place for place, label in enumerate(check_distinct(name, given))}, set(known)
    missing = [label for label in known if label not in places]
    extra = [label for label in given if label not in needed]
    if missing or extra:
        faults = [f"lacks {_listed(missing)}"] * bool(missing) + [f"also has {_listed(extra)}"] * bool(extra)
        raise ValueError(
            f"{name} must have the columns that the network was fitted on, but it {' and '.join(faults)}. "
            "To go by position, give its to_numpy()"
        )
    return [places[label] for label in known]


def _row_names(row: Any, known: Names | None) -> Names | None:
    """The columns of a frame's row from `iterrows` or `itertuples`; or None if it is no such row, or has no names.

    A series whose index is no text may be the steps of a sequence, or an array that pandas has numbered. In a named
    tuple, a name that is no identifier has been replaced by its place, which then has to do.
    """
    if isinstance(row, tuple) and hasattr(row, "_fields"):
        if known is None:
            return None if any(field.startswith("_") for field in row._fields) else row._fields
        renamed = {f"_{place}": label for place, label in enumerate(known)}
        return tuple(field if field in known else renamed.get(field, field) for field in row._fields)
    if _index(row) is None or is_frame(row):
        return None
    names = tuple(map(_plain, labels := row.index.tolist()))
    named = len(known or names) > 1 and all(isinstance(label, str) for label in labels)
    return names if named or not set(names).isdisjoint(known or ()) else None


def _arranged_row(name: str, row: Any, known: Names | None) -> Any:
    """An example in a list: a frame of steps, or a frame's row."""
    if is_frame(row):
        return arranged(name, row, known).values
    if known is None or (given := _row_names(row, known)) is None or given == known:
        return row
    return as_array(name, row)[_order(name, given, known)]


def arranged(name: str, value: Any, known: Names | None) -> Any:
    """A frame, a series or a list of them as an `Excerpt`, with the `known` columns in their order.

    Where none are known, the examples in a list follow the first that has names. Other data are returned as they are.
    """
    given = column_names(value)
    if _first_labelled(value) is not None:
        known = known or given
        return Excerpt(as_array(name, [_arranged_row(name, row, known) for row in value]), Origin(known))
    if given is not None:
        order = slice(None) if known is None or given == known else _order(name, given, known)
        return Excerpt(as_array(name, value)[:, order], Origin(known or given, _index(value)))
    if _index(value) is None:
        return value
    if known is not None and len(known) == 1 and value.name is not None:
        _order(name, (_plain(value.name),), known)  # a series with a name is a frame of one column
    values = as_array(name, value, "" if value.name is None else f" in the column {value.name!r}")
    return Excerpt(values, Origin(None if value.name is None or values.ndim > 1 else [value.name], value.index))


def arranged_beside(name: str, value: Any, given: Names | None, known: Names | None) -> Any:
    """A mask or weights in the known order of columns, where they go with data whose columns were `given`.

    A frame with the known names goes by them. Any other table with as many columns is in the order of those data.
    """
    names = column_names(value)
    if known is not None and names is not None and set(names) == set(known):
        return arranged(name, value, known)
    if value is not None and given is not None and known is not None and given != known:
        values = as_array(name, value)
        if values.ndim > 1 and values.shape[-1] == len(known):
            return Excerpt(values[..., _order(name, given, known)], Origin(known, _index(value)))
    return arranged(name, value, None)


def check_row_order(arguments: Sequence[tuple[str, Any]]) -> None:
    """Refuse two frames or series with one index in different orders. So too in lists that have one for each sequence.

    Rows are matched by position. Whether the index was meant instead cannot be told: labels that were made from a
    shuffled frame by `pd.Series(array)` are in its order, and have the index that it had before.
    """
    lists = [(name, value) for name, value in arguments if _first_labelled(value) is not None]
    if len(lists) > 1 and any(is_frame(_first_labelled(value)) for _, value in lists):
        for row, examples in enumerate(zip(*(value for _, value in lists), strict=False)):
            check_row_order([(f"{name}[{row}]", each) for (name, _), each in zip(lists, examples, strict=True)])
    indexes = [(name, index) for name, value in arguments if (index := _index(value)) is not None]
    for (first_name, first), (name, index) in itertools.combinations(indexes, 2):
        if len(index) != len(first) or index.nlevels != first.nlevels or index.equals(first):
            continue
        if index.isin(first).all() and first.isin(index).all():
            raise ValueError(
                f"{name} must have its rows in the order of {first_name}, but has the same index in another order. "
                "Select its rows with .loc[] to match them by the index, or give its to_numpy() to go by position"
            )


def described(known: KnownColumns) -> dict[str, dict[str, Names]]:
    """The known columns as plain data for a file."""
    return {argument: {name: names for (of, name), names in known.items() if of == argument} for argument in "xy"}


def restored(saved: Mapping[str, Mapping[str, Sequence[Any]]]) -> KnownColumns:
    """The reverse of `described`."""
    return {
        (argument, name): check_distinct(f"the saved {argument}", tuple(map(_plain, names)))
        for argument, by_name in saved.items()
        for name, names in by_name.items()
    }
