"""Keys that name one side of a transition, as in TorchRL, and data that has only one side.

A plain key stands for both the root and "next". Here the other side is made up for the length of
one transform, and taken away again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.arrays import where
from pipeline.engine.node import Node, declare_keys, detached, running_leaves
from pipeline.engine.plan import Plan, describe
from pipeline.engine.recorded.specs import NOT_OBSERVATIONS
from pipeline.engine.settings import settings_of
from pipeline.keys import (
    ACTION,
    DONE,
    NEXT,
    REWARD,
    Frame,
    Key,
    as_key,
    is_under,
    join,
    path,
    without_next,
)


class _Sides(NamedTuple):
    """The entries of which a transform is to see only the root, or only "next"."""

    root: set[Key]
    following: set[Key]


def _sides(node: Node, leaves: Frame) -> _Sides:
    roots = {key for key in leaves if path(key)[0] not in NOT_OBSERVATIONS}
    later = {without_next(key) for key in leaves if is_under(key, NEXT)}
    has_next, later = bool(later), {k for k in later if path(k)[0] not in NOT_OBSERVATIONS}
    named = node.declared_keys.with_sides_merged().in_keys
    if named is None:
        named = () if roots & later else tuple(roots | later)
    if REWARD in named and REWARD in leaves and (NEXT, REWARD) not in leaves:
        roots, has_next = roots | {REWARD}, True
    plain = {key for key in roots | later if any(is_under(key, each) for each in named)}
    marked = {key for key in later if any(is_under(join(NEXT, key), each) for each in named)}
    return _Sides(plain - later if has_next else set(), (plain - roots) | (marked - plain))


def is_one_sided(chain: Node, leaves: Frame) -> bool:
    return any(any(_sides(node, leaves)) for _, node in running_leaves(chain))


def run_by_sides(
    chain: Node, leaves: Frame, axis: int | None, run: Callable[[Node, Frame], tuple[Frame, Plan]]
) -> Frame:
    """Return the leaves after ``run`` for each transform in turn. ``axis`` is time, if any."""
    on_both: set[tuple[type, Key]] = set()
    diverged: set[Key] = set()  # Their roots have missed a transform.
    for position, node in running_leaves(chain):
        name, kind = describe(position, node), type(node)
        sides = _sides(node, leaves)
        if key := next((key for key in sides.following if (kind, key) in on_both), None):
            raise ValueError(
                f"The {name} names {join(NEXT, key)!r}, but an earlier one has {key!r}, which "
                'stands for the root and "next" alike. Remove it.'
            )
        if REWARD in sides.root and node.history != 0:
            raise ValueError(f"The {name} has history, so it needs the reward under {NEXT!r}.")
        whole = _completed(leaves, sides, diverged, axis)
        result, plan = run(_on_plain_keys(node) if any(sides) else node, whole)
        written = _written(name, plan, sides)
        leaves = _one_side_again(result, leaves, written)
        diverged |= written.following
        if not any(sides):
            on_both |= {(kind, key) for step in plan.steps for key in step.writes}
    return leaves


def _on_plain_keys(node: Node) -> Node:
    """Return a detached copy whose keys have no "next" in front."""
    copy, declared = detached(node), node.declared_keys.with_sides_merged()
    named = {n: as_key(key) for n, key in settings_of(copy).items() if n.endswith("_key") and key}
    outputs = [*(declared.out_keys or ()), *(key for name, key in named.items() if "out" in name)]
    observed = [key for key in declared.in_keys or () if not is_under(key, ACTION)]
    reads_next = observed and all(without_next(key) != key for key in observed)
    if reads_next and (plain := [key for key in outputs if without_next(key) == key]):
        raise ValueError(f'What is read under "next" stays there, so {plain[0]!r} has to be.')
    for name, key in named.items():
        setattr(copy, name, without_next(key))
    ins, outs = (keys and tuple(map(without_next, keys)) for keys in declared[:2])
    declare_keys(copy, declared._replace(in_keys=ins, out_keys=outs))
    return copy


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
    if key := next(iter(root & following), None):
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
