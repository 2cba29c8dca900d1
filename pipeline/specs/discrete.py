"""Specs of choices among a fixed number of options."""

from __future__ import annotations

import operator
from typing import Any

import torch

from pipeline.specs.spec import Device, Shape, TensorSpec, as_size, brief


def _count(n: int) -> int:
    if operator.index(n) < 1:
        raise ValueError(f"n must be at least 1, but got {n}.")
    return int(n)


class _FromZero(TensorSpec):
    def __init__(self, shape: Shape | None, device: Device, dtype: torch.dtype, **more: Any):
        super().__init__(shape, device, dtype, **more)
        if not holds_choices(self, dtype):
            raise ValueError(f"{self} has more choices than its dtype can tell apart.")

    def _highest(self) -> Any:
        raise NotImplementedError

    def _bounds(self) -> tuple[torch.Tensor, torch.Tensor]:
        high = torch.as_tensor(self._highest()).to(self.dtype)
        return torch.zeros_like(high).expand(self.shape), high.expand(self.shape)

    def _allows(self, value: torch.Tensor) -> bool:
        whole = not value.is_floating_point() or torch.equal(value, value.floor())
        return whole and super()._allows(value)


def holds_choices(spec: _FromZero, dtype: torch.dtype) -> bool:
    """Whether ``dtype`` can tell all the choices of ``spec`` apart."""
    if dtype.is_floating_point:
        most = int(2 / torch.finfo(dtype).eps)
    else:
        most = 1 if dtype == torch.bool else torch.iinfo(dtype).max
    highest = spec._highest()
    return highest <= most if isinstance(highest, int) else bool((highest.numpy() <= most).all())


class Categorical(_FromZero):
    """Integers from 0 to ``n - 1``.

    >>> Categorical(3)
    Categorical(n=3, shape=(), dtype=int64)
    """

    n: int

    def __init__(
        self,
        n: int,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.int64,
    ) -> None:
        super().__init__(shape, device, dtype, n=_count(n))

    def _highest(self) -> int:
        return self.n - 1

    def _rand(self, size: torch.Size, generator: torch.Generator | None) -> torch.Tensor:
        return torch.randint(self.n, size, generator=generator)

    def _details(self) -> str:
        return f"n={self.n}, "


class MultiCategorical(_FromZero):
    """Integers from 0 to ``nvec - 1``, with a count for each element.

    >>> MultiCategorical([2, 5])
    MultiCategorical(nvec=[2, 5], shape=(2,), dtype=int64)
    """

    _nvec: torch.Tensor

    def __init__(
        self,
        nvec: object,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.int64,
    ) -> None:
        counts = torch.as_tensor(nvec).to("cpu", torch.int64, copy=True)
        size = counts.shape if shape is None else as_size(shape)
        if (counts < 1).any() or size[max(len(size) - counts.ndim, 0) :] != counts.shape:
            raise ValueError(
                "nvec must hold counts of at least 1, and shape must end in the shape of nvec, "
                f"but got nvec={counts.tolist()} and shape {tuple(size)}."
            )
        super().__init__(size, device, dtype, _nvec=counts)

    @property
    def nvec(self) -> torch.Tensor:
        """The number of choices of each element."""
        return self._nvec.to(self.device, copy=True)

    def _highest(self) -> torch.Tensor:
        return self._nvec - 1

    def _unbatched(self, dims: int) -> MultiCategorical:
        batched = self._nvec.ndim - (self.ndim - dims)
        counts = self._nvec.flatten(0, batched - 1).amax(0) if batched > 0 else self._nvec
        return self._replace(shape=self.shape[dims:], _nvec=counts)

    def _rand(self, size: torch.Size, generator: torch.Generator | None) -> torch.Tensor:
        return torch.randint(2**62, size, generator=generator) % self._nvec

    def _details(self) -> str:
        return f"nvec={brief(self._nvec)}, "


class Binary(_FromZero):
    """Zeros and ones, ``n`` of them in the last dimension.

    >>> Binary(4)
    Binary(shape=(4,), dtype=int8)
    """

    def __init__(
        self,
        n: int | None = None,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.int8,
    ) -> None:
        super().__init__(_ending_in(n, shape), device, dtype)

    @property
    def n(self) -> int:
        """The length of the last dimension."""
        return self.shape[-1] if self.shape else 1

    def _highest(self) -> int:
        return 1

    def _rand(self, size: torch.Size, generator: torch.Generator | None) -> torch.Tensor:
        return torch.randint(2, size, generator=generator)


class OneHot(_FromZero):
    """Exactly one of the ``n`` entries of the last dimension is 1.

    >>> OneHot(3).rand().sum()
    tensor(1)
    """

    n: int

    def __init__(
        self,
        n: int,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.bool,
    ) -> None:
        super().__init__(_ending_in(n, shape), device, dtype, n=_count(n))

    def _highest(self) -> int:
        return 1

    def _rand(self, size: torch.Size, generator: torch.Generator | None) -> torch.Tensor:
        return torch.randint(self.n, (*size[:-1], 1), generator=generator) == torch.arange(self.n)

    def _allows(self, value: torch.Tensor) -> bool:
        return super()._allows(value) and bool((value.sum(-1) == 1).all())

    def _details(self) -> str:
        return f"n={self.n}, "


def _ending_in(n: int | None, shape: Shape | None) -> torch.Size:
    if shape is None:
        if n is None:
            raise TypeError("Give n or shape.")
        return as_size(_count(n))
    size = as_size(shape)
    if n is not None and size[-1:] != (n,):
        raise ValueError(f"shape must end in n={n}, but got {tuple(size)}.")
    return size
