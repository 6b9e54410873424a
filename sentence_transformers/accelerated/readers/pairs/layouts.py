"""Looking into a shard of pairs, to find which column holds what."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import product

from ..formats.source import Seen
from ..options import ReadOptions
from ..shards import Shard
from ..tables import TableReader, as_list, refuse
from .cells import as_label, label_values
from .columns import (
    LABELS,
    POSITIVES,
    POSSIBLE_LABELS,
    QUERIES,
    Layout,
    NamedColumns,
    find,
    query_and_positive,
    recognise,
    usual_negatives,
)


def layout_of(shard: Shard, options: ReadOptions, named: NamedColumns) -> Layout | None:
    """Return a shard's columns, or None if it is empty."""
    if shard.format == "lines":
        raise ValueError(f"{shard.name} is read as lines, which hold no pairs. Set `format` to csv, tsv or jsonl.")
    is_table = shard.format in ("csv", "tsv")
    has_header = options.header or not is_table or _begins_with_names(shard, options, named)
    options = replace(options, header=has_header)
    names = (
        _header(shard, options, named)
        if is_table and has_header
        else TableReader((), options=options).column_names(shard)
    )
    found = query_and_positive(names, named, by_place=True) if not has_header else _find(shard, names, named)
    if found is None:
        if not names:
            next(
                TableReader((), options=options).batches(shard, refuse), None
            )  # which names the fault, if there is one
            return None
        raise ValueError(_no_columns(shard, names, named, is_table and has_header))
    if shard.format not in ("csv", "tsv", "parquet", "dataset"):  # any JSON record may bring a new key
        seen = Seen()
        for _ in TableReader(found, options=options).batches(shard, refuse, seen):
            pass
        names = list(seen.columns)
    layout = Layout(*found, header=has_header)
    # JSON records may spell a key in several ways, which are read as one column.
    rest = [name for name in names if name and find(name, found) is None]
    rest = list({name.strip().casefold(): name for name in reversed(rest)}.values())[::-1]
    label = _label(shard, options, named, layout, [name for name in rest if not find(name, named.negative_names)])
    rest = [name for name in rest if name != label]
    if named.negatives is not None:
        negatives = list(filter(None, (find(name, rest) for name in named.negative_names)))
    elif has_header:
        negatives = usual_negatives(rest)
    else:
        negatives = [name for name in rest if int(name) > max(map(int, found))]
    others = tuple(name for name in rest if name not in negatives)
    return replace(layout, negatives=tuple(negatives), label=label, others=others)


def _begins_with_names(shard: Shard, options: ReadOptions, named: NamedColumns) -> bool:
    """One flag serves the pairs and the corpus, of which only one may lack its header."""
    if any(name and name.isdecimal() for name in (named.query, named.positive)):
        return False
    try:
        return (
            _find(shard, TableReader((), options=replace(options, header=True)).column_names(shard), named) is not None
        )
    except ValueError:
        return False


def _find(shard: Shard, names: list[str], named: NamedColumns) -> tuple[str, str] | None:
    return query_and_positive(names, named, by_place=shard.is_dataset and len(names) == 2)


def _header(shard: Shard, options: ReadOptions, named: NamedColumns) -> list[str]:
    """Return the names in a table's header. Below a title, the reader knows the header only by the names in it."""
    queries = [named.query] if named.query else QUERIES
    positives = [named.positive] if named.positive else POSITIVES
    for wanted in ((), *product(queries, positives)):
        with suppress(ValueError):
            names = TableReader(wanted, options=options).column_names(shard)
            if _find(shard, names, named):
                return names
    return TableReader((), options=options).column_names(shard)


def _no_columns(shard: Shard, names: list[str], named: NamedColumns, may_lack_header: bool) -> str:
    missing = [name for name in (named.query, named.positive) if name and find(name, names) is None]
    message = f"{shard.name} has the columns {names!r:.200}"
    message += f", and no column {missing[0]!r}." if missing else "."
    message += (
        " Pairs need a column query or anchor or question, and a column positive or answer or pos. Others can be named "
        "with --query and --positive (query_column=, positive_column=)."
    )
    if may_lack_header:
        message += " If the first line is a pair, pass --no-header (header=False)."
    return message


def _label(shard: Shard, options: ReadOptions, named: NamedColumns, layout: Layout, names: list[str]) -> str | None:
    if named.label == "":
        return None
    if named.label is not None:
        label = find(named.label, names)
        if label is None:
            raise ValueError(f"{shard.name} has no column {named.label!r} of labels. Its others are {names!r:.200}.")
        return label
    if not layout.header:
        is_binary = (name for name in reversed(names) if _labels_in(shard, options, layout, name))
        return next(is_binary, None)
    possible = filter(None, (find(name, names) for name in POSSIBLE_LABELS))
    both = (name for name in possible if len(_labels_in(shard, options, layout, name)) == 2)
    return recognise(LABELS, names) or next(both, None)


def _labels_in(shard: Shard, options: ReadOptions, layout: Layout, column: str) -> set[bool | None]:
    """Return the labels that a column has, or none if it has other values too."""
    found: set[bool | None] = set()
    for batch in TableReader([layout.query, layout.positive], optional=[column], options=options).batches(
        shard, refuse
    ):
        with suppress(ValueError):  # a text that looks like a list
            found.update(as_label(value) for cell in as_list(batch.columns[2]) for value in label_values(cell))
            if None not in found:
                continue
        return set()
    return found
