"""The device of the tests marked ``gpu``: CUDA, or with ``pytest --stand-in`` a stand-in for it."""

import contextlib
import sys

import pytest
import torch

GPU = "cuda:0"
stand_in = None

# A warning fails the test, but for two that torch gives when it first compiles for CUDA: one of the
# empty graph that holds its memory pool, and its advice to lower the precision of matrix products.
without_warnings = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:The CUDA Graph is empty", "ignore:TensorFloat32 tensor cores"
)


def use_stand_in():
    global GPU, stand_in
    if "pipeline" in sys.modules:  # By the conftest.py of a folder that was named.
        raise pytest.UsageError("With --stand-in, pick these tests by -k and not by their path.")
    import tests.devices.stand_in as stand_in

    GPU = str(stand_in.DEVICE)


def cpu_and_gpu():
    return pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])


@contextlib.contextmanager
def not_waiting():
    """Fail if the host waits for the device meanwhile. The stand-in also fails for an upload."""
    if stand_in is not None:
        stand_in.counts.clear()
        yield
        assert not +stand_in.counts, stand_in.counts
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
