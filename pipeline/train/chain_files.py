"""Reading a chain from a JSON file."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from pipeline.transforms import Compose, from_config
from pipeline.transforms.base import leaves_of
from pipeline.transforms.default_keys import set_takes_all


def read_chain(file: Path) -> Compose:
    return parse_chain(read_chain_bytes(file), str(file))


def read_chain_bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise type(error)(f"Cannot read the chain {file}: {error.strerror}.") from None


def parse_chain(content: bytes, file: str) -> Compose:
    try:
        # Given bytes, json detects UTF-16 and a byte order mark, which Windows tools write.
        chain = from_config(json.loads(content, object_pairs_hook=_unique, parse_constant=_refuse))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"The chain {file} is not valid JSON. {error}.") from None
    except RecursionError:
        raise ValueError(f"The chain {file} is nested too deeply.") from None
    except ValueError as error:
        raise ValueError(f"In the chain {file}: {error}") from error
    for leaf in leaves_of(chain):  # No policy has been trained on an older file's default keys yet.
        set_takes_all(leaf, False)
    return chain


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, object]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"An object has {name!r} twice. Remove one.")
    return dict(pairs)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f'{constant} is not JSON. Write infinity as {{"$float": "inf"}}.')
