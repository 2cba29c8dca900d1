"""Keys that name one side of a transition, as in TorchRL, and data that has only one side.

A plain key stands for both the root and "next". Here the other side is made up for the length of
one transform, and taken away again.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.engine.plan import Plan, describe
from pipeline.engine.protocol import Keys, Node
from pipeline.engine.recorded_specs import NOT_OBSERVATIONS
from pipeline.engine.tensor_stage import where
from pipeline.keys import DONE, FLAGS, NEXT, REWARD, Frame, Key, is_under, join, path


def without_next(key: Key) -> Key:
    return join(path(key)[1:]) if key != NEXT and is_under(key, NEXT) else key


def check_no_joined_twins(declared: Keys, bound: Keys) -> None:
    """Raise if a transform was given both sides of an entry, and makes one output of them."""
    ins = declared.in_keys or ()
    has_twins = any(without_next(key) != key and without_next(key) in ins for key in ins)
    is_paired = len(declared.out_keys or ()) == len(ins)
    if has_twins and not is_paired and not {*(bound.out_keys or ())} <= {*(bound.in_keys or ())}:
        raise ValueError(
            f"It sees one side of a transition at a time, so it cannot join {list(ins)}. Use "
            "torch.cat on the data."
        )


def without_twins(keys: Keys, present: Container[Key]) -> Keys:
    """Drop ``("next", key)`` where ``key`` is listed too, and spell the reward as frames do."""
    ins = keys.in_keys or ()
    if all(isinstance(key, str) or key[0] != NEXT or key in present for key in ins):
        return keys
    is_paired = keys.out_keys is not None and len(keys.out_keys) == len(ins)
    pairs = list(zip(ins, keys.out_keys if is_paired and keys.out_keys else ins))
    for index, (key, out) in enumerate(pairs):
        twin = without_next(key), without_next(out)
        if twin in pairs or twin[0] in (REWARD, *FLAGS):
            pairs[index] = twin
    new_ins, new_outs = zip(*dict.fromkeys(pairs))
    return keys._replace(in_keys=new_ins, out_keys=new_outs if is_paired else keys.out_keys)


class _Sides(NamedTuple):
    """The entries of which a transform is to see only the root, or only "next"."""

    root: set[Key]
    following: set[Key]


def _sides(node: Node, leaves: Frame) -> _Sides:
    roots = {key for key in leaves if path(key)[0] not in NOT_OBSERVATIONS}
    later = {without_next(key) for key in leaves if is_under(key, NEXT)}
    has_next, later = bool(later), {k for k in later if path(k)[0] not in NOT_OBSERVATIONS}
    named = without_twins(node.declared_keys, ()).in_keys
    if named is None:
        named = () if roots & later else tuple(roots | later)
    if REWARD in named and REWARD in leaves and (NEXT, REWARD) not in leaves:
        roots, has_next = roots | {REWARD}, True
    plain = {key for key in roots | later if any(is_under(key, each) for each in named)}
    marked = {key for key in later if any(is_under(join(NEXT, key), each) for each in named)}
    return _Sides(plain - later if has_next else set(), (plain - roots) | (marked - plain))


def is_one_sided(chain: Node, leaves: Frame) -> bool:
    return any(any(_sides(node, leaves)) for _, node in chain.leaves())


def run_by_sides(
    chain: Node, leaves: Frame, axis: int | None, run: Callable[[Node, Frame], tuple[Frame, Plan]]
) -> Frame:
    """Return the leaves after ``run`` for each transform in turn. ``axis`` is time, if any."""
    on_both: set[tuple[type, Key]] = set()
    diverged: set[Key] = set()  # Their roots have missed a transform.
    for position, node in chain.leaves():
        name, kind = describe(position, node.transform), type(node.transform)
        sides = _sides(node, leaves)
        for key in (key for key in sides.following if (kind, key) in on_both):
            raise ValueError(
                f"The {name} names {join(NEXT, key)!r}, but an earlier one has {key!r}, which "
                'stands for the root and "next" alike. Remove it.'
            )
        if REWARD in sides.root and node.transform.history != 0:
            raise ValueError(f"The {name} has history, so it needs the reward under {NEXT!r}.")
        whole = _completed(leaves, sides, diverged, axis)
        result, plan = run(node.on_plain_keys() if any(sides) else node, whole)
        written = _written(name, plan, sides)
        leaves = _one_side_again(result, leaves, written)
        diverged |= written.following
        if not any(sides):
            on_both |= {(kind, key) for step in plan.steps for key in step.writes}
    return leaves


def _completed(leaves: Frame, sides: _Sides, diverged: set[Key], axis: int | None) -> Frame:
    whole, ended = dict(leaves), leaves.get((NEXT, DONE), leaves.get(DONE))
    for key in sides.root:
        x = leaves[key]
        whole[join(NEXT, key)] = x if axis is None or key == REWARD else _later(x, ended, axis)
    for key in sides.following:
        x, root = leaves[join(NEXT, key)], leaves.get(key)
        if root is None or key in diverged or (root.shape, root.dtype) != (x.shape, x.dtype):
            whole[key] = x if axis is None else _earlier(x, ended, axis)
    return whole


def _later(x: Tensor, ended: Tensor | None, axis: int) -> Tensor:
    """Return the following step's value, or at an episode's end its own."""
    steps = torch.arange(x.shape[axis], device=x.device)
    return _unless(ended, x, x.index_select(axis, (steps + 1).clamp_max(len(steps) - 1)))


def _earlier(x: Tensor, ended: Tensor | None, axis: int) -> Tensor:
    """Return the step before's value, or at an episode's start its own."""
    before = (torch.arange(x.shape[axis], device=x.device) - 1).clamp_min(0)
    starts = None if ended is None else ended.index_select(axis, before)
    return _unless(starts, x, x.index_select(axis, before))


def _unless(flags: Tensor | None, own: Tensor, others: Tensor) -> Tensor:
    if flags is None:
        return others
    return where(flags, own, others)


def _written(name: str, plan: Plan, read: _Sides) -> _Sides:
    """Return ``read`` together with what has been computed from it."""
    flows = [flow for step in plan.steps for flow in step.flows()]
    root, following = (side | {k for k, sources in flows if side & {*sources}} for side in read)
    if REWARD in read.root and any(key != REWARD and REWARD in sources for key, sources in flows):
        raise ValueError(
            f"The {name} makes an observation of the reward, which must be under {NEXT!r}."
        )
    for key in root & following:
        raise ValueError(
            f'The {name} computes {key!r} from entries at the root alone and under "next" alone.'
        )
    return _Sides(root, following)


def _one_side_again(result: Frame, given: Frame, sides: _Sides) -> Frame:
    if REWARD in sides.root:
        result = result | {REWARD: result[NEXT, REWARD]}
    made_up = {join(NEXT, key) for key in sides.root} | sides.following
    kept = {key: value for key, value in result.items() if key not in made_up}
    return kept | {key: given[key].clone() for key in made_up if key in given}
