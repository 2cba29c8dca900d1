import pytest
import torch
from torch.testing import assert_close

from pipeline.objectives import (
    clipped_surrogate_loss,
    clipped_value_loss,
    explained_variance,
    surrogate_loss,
    value_loss,
)


def test_clipping_removes_only_the_gradients_that_push_a_ratio_further_out():
    log_ratio = torch.tensor([2.0, 2.0, 0.5, 0.5, 1.0]).log().requires_grad_()
    loss, fraction = clipped_surrogate_loss(log_ratio, torch.tensor([1.0, -1, 1, -1, 1]), 0.2)
    loss.backward()
    assert loss.item() == pytest.approx(-(1.2 - 2 + 0.5 - 0.8 + 1) / 5, abs=1e-6)
    assert fraction.item() == pytest.approx(0.8)
    assert_close(log_ratio.grad, torch.tensor([0, 2, -0.5, 0, -1]) / 5)


def test_a_clipped_ratio_that_overflows_leaves_the_gradient_finite():
    log_ratio = torch.tensor([200.0], requires_grad=True)
    loss, _ = clipped_surrogate_loss(log_ratio, torch.ones(1))
    loss.backward()
    assert (loss.item(), log_ratio.grad.item()) == pytest.approx((-1.2, 0))


@pytest.mark.parametrize(
    ("distance", "expected"), [("l1", 1.75), ("l2", 4.625), ("smooth_l1", 1.3125)]
)
def test_each_distance_has_its_textbook_value(distance, expected):
    assert value_loss(torch.zeros(2), torch.tensor([0.5, 3]), distance=distance).item() == expected


def test_explained_variance_pools_all_dimensions_and_has_no_gradient():
    target = torch.tensor([[0.0, 2], [4, 6]], requires_grad=True)
    score = explained_variance(torch.tensor([[1.0, 1], [5, 5]], requires_grad=True), target)
    assert score.item() == pytest.approx(1 - 1 / 5)
    assert not score.requires_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_explained_variance_of_constant_targets_divides_by_the_dtype_eps(dtype):
    score = explained_variance(torch.tensor([-1, 1], dtype=dtype), torch.zeros(2, dtype=dtype))
    assert score.item() == 1 - 1 / torch.finfo(dtype).eps


@pytest.mark.parametrize(
    "function",
    [
        surrogate_loss,
        clipped_surrogate_loss,
        value_loss,
        explained_variance,
        lambda a, b: clipped_value_loss(a, a, b, 0.2),
    ],
)
def test_shapes_that_would_broadcast_are_refused(function):
    with pytest.raises(ValueError, match=r"\(4,\), but has \(4, 1\)"):
        function(torch.zeros(4), torch.zeros(4, 1))
