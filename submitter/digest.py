"""Short, stable hashes of plain data."""

import json
from hashlib import sha256

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest(value: object) -> str:
    return sha256(_encode(value).encode()).hexdigest()[:16]
