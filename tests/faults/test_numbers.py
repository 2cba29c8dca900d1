"""Objectives are right at any scale and in half precision."""

import pytest
import torch
from torch.testing import assert_close

from pipeline.objectives import (
    clipped_surrogate_loss,
    clipped_value_loss,
    explained_variance,
    standardize_advantage,
    surrogate_loss,
    value_loss,
)

TARGETS = torch.tensor([0.0, 1.0, 2.0, 3.0])
MASKS = pytest.mark.parametrize("masked", [False, True])


def all_valid(values, masked):
    return {"valid": torch.ones_like(values, dtype=torch.bool)} if masked else {}


@MASKS
@pytest.mark.parametrize("scale", [1e-30, 1e-4, 1.0, 1e30])
def test_explained_variance_is_the_same_at_any_scale(scale, masked):
    target, valid = TARGETS * scale, all_valid(TARGETS, masked)
    for constant in 0.0, 0.7:
        assert explained_variance(torch.full((4,), constant), target, **valid) == 0
    assert explained_variance(target, target, **valid) == 1
    assert explained_variance(target / 2, target, **valid).item() == pytest.approx(0.75)


@MASKS
def test_constant_targets_keep_their_values(masked):
    target, valid = torch.full((4,), 0.1), all_valid(TARGETS, masked)
    assert explained_variance(target + 1, target, **valid) == 1
    expected = 1 - 1.25 / torch.finfo().eps
    assert explained_variance(TARGETS, target, **valid).item() == pytest.approx(expected)


@MASKS
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.half, 10), (torch.half, 1e4), (torch.bfloat16, 10), (torch.float, 1e30)],
)
def test_advantages_are_standardised_where_their_squares_overflow(dtype, scale, masked):
    values = (torch.randn(4096, generator=torch.Generator().manual_seed(0)) * scale).to(dtype)
    exact = (values.double() - values.double().mean()) / values.double().std()
    assert_close(standardize_advantage(values, **all_valid(values, masked)), exact.to(dtype))


@MASKS
def test_losses_in_half_precision_do_not_overflow_on_the_way(masked):
    zeros = torch.zeros(4096, dtype=torch.half)
    one_far, valid = zeros.index_fill(0, torch.tensor(0), 1024), all_valid(zeros, masked)
    results = [
        value_loss(one_far, zeros, distance="l2", **valid),
        clipped_value_loss(one_far, zeros, zeros, 1.0, distance="l2", **valid)[0],
        surrogate_loss(zeros, zeros - 256, **valid),
        clipped_surrogate_loss(zeros, zeros - 256, **valid)[0],
        256 * explained_variance(one_far, one_far, **valid),
    ]
    assert_close(results, [torch.tensor(256, dtype=torch.half)] * 5)


def test_invalid_entries_reach_no_loss_and_no_gradient():
    values = torch.tensor([0.1, torch.nan, 0.5], requires_grad=True)
    other, valid = torch.tensor([1.0, torch.inf, -2.0]), torch.tensor([True, False, True])
    for loss in surrogate_loss, value_loss, explained_variance:
        assert_close(loss(values, other, valid=valid), loss(values[valid], other[valid]))
    clipped_surrogate_loss(values, other, valid=valid)[0].backward()
    assert values.grad.isfinite().all() and values.grad[1] == 0
