"""Seeded clicks whose true probabilities are known."""

from __future__ import annotations

import numpy as np

from .clicks import Clicks, Impressions, keys_of

VOCABULARIES = {"user": 2000, "advert": 500, "site": 200, "region": 50, "hour": 24, "topic": 20, "age": 8, "device": 4}
BASE_LOG_ODDS = -1.5
EFFECT = 0.5
TASTES = 2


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
