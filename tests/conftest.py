import pytest
import torch
from hypothesis import settings

collect_ignore = ["simulators"]  # They need simulators that only "make test-simulators" installs.

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
