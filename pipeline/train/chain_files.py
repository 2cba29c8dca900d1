"""Reading a chain from a JSON file, and changing a running chain to match one."""

from __future__ import annotations

import json
from collections import Counter, defaultdict, deque
from pathlib import Path
from typing import Any, NoReturn

from pipeline.train.runs.saved_chains import GIVEN, entry_of
from pipeline.transforms import Compose, Transform, from_config


def read_chain(file: Path) -> Compose:
    try:
        # Given bytes, json detects UTF-16 and a byte order mark, which Windows tools write.
        config = json.loads(file.read_bytes(), object_pairs_hook=_unique, parse_constant=_refuse)
        return from_config(config)
    except OSError as error:
        raise type(error)(f"Cannot read the chain {file}: {error.strerror}.") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"The chain {file} is not valid JSON. {error}.") from None
    except RecursionError:
        raise ValueError(f"The chain {file} is nested too deeply.") from None
    except ValueError as error:
        raise ValueError(f"In {file}: {error}") from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"An object has {name!r} twice. Remove one.")
    return dict(pairs)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f'{constant} is not JSON. Write infinity as {{"$float": "inf"}}.')


def change_chain(chain: Compose, config: dict[str, Any]) -> str:
    """Edit ``chain`` to match ``config``, keeping each member that stays the same. Say how."""
    unused: dict[str, deque[Transform]] = defaultdict(deque)
    for member in chain:
        unused[_identity(member)].append(member)
    members, added = [], []
    for wanted in from_config(config):
        equals = unused[_identity(wanted)]
        if not equals:
            added.append(wanted.clone())
        members.append(equals.popleft() if equals else added[-1])
    kept = set(members)
    old = [member for member in chain if member not in kept]
    chain[:] = members
    gone, new = (" and ".join(map(_shown, group)) for group in (old, added))
    if gone and new:
        return f"swapped {gone} for {new}"
    return f"removed {gone}" if gone else f"added {new}" if new else "kept every transform"


def _identity(transform: Transform) -> str:
    """Return text that is equal for equal settings, whether a number is written as 1 or as 1.0."""
    return json.dumps(json.loads(json.dumps(entry_of(transform)), parse_int=float), sort_keys=True)


def _shown(transform: Transform) -> str:
    settings = entry_of(transform)
    name = settings.pop("type")
    if name == GIVEN:
        return str(settings["name"])
    return f"{name}({', '.join(f'{key}={value!r:.60}' for key, value in settings.items())})"
