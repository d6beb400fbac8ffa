"""Deciding how each column of a click log is taken, and turning its cells into table keys.

A category has one key. A number lies between two knots, which are quantiles of the training rows, and its row is
interpolated between theirs. So its effect may have any shape, and its scale does not matter. A list's row is pooled
from the rows of its items.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from ..arrays import Array, Floats, Int64s, Keys
from ..reading.cells import GROUP_MARKS, parse_numbers
from ..reading.table_file import Column
from ..task_helpers import log
from .clicks import Feature, Impressions, Terms, keys_of
from .lists import find_separator, split_list

FEW_VALUES = 100
IDENTIFIER_SHARE = 0.95
TEXT_SHARE = 0.1
"""A column is not taken for numbers if more of its distinct values than this are text."""
CODE_HEADING = re.compile(r"(^|[\W_])(id|code|zip|zipcode|postcode|hash)$", re.IGNORECASE)
CODE = re.compile(r"0\d+|\d{16,}")
"""No amount is written with a leading zero, or with more digits than a float holds."""
MAX_KNOTS = 256
STRIDES = (1, 3, 9)
"""Knots also have keys in coarser steps. Those learn the broad shape from few rows, and the finer ones add to it."""
SHORT_LIST = 8
LONG_LIST = 100
MEAN_WEIGHT = 2
SAMPLE_VALUES = 10_000


def choose_feature(name: str, cells: Column, train: Int64s, *, is_wanted: bool) -> Feature | None:
    """Work out what a column holds. Return None, and log why, if there is nothing to learn from it.

    `train` has the training rows. A column that the user wants is never left out.
    """
    distinct = len(set(cells.values))
    few = 0 if CODE_HEADING.search(name) else FEW_VALUES
    is_unique = distinct > max(few, IDENTIFIER_SHARE * len(cells.codes))
    if distinct == 1 and not is_wanted:
        log(f"leaving out {name!r}: it never changes")
        return None
    sample = cells.values[:SAMPLE_VALUES]
    if _are_amounts(name, sample):
        numbers, _ = parse_numbers(cells.values, _decimal_mark(cells.values, "."))
        known = numbers[np.isfinite(numbers)]
        is_whole = bool((known == known.round()).all())
        if is_whole and is_unique and not is_wanted and (np.diff(numbers[cells.codes]) > 0).all():
            log(f"leaving out {name!r}: it counts the rows. If it is an amount, name it in `sampler.dense`.")
            return None
        return number_feature(name, cells, train, may_be_codes=is_whole and not is_unique)
    if _are_lists(sample):
        return list_feature(name, cells)
    if is_unique and not is_wanted:
        log(f"leaving out {name!r}: its values hardly ever repeat. If they are lists, name it in `sampler.lists`.")
        return None
    return Feature(name)


def number_feature(name: str, cells: Column, train: Int64s, *, may_be_codes: bool = False) -> Feature:
    mark = _decimal_mark(cells.values, ".")
    numbers = parse_numbers(cells.values, mark)[0][cells.codes[train]]
    return Feature(name, "numbers or codes" if may_be_codes else "numbers", mark, _knots(numbers))


def list_feature(name: str, cells: Column) -> Feature:
    return Feature(name, "lists", find_separator(cells.values))


def refuse_text(name: str, cells: Column, remedy: str) -> None:
    """Refuse a column of numbers that has text in it."""
    _, is_text = parse_numbers(cells.values, _decimal_mark(cells.values, "."))
    cells.refuse(is_text[cells.codes], lambda text: f"{text!r} in {name!r} is not a number", remedy)


def log_features(features: Sequence[Feature]) -> None:
    """Log how each column is taken."""
    groups: dict[str, list[str]] = {}
    for feature in features:
        kind: str = feature.kind
        if kind == "lists":
            kind = f"lists, split at {feature.mark!r}"
        elif kind == "numbers or codes":
            kind = "numbers, and also as codes, since whole numbers may be either (`sampler.dense` names plain numbers)"
        groups.setdefault(kind, []).append(feature.name)
    for kind, names in groups.items():
        log(f"taken as {kind}: {', '.join(names)}")


def encode(features: Sequence[Feature], columns: Mapping[str, Column], clicked: Floats) -> Impressions:
    """Turn the cells of the features' columns into keys."""
    keys, pooled = [], []
    for position, feature in enumerate(features):
        cells = columns[feature.name]
        if feature.kind == "categories":
            keys.append(keys_of(feature.name, cells.values)[cells.codes])
            continue
        main, term_keys, weights = (_encode_lists if feature.kind == "lists" else _encode_numbers)(feature, cells)
        keys.append(term_keys[main][cells.codes])
        pooled.append(Terms(term_keys, np.full(len(term_keys), position), weights.astype(np.float32)[cells.codes]))
    return Impressions(np.stack(keys, axis=1), clicked, Terms.side_by_side(pooled) if pooled else None)


def _are_amounts(name: str, values: list[str]) -> bool:
    numbers, is_text = parse_numbers(values, _decimal_mark(values, "."))
    known = np.unique(numbers[np.isfinite(numbers)])
    is_whole = (known == known.round()).all()
    if CODE_HEADING.search(name):
        return False
    if is_text.mean() > TEXT_SHARE:
        if not is_whole and is_text.mean() < 0.5 and not _are_lists(values):
            example = values[is_text.argmax()]
            log(f"warning: {name!r} is not taken as numbers, because of text such as {example!r}. Empty those cells.")
        return False
    # Two whole numbers are a flag.
    return not is_whole or (len(known) > 2 and not any(map(CODE.fullmatch, values)))


def _are_lists(values: list[str]) -> bool:
    """Tell lists from text with punctuation: most look like lists, or their items repeat in many combinations."""
    if 2 * sum("|" in value or value.startswith("[") for value in values) > len(values):
        return True
    separator = find_separator(values)
    items = {item for value in values for item in split_list(value, separator)}
    return separator != " " and len(items) < len(set(values)) and any(separator in value for value in values)


def _decimal_mark(values: list[str], usual: str) -> str:
    """Choose the mark with which most values are numbers. If both do as well, as for 1,234, it is the usual one."""
    sample = [value for value in values[:SAMPLE_VALUES] if "," in value or "." in value]
    return min(GROUP_MARKS, key=lambda mark: (parse_numbers(sample, mark)[1].sum(), mark != usual))


def _knots(numbers: Array) -> tuple[float, ...]:
    """Choose quantiles of the numbers. More rows can support more of them."""
    distinct, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    wanted = min(MAX_KNOTS, round(counts.sum() ** (1 / 3)) + 1)
    if len(distinct) > wanted:
        # A very common value, such as 0, must not use up the knots.
        ranks = np.minimum(counts, counts.sum() // wanted).cumsum()
        distinct = np.unique(distinct[np.searchsorted(ranks, np.linspace(0, ranks[-1], wanted))])
    return tuple(distinct.tolist()) or (0.0,)


def _encode_numbers(feature: Feature, cells: Column) -> tuple[Array, Keys, sparse.csr_array]:
    """Return each value's main term, the terms' keys, and the weights of shape (value, term)."""
    mark = _decimal_mark(cells.values, feature.mark)
    numbers, is_text = parse_numbers(cells.values, mark)
    _warn_of_doubts(feature.name, cells, is_text, mark)
    count = len(feature.knots)
    place = np.where(np.isnan(numbers), count, np.interp(numbers, feature.knots, np.arange(count)))
    main = place.round().astype(np.int32)
    names: list[str] = []
    terms, weights = [], []
    for stride in STRIDES:
        steps = -(-(count - 1) // stride)
        below, share = np.divmod(np.where(np.isnan(numbers), steps + 1, place * steps / max(1, count - 1)), 1)
        terms += [len(names) + np.minimum(below.astype(np.int32) + side, steps + 1) for side in (0, 1)]
        weights += [1 - share, share]
        names += [f"\0{stride} {step}" for step in (*range(steps + 1), "missing")]
    if feature.kind == "numbers or codes":
        spelt = zip(cells.values, numbers.tolist(), is_text.tolist(), strict=True)
        codes = [text if is_word else "" if np.isnan(number) else f"{number:.16g}" for text, number, is_word in spelt]
        distinct, main = _number_distinct(codes)
        main += len(names)
        names += distinct
        terms.append(main)
        weights.append(np.ones(len(main)))
    values = np.tile(np.arange(len(numbers), dtype=np.int32), len(terms))
    matrix = sparse.csr_array((np.concatenate(weights), (values, np.concatenate(terms))), (len(numbers), len(names)))
    matrix.eliminate_zeros()
    return main, keys_of(feature.name, names), matrix


def _warn_of_doubts(name: str, cells: Column, is_text: Array, mark: str) -> None:
    if is_text.any():
        count, example = is_text[cells.codes].sum(), cells.values[is_text.argmax()]
        log(f"warning: {name!r} has text, such as {example!r}, in {count:,} rows. They count as having no number.")
    example = next((value for value in cells.values if "," in value), "")
    if example and _decimal_mark(cells.values, ".") != _decimal_mark(cells.values, ","):
        meaning = "a decimal mark" if mark == "," else "a mark between thousands"
        log(f"warning: the comma of {example!r} in {name!r} is read as {meaning}. If it is not, save it without one.")


def _encode_lists(feature: Feature, cells: Column) -> tuple[Array, Keys, sparse.csr_array]:
    """Return each value's main term, the terms' keys, and the weights of shape (value, term)."""
    lists = [split_list(value, feature.mark) for value in cells.values]
    lengths = np.array([len(listed) for listed in lists])
    items, terms = _number_distinct([item for listed in lists for item in listed])
    values = np.arange(len(lists), dtype=np.int32)
    # Items may add up or share their effect, so each has a key for a sum and one for a mean. The sum is damped, or a
    # long list would outweigh the other columns. The length's key learns at once what all items have in common.
    entries = values.repeat(lengths), terms
    blocks = [
        sparse.csr_array((np.minimum(1, np.sqrt(SHORT_LIST / lengths)).repeat(lengths), entries)),
        sparse.csr_array(((MEAN_WEIGHT / lengths).repeat(lengths), entries)),
        sparse.csr_array((np.ones(len(lists)), (values, np.minimum(lengths, LONG_LIST).astype(np.int32)))),
    ]
    names = [*items, *(f"\0mean {item}" for item in items), *(f"\0length {n}" for n in range(blocks[-1].shape[1]))]
    return terms[lengths.cumsum() - lengths], keys_of(feature.name, names), sparse.hstack(blocks, format="csr")


def _number_distinct(texts: list[str]) -> tuple[list[str], Array]:
    """Return the distinct texts, and each text's index among them."""
    indices: dict[str, int] = {}
    numbered = np.fromiter((indices.setdefault(text, len(indices)) for text in texts), np.int32, len(texts))
    return list(indices), numbered
