"""Impressions as arrays: one key per column, and whether there was a click."""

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

VOCABULARIES = {"user": 2000, "advert": 500, "site": 200, "region": 50, "hour": 24, "topic": 20, "age": 8, "device": 4}
BASE_LOG_ODDS = -1.5
EFFECT = 0.5
TASTES = 2


def keys_of(column: str, values: Iterable[str]) -> Keys:
    """A key depends on nothing but the text, so a saved table applies to other files too."""
    heading = column.lower()
    digests = (hashlib.blake2b(f"{heading}\0{value}".encode(), digest_size=8).digest() for value in values)
    return np.frombuffer(b"".join(digests), "<u8")


@dataclass(frozen=True)
class Impressions:
    keys: Keys
    """(impression, column)"""
    clicked: Floats

    def __len__(self) -> int:
        return len(self.clicked)

    def __getitem__(self, share: slice | Int64s) -> Impressions:
        return Impressions(self.keys[share], self.clicked[share])

    def batches(self, size: int) -> Iterable[Impressions]:
        return (self[start : start + size] for start in range(0, len(self), size))


@dataclass(frozen=True)
class Clicks:
    columns: list[str]
    train: Impressions
    val: Impressions
    test: Impressions
    identity: str
    """A digest of the contents."""
    best_possible_auc: float | None = None
    """For generated data: what the true probabilities score on the test rows."""

    @classmethod
    def split(cls, columns: list[str], rows: Impressions, seed: int, truth: Array | None = None) -> Clicks:
        """Clicks are rare, so each split gets its share of them. That takes three, and three rows without."""
        random = np.random.default_rng(seed)
        shares = []
        for outcome in (0, 1):
            alike = random.permutation(np.flatnonzero(rows.clicked == outcome))
            held_out = max(1, round(HELD_OUT_SHARE * len(alike)))
            shares.append(np.split(alike, [-2 * held_out, -held_out]))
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
    """The chance that a click outscores a row without one. A tie counts half."""
    _, level = np.unique(scores, return_inverse=True)
    hits, misses = np.bincount(level, clicked), np.bincount(level, 1 - clicked)
    return float(hits @ (misses.cumsum() - misses / 2) / (hits.sum() * misses.sum()))


def generate_clicks(count: int, seed: int) -> Clicks:
    """Values follow Zipf's law, and each shifts the log odds. Age and topic also interact, which no sum can fit."""
    random = np.random.default_rng([seed, count])
    log_odds = np.full(count, BASE_LOG_ODDS)
    codes, keys = {}, []
    for name, size in VOCABULARIES.items():
        popularity = 1 / np.arange(1, size + 1)
        codes[name] = random.choice(size, count, p=popularity / popularity.sum())
        effects = random.normal(0, EFFECT, size)[codes[name]]
        log_odds += effects - effects.mean()
        keys.append(keys_of(name, map(str, range(size)))[codes[name]])
    likes, offers = (random.normal(size=(VOCABULARIES[name], TASTES))[codes[name]] for name in ("age", "topic"))
    affinity = ((likes - likes.mean(axis=0)) * (offers - offers.mean(axis=0))).sum(axis=1)
    log_odds += affinity / affinity.std()
    clicked = random.logistic(size=count) < log_odds
    rows = Impressions(np.stack(keys, axis=1), clicked.astype(np.float32))
    return Clicks.split(list(VOCABULARIES), rows, seed, truth=log_odds)
