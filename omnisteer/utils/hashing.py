"""Digests of JSON data."""

import hashlib
import json
from typing import Any


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
