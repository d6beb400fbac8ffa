"""Click data as arrays, and the generation of test data."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..arrays import Array, Floats, Int64s, Keys
from ..storage import FolderReader, FolderWriter

KIND = "click log"
SPLITS = ("train", "val", "test")
HELD_OUT_SHARE = 0.1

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
class Impressions:
    """Rows of a click log. Each has one key per column, and says whether there was a click."""

    keys: Keys
    """Of shape (impression, column)."""
    clicked: Floats

    def __len__(self) -> int:
        return len(self.clicked)

    def __getitem__(self, share: slice | Int64s) -> Impressions:
        return Impressions(self.keys[share], self.clicked[share])

    def batches(self, size: int) -> Iterable[Impressions]:
        return (self[start : start + size] for start in range(0, len(self), size))


@dataclass(frozen=True)
class Clicks:
    """A click log, split into training, validation and test rows."""

    columns: list[str]
    train: Impressions
    val: Impressions
    test: Impressions
    identity: str
    """A digest of the contents."""
    best_possible_auc: float | None = None
    """The AUC of the true probabilities on the test rows. It is known only for generated data."""

    @classmethod
    def split(cls, columns: list[str], rows: Impressions, seed: int, truth: Array | None = None) -> Clicks:
        """Split the rows at random, giving each split its share of the clicks, which are rare.

        It needs at least three rows with a click and three without. `truth` holds the true log odds of generated data.
        """
        random = np.random.default_rng(seed)
        shares = []
        for outcome in (0, 1):
            matching = random.permutation(np.flatnonzero(rows.clicked == outcome))
            held_out = max(1, round(HELD_OUT_SHARE * len(matching)))
            shares.append(np.split(matching, [-2 * held_out, -held_out]))
        train, val, test = (np.sort(np.concatenate(share)) for share in zip(*shares, strict=True))
        digest = hashlib.sha256()
        for array in (rows.keys, rows.clicked, val, test):
            digest.update(array.data)
        best = None if truth is None else area_under_curve(rows.clicked[test], truth[test])
        return cls(columns, rows[train], rows[val], rows[test], digest.hexdigest(), best)

    @classmethod
    def load(cls, folder: Path) -> Clicks:
        stored = FolderReader(folder, KIND)
        train, val, test = (Impressions(stored[f"{name}-keys"], stored[f"{name}-clicked"]) for name in SPLITS)
        return cls(train=train, val=val, test=test, **stored.facts)

    def save(self, folder: Path) -> None:
        writer = FolderWriter(folder, KIND)
        for name in SPLITS:
            writer.add(f"{name}-keys", getattr(self, name).keys)
            writer.add(f"{name}-clicked", getattr(self, name).clicked)
        writer.finish(columns=self.columns, identity=self.identity, best_possible_auc=self.best_possible_auc)


def area_under_curve(clicked: Array, scores: Array) -> float:
    """Compute the AUC: the chance that a row with a click scores above a row without. A tie counts half."""
    _, level = np.unique(scores, return_inverse=True)
    hits, misses = np.bincount(level, clicked), np.bincount(level, 1 - clicked)
    return float(hits @ (misses.cumsum() - misses / 2) / (hits.sum() * misses.sum()))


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
    return Clicks.split(list(VOCABULARIES), rows, seed, truth=log_odds)
