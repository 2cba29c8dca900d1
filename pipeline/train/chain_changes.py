"""Changing a running chain to match another's settings, and keeping all that it can of its own."""

from __future__ import annotations

import json
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator

from pipeline.engine.node import set_frozen
from pipeline.pickles import is_built_in
from pipeline.train.runs.saved_chains import GIVEN, entry_of
from pipeline.transforms import Compose, TrainingOnly, Transform, from_config
from pipeline.transforms.base import leaves_of
from pipeline.transforms.saved.values import JsonObject


def change_chain(chain: Compose, config: JsonObject) -> str:
    """Edit ``chain`` to match ``config``, and say how.

    A member stays, with its statistics and its episode state, if ``config`` has its equal at any
    depth. So does one of the library's whose settings can be assigned their new values.
    """
    wanted = from_config(config)
    shown_before = {member: _shown(member) for member in _members(chain)}
    kept = _pairs(list(_members(wanted)), list(shown_before))
    for new, old in kept.items():
        _assign(old, new)
    _take_apart(chain)
    chain[:] = [_built(member, kept) for member in wanted]

    shown_after = {member: _shown(member) for member in _members(chain)}
    gone, added = (
        " and ".join(text for member, text in one.items() if other.get(member) != text)
        for one, other in ((shown_before, shown_after), (shown_after, shown_before))
    )
    if gone and added:
        return f"swapped {gone} for {added}"
    return f"removed {gone}" if gone else f"added {added}" if added else "kept every transform"


def _members(chain: Compose) -> Iterator[Transform]:
    for member in chain:
        yield from _members(member) if isinstance(member, Compose) else [member]


def _take_apart(chain: Compose) -> None:
    for member in chain:
        if isinstance(member, Compose):
            _take_apart(member)
    chain.clear()


def _built(member: Transform, kept: dict[Transform, Transform]) -> Transform:
    if isinstance(member, Compose):
        return Compose(*(_built(each, kept) for each in member))
    return kept[member] if member in kept else member.clone()


def _settings(transform: Transform) -> dict[str, object]:
    """Return what is equal for equal settings, frozen or not, and with 1 written as 1.0 or not."""

    def thawed(entry: JsonObject) -> dict[str, object]:
        return {name: value for name, value in entry.items() if name != "frozen"}

    return json.loads(json.dumps(entry_of(transform)), parse_int=float, object_hook=thawed)


def _pairs(wanted: list[Transform], present: list[Transform]) -> dict[Transform, Transform]:
    """Pair wanted members with present ones that are equal, or else of their type and keys."""
    shelves: dict[Hashable, deque[Transform]] = defaultdict(deque)
    for old in present:
        for label in (_identity(old), *((type(old), key) for key in (None, *old.in_keys))):
            shelves[label].append(old)
    free = set(present)

    def next_on(labels: list[object]) -> Transform | None:
        for label in labels:
            shelf = shelves[label]
            while shelf and shelf[0] not in free:
                shelf.popleft()
            if shelf:
                return shelf[0]
        return None

    pairs = {}
    for new in wanted:
        if (equal := next_on([_identity(new)])) is not None:
            pairs[new] = equal
            free.remove(equal)
    for new in wanted:
        if new in pairs:
            continue
        alike = next_on([(type(new), key) for key in new.in_keys] or [(type(new), None)])
        if alike is not None and _takes_settings_of(alike, new):
            pairs[new] = alike
            free.remove(alike)
    return pairs


def _identity(transform: Transform) -> str:
    return json.dumps(_settings(transform), sort_keys=True)


def _takes_settings_of(old: Transform, new: Transform) -> bool:
    """A user's class may work out more from its arguments than an assignment would change."""
    if not is_built_in(type(new)) or isinstance(new, TrainingOnly):
        return False
    trial = old.clone()
    try:
        _assign(trial, new)
    except (AttributeError, TypeError, ValueError):
        return False
    return _settings(trial) == _settings(new)


def _assign(old: Transform, new: Transform) -> None:
    now, wanted = _settings(old), _settings(new)
    keys = new.declared_keys._asdict()
    for name in now | wanted:
        if now.get(name) != wanted.get(name):
            setattr(old, name, keys[name] if name in keys else getattr(new, name))
    for leaf, model in zip(leaves_of(old), leaves_of(new)):
        set_frozen(leaf, model.frozen)


def _shown(transform: Transform) -> str:
    settings = entry_of(transform)
    name = settings.pop("type")
    if name == GIVEN:
        return str(settings["name"])
    return f"{name}({', '.join(f'{key}={value!r:.60}' for key, value in settings.items())})"
