"""Click data as arrays, and the generation of test data."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from scipy import sparse

from submitter.stage import InputError

from ..arrays import Array, Floats, Int64s, Keys
from ..metrics import area_under_curve
from ..storage import FolderReader, FolderWriter

KIND = "click log"
SPLITS = ("train", "val", "test")
HELD_OUT_SHARE = 0.1
TERM_ARRAYS = ("keys", "columns", "weights", "indices", "offsets")

# The generated data.
VOCABULARIES = {"user": 2000, "advert": 500, "site": 200, "region": 50, "hour": 24, "topic": 20, "age": 8, "device": 4}
BASE_LOG_ODDS = -1.5
EFFECT = 0.5
INTERACTION_FACTORS = 2


def keys_of(column: str, values: Iterable[str]) -> Keys:
    """Hash a column's values to table keys. A key depends only on the text, so a saved table fits other files too."""
    heading = column.lower()
    digests = (hashlib.blake2b(f"{heading}\0{value}".encode(), digest_size=8).digest() for value in values)
    return np.frombuffer(b"".join(digests), "<u8")


@dataclass(frozen=True)
class Feature:
    """A column to learn from, with all that is needed to read it the same way in another file."""

    name: str
    kind: Literal["categories", "numbers", "numbers or codes", "lists"] = "categories"
    mark: str = ""
    """The decimal mark of numbers, or the separator of a list's items."""
    knots: Sequence[float] = ()
    """The numbers that have a key, in rising order."""


@dataclass(frozen=True)
class Terms:
    """The cells of numbers and lists. The row of such a cell is a weighted sum of the rows of several keys."""

    keys: Keys
    columns: Int64s
    """The column that each key belongs to."""
    weights: sparse.csr_array
    """Of shape (impression, key)."""

    def __getitem__(self, share: slice | Int64s) -> Terms:
        return Terms(self.keys, self.columns, self.weights[share])

    @classmethod
    def side_by_side(cls, parts: Sequence[Terms]) -> Terms:
        keys, columns, weights = zip(*((part.keys, part.columns, part.weights) for part in parts), strict=True)
        return cls(np.concatenate(keys), np.concatenate(columns), sparse.hstack(weights, format="csr"))

    def arrays(self) -> dict[str, Array]:
        matrix = self.weights
        return dict(
            zip(TERM_ARRAYS, (self.keys, self.columns, matrix.data, matrix.indices, matrix.indptr), strict=True)
        )


@dataclass(frozen=True)
class Impressions:
    """Rows of a click log. Each has one key per column, and says whether there was a click."""

    keys: Keys
    """Of shape (impression, column). A cell that has `terms` has one of their keys here."""
    clicked: Floats
    """NaN where new data does not say."""
    terms: Terms | None = None

    def __len__(self) -> int:
        return len(self.clicked)

    def __getitem__(self, share: slice | Int64s) -> Impressions:
        return Impressions(self.keys[share], self.clicked[share], self.terms[share] if self.terms else None)

    def batches(self, size: int) -> Iterable[Impressions]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def all_keys(self) -> Keys:
        """Return the keys of all cells, in the order of `keys`, and then those of their terms."""
        if self.terms is None:
            return self.keys.ravel()
        return np.concatenate([self.keys.ravel(), self.terms.keys[self.terms.weights.indices]])

    @classmethod
    def load(cls, stored: FolderReader, name: str) -> Impressions:
        keys, terms = stored[f"{name}-keys"], None
        if name in stored.facts.get("with_terms", ()):
            term_keys, columns, *matrix = (stored[f"{name}-term-{part}"] for part in TERM_ARRAYS)
            terms = Terms(term_keys, columns, sparse.csr_array(tuple(matrix), (len(keys), len(term_keys))))
        return cls(keys, stored[f"{name}-clicked"], terms)

    def save(self, writer: FolderWriter, name: str) -> None:
        writer.add(f"{name}-keys", self.keys)
        writer.add(f"{name}-clicked", self.clicked)
        for part, array in self.terms.arrays().items() if self.terms else ():
            writer.add(f"{name}-term-{part}", array)


@dataclass(frozen=True)
class Source:
    """What a file's columns were called, and its own ids for its rows."""

    header: Sequence[str] = ()
    label: str = ""
    id_column: str = ""
    ids: Array = field(default_factory=lambda: np.empty(0, np.uint8))
    """UTF-8, with a zero byte between two."""

    @staticmethod
    def pack(ids: Iterable[str]) -> Array:
        return np.frombuffer("\0".join(ids).encode(), np.uint8)

    def row_ids(self) -> list[str]:
        return self.ids.tobytes().decode().split("\0")

    @classmethod
    def load(cls, stored: FolderReader) -> Source:
        return cls(**stored.facts["source"], ids=stored["ids"]) if "source" in stored.facts else cls()

    def save(self, writer: FolderWriter) -> dict[str, object]:
        """Store the ids, and return the rest for the manifest."""
        writer.add("ids", self.ids)
        return {"header": self.header, "label": self.label, "id_column": self.id_column}


@dataclass(frozen=True)
class Clicks:
    """A click log, split into training, validation and test rows."""

    features: Sequence[Feature]
    train: Impressions
    val: Impressions
    test: Impressions
    identity: str
    """A digest of the contents."""
    best_possible_auc: float | None = None
    """The AUC of the true probabilities on the test rows. It is known only for generated data."""
    splits: Array | None = None
    """For each row of the file, its index in `SPLITS`. The first version did not store them."""
    source: Source = field(default_factory=Source)

    @property
    def columns(self) -> list[str]:
        return [feature.name for feature in self.features]

    @classmethod
    def split(cls, features: Sequence[Feature], rows: Impressions, splits: Array, source: Source) -> Clicks:
        """Divide the rows as `choose_splits` has decided."""
        train, val, test = (np.flatnonzero(splits == index) for index in range(len(SPLITS)))
        digest = hashlib.sha256()
        arrays: list[Array] = [
            rows.keys,
            rows.clicked,
            val,
            test,
            *(rows.terms.arrays().values() if rows.terms else ()),
        ]
        for array in arrays:
            digest.update(array.data)
        return cls(features, rows[train], rows[val], rows[test], digest.hexdigest(), splits=splits, source=source)

    @classmethod
    def load(cls, folder: Path) -> Clicks:
        stored = FolderReader(folder, KIND)
        facts = stored.facts
        if "like" in facts:
            remedy = "Name the folder of a node that was prepared without `like`."
            raise InputError("these rows were prepared for predictions, not for training", remedy, file=folder)
        train, val, test = (Impressions.load(stored, name) for name in SPLITS)
        is_first_version = "features" not in facts
        features = (
            list(map(Feature, facts["columns"])) if is_first_version else [Feature(**f) for f in facts["features"]]
        )
        splits = None if is_first_version else stored["splits"]
        return cls(
            features, train, val, test, facts["identity"], facts["best_possible_auc"], splits, Source.load(stored)
        )

    def save(self, folder: Path) -> None:
        assert self.splits is not None
        writer = FolderWriter(folder, KIND)
        for name in SPLITS:
            getattr(self, name).save(writer, name)
        writer.add("splits", self.splits)
        writer.finish(
            columns=self.columns,
            identity=self.identity,
            best_possible_auc=self.best_possible_auc,
            features=list(map(asdict, self.features)),
            with_terms=SPLITS if self.train.terms else (),
            source=self.source.save(writer),
        )


@dataclass(frozen=True)
class NewClicks:
    """Rows to predict, in their file's order."""

    like: Path
    """The folder of the click log whose features they have."""
    rows: Impressions
    source: Source

    @classmethod
    def load(cls, folder: Path) -> NewClicks | None:
        """Load the rows, or return None if the folder holds a click log for training."""
        stored = FolderReader(folder, KIND)
        if "like" not in stored.facts:
            return None
        return cls(folder / stored.facts["like"], Impressions.load(stored, "new"), Source.load(stored))

    def save(self, folder: Path) -> None:
        writer = FolderWriter(folder, KIND)
        self.rows.save(writer, "new")
        like = os.path.relpath(self.like.resolve(), folder.resolve())  # so that the work folder may move
        writer.finish(like=like, with_terms=["new"] if self.rows.terms else [], source=self.source.save(writer))


def choose_splits(clicked: Floats, seed: int) -> Array:
    """Give each row an index in `SPLITS` at random. Each split gets its share of the clicks, which are rare.

    It needs at least three rows with a click and three without.
    """
    random = np.random.default_rng(seed)
    splits = np.empty(len(clicked), np.uint8)
    for outcome in (0, 1):
        matching = random.permutation(np.flatnonzero(clicked == outcome))
        held_out = max(1, round(HELD_OUT_SHARE * len(matching)))
        for index, share in enumerate(np.split(matching, [-2 * held_out, -held_out])):
            splits[share] = index
    return splits


def generate_clicks(count: int, seed: int) -> Clicks:
    """Generate clicks whose true probabilities are known.

    Values follow Zipf's law, and each shifts the log odds. Age and topic also interact, which a linear model cannot
    fit.
    """
    random = np.random.default_rng([seed, count])
    log_odds = np.full(count, BASE_LOG_ODDS)
    codes, keys = {}, []
    for name, size in VOCABULARIES.items():
        popularity = 1 / np.arange(1, size + 1)
        codes[name] = random.choice(size, count, p=popularity / popularity.sum())
        effects = random.normal(0, EFFECT, size)[codes[name]]
        log_odds += effects - effects.mean()
        keys.append(keys_of(name, map(str, range(size)))[codes[name]])
    age_factors, topic_factors = (
        random.normal(size=(VOCABULARIES[name], INTERACTION_FACTORS))[codes[name]] for name in ("age", "topic")
    )
    affinity = ((age_factors - age_factors.mean(axis=0)) * (topic_factors - topic_factors.mean(axis=0))).sum(axis=1)
    log_odds += affinity / affinity.std()
    clicked = random.logistic(size=count) < log_odds
    rows = Impressions(np.stack(keys, axis=1), clicked.astype(np.float32))
    splits = choose_splits(rows.clicked, seed)
    clicks = Clicks.split(list(map(Feature, VOCABULARIES)), rows, splits, Source())
    best = area_under_curve(clicks.test.clicked, log_odds[splits == SPLITS.index("test")])
    return replace(clicks, best_possible_auc=best)
