"""Transforms that change the shape of an entry."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from pipeline.arrays import permuted
from pipeline.arrays.values import Array
from pipeline.specs import OneHot, TensorSpec
from pipeline.transforms.base import KeyList
from pipeline.transforms.catalogue.entries import rearranged
from pipeline.transforms.settings import check_dim
from pipeline.transforms.tensor import Function, TensorTransform


class _Reshape(TensorTransform):
    """Gives an entry the shape that ``_shape`` returns, with its elements in the same order."""

    arrays = True

    def _shape(self, shape: torch.Size) -> tuple[int, ...]:
        raise NotImplementedError

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        return rearranged(spec, self.function_for(spec))

    def function_for(self, spec: TensorSpec) -> Function:
        return _reshaping(spec.ndim, self._shape(spec.shape))

    def inverse_for(self, spec: TensorSpec) -> Function:
        return _reshaping(len(self._shape(spec.shape)), spec.shape)

    encode_for = function_for

    def policy_spec(self, spec: TensorSpec) -> TensorSpec:
        return _keeping_choices(spec, self.transform_spec(spec))


class FlattenObservation(_Reshape):
    """Merges the dimensions from ``first_dim`` to ``last_dim``; by default all of an entry's.

    By default it takes the one measurement that has enough dimensions.

    >>> from tensordict import TensorDict
    >>> FlattenObservation(-2, -1)(TensorDict(x=torch.ones(5, 2, 3)))["x"].shape
    torch.Size([5, 6])
    """

    takes = "observation with enough dimensions"

    def __init__(
        self,
        first_dim: int | None = None,
        last_dim: int = -1,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.first_dim, self.last_dim = first_dim, last_dim
        self.check_settings()

    def check_settings(self) -> None:
        super().check_settings()
        check_dim("last_dim", self.last_dim)
        if self.first_dim is not None:
            check_dim("first_dim", self.first_dim)
            if self.first_dim > self.last_dim:
                raise ValueError(
                    f"first_dim {self.first_dim} comes after last_dim {self.last_dim}."
                )

    def accepts(self, spec: TensorSpec) -> bool:
        return spec.ndim >= (-self.last_dim - 1 if self.first_dim is None else -self.first_dim)

    def _shape(self, shape: torch.Size) -> tuple[int, ...]:
        start, stop = self.first_dim or 0, len(shape) + self.last_dim + 1
        return (*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


class _OneDim(_Reshape):
    def __init__(
        self,
        dim: int,
        *,
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.dim = dim
        self.check_settings()

    def check_settings(self) -> None:
        super().check_settings()
        check_dim("dim", self.dim)


class UnsqueezeTransform(_OneDim):
    """Adds a dimension of length 1, which ends up at ``dim``.

    By default it takes the one measurement that has enough dimensions.
    """

    takes = "observation with enough dimensions"

    def accepts(self, spec: TensorSpec) -> bool:
        return spec.ndim >= -self.dim - 1

    def _shape(self, shape: torch.Size) -> tuple[int, ...]:
        at = len(shape) + self.dim + 1
        if at < 0:
            raise ValueError(f"Shape {tuple(shape)} has too few dimensions for dim {self.dim}.")
        return (*shape[:at], 1, *shape[at:])


class SqueezeTransform(_OneDim):
    """Removes the dimension ``dim``, which must have length 1.

    By default it takes the one measurement that has length 1 there.
    """

    takes = "observation of length 1 at dim"

    def accepts(self, spec: TensorSpec) -> bool:
        return spec.ndim >= -self.dim and spec.shape[self.dim] == 1

    def _shape(self, shape: torch.Size) -> tuple[int, ...]:
        at = len(shape) + self.dim
        if at < 0 or shape[at] != 1:
            raise ValueError(f"Shape {tuple(shape)} does not have length 1 at dim {self.dim}.")
        return (*shape[:at], *shape[at + 1 :])


class PermuteTransform(TensorTransform):
    """Reorders the last ``len(dims)`` dimensions. ``(-1, -3, -2)`` puts image channels first.

    By default it takes the one measurement that has enough dimensions.
    """

    arrays = True
    takes = "observation with enough dimensions"

    def __init__(
        self,
        dims: Sequence[int],
        in_keys: KeyList = None,
        out_keys: KeyList = None,
        in_keys_inv: KeyList = None,
        out_keys_inv: KeyList = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.dims = tuple(dims)
        self.check_settings()

    def check_settings(self) -> None:
        super().check_settings()
        if not self.dims or sorted(self.dims) != list(range(-len(self.dims), 0)):
            raise ValueError(
                f"dims must be an order of {list(range(-len(self.dims), 0))}, counted from the "
                f"right, but got {self.dims}."
            )

    def accepts(self, spec: TensorSpec) -> bool:
        return spec.ndim >= len(self.dims)

    def transform_tensor(self, x: Array) -> Array:
        return permuted(x, self.dims)

    def inverse_tensor(self, x: Array) -> Array:
        count = len(self.dims)
        return permuted(x, [list(self.dims).index(dim) - count for dim in range(-count, 0)])

    def encode_for(self, spec: TensorSpec) -> Function:
        return self.transform_tensor

    def transform_spec(self, spec: TensorSpec) -> TensorSpec:
        return rearranged(spec, self.transform_tensor)

    def policy_spec(self, spec: TensorSpec) -> TensorSpec:
        return _keeping_choices(spec, self.transform_spec(spec))


def _reshaping(dims: int, shape: Sequence[int]) -> Function:
    return lambda x: x.reshape((*x.shape[: x.ndim - dims], *shape))


def _keeping_choices(old: TensorSpec, new: TensorSpec) -> TensorSpec:
    """Refuse an action spec that would allow what the env's does not, as for a one-hot."""
    if isinstance(old, OneHot):
        raise ValueError("It cannot reshape a one-hot action.")
    return new
