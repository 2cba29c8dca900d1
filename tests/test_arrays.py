"""Each primitive gives on arrays and on tensors what plain NumPy gives, and changes no argument."""

import numpy as np
import pytest
import torch

from pipeline import arrays
from pipeline.errors import NonFiniteError

DTYPES = [np.float16, np.float32, np.float64, np.uint8, np.int64]


def numbers(shape, dtype, seed=0):
    x = np.asarray(np.random.default_rng(seed).integers(0, 100, shape), dtype)
    x.flags.writeable = False
    return x


def check(function, arguments, expected):
    for kind in np.asarray, torch.tensor:
        result = function(*(kind(x) if isinstance(x, np.ndarray) else x for x in arguments))
        assert type(result) is type(kind(expected))
        np.testing.assert_array_equal(np.asarray(result), expected, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [-1, -2, -3])
@pytest.mark.parametrize("batch", [(), (0,), (3, 2)])
@pytest.mark.parametrize("count", [1, 3])
def test_push_frame_drops_the_oldest(dtype, dim, batch, count):
    frames = [numbers((*batch, 4, 3, 2), dtype, seed) for seed in range(count + 1)]
    stack, newest = np.concatenate(frames[:-1], dim), np.asfortranarray(frames[-1])
    check(arrays.push_frame, (stack, newest, dim), np.concatenate(frames[1:], dim))


def test_push_frame_refuses_a_frame_of_another_shape():
    with pytest.raises(ValueError, match="dimension"):
        arrays.push_frame(np.zeros((2, 6)), np.zeros((3, 2)), -1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (1,), (3, 2)])
def test_add_discounted_sums_in_float64(dtype, shape):
    total, x = numbers(shape, np.float64), numbers(shape, dtype, 1)
    check(arrays.add_discounted, (total, 0.5, x), np.asarray(total / 2 + x.astype(np.float64)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "limits"), [((), ()), ((5,), ()), ((5,), (1,)), ((5,), (5,)), ((4, 5), (5,))]
)
def test_between_clamps(dtype, shape, limits):
    x, low = numbers(shape, dtype), np.asarray(numbers(limits, dtype, 1) // 2, dtype)
    high = np.asarray(low + 20, dtype)
    check(arrays.between, (x, low, high), np.asarray(np.clip(x, low, high)))


def test_between_keeps_nan():
    x = np.array([np.nan, -np.inf, np.inf])
    check(arrays.between, (x, np.zeros(3), np.ones(3)), np.array([np.nan, 0, 1]))


def test_where_takes_whole_rows_and_no_nan_from_the_others():
    rows, others = np.array([[True], [False]]), np.full((2, 1, 2), np.nan)
    check(arrays.where, (rows, np.ones((2, 1, 2)), others), np.array([[[1, 1]], [[np.nan] * 2]]))


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_checks_name_the_row_or_the_value(kind):
    with pytest.raises(NonFiniteError) as error:
        arrays.check_finite("x", kind([[0.0], [np.inf]]), 1, "Mend it.")
    assert (error.value.key, error.value.row) == ("x", (1,))
    with pytest.raises(IndexError, match="from 0 to 2, but got 3"):
        arrays.checked_indices(kind([0, 3]), 3, "It")


def test_what_does_not_fit_a_kernel_is_treated_as_torch_treats_it():
    ones, image = np.ones(2, np.float32), numbers((2, 2, 3), np.uint8)
    check(arrays.push_frame, (ones[:0], ones, -1), ones)
    assert arrays.push_frame(np.zeros(2, np.int32), ones[:1] / 2, -1).tolist() == [0, 0.5]
    assert arrays.add_discounted(np.array(1.0), 0.5, np.float32(2)) == 2.5
    assert arrays.zeros_like(ones, ones.dtype).tolist() == [0, 0]
    halves = image.transpose(2, 0, 1).astype(np.float32) / 2
    check(arrays.channels_first, (image, torch.uint8, 2), halves)
    flipped = image.astype(np.float64)[::-1]
    assert arrays.channels_first(flipped, torch.float64).tolist() == (2 * halves[:, ::-1]).tolist()
    with pytest.raises(ValueError, match="unpack"):
        arrays.gray(np.zeros((1, 4, 4), np.uint8))
    resample = arrays.Resampler(np.eye(2), np.eye(2), (0, 1), torch.float32, torch.device("cpu"))
    with pytest.raises(RuntimeError, match="shapes|size"):
        resample(np.zeros((3, 3), np.float32))
