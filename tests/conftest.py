import gc
import os
import signal

import pytest
import torch
import torch._dynamo
import torch._inductor.config
from hypothesis import settings

from tests import devices

collect_ignore = [
    "simulators",  # They need simulators that only "make test-simulators" installs.
    "devices/stand_in.py",  # Importing it registers a device.
]

# Tracing makes many objects and describes each side effect for a log, and both take time.
gc.set_threshold(100_000)
torch._dynamo.config.side_effect_replay_policy = "silent"
# Trust the C++ compiler with this CPU's vector instructions, as torch is slow to try each set.
torch._inductor.config.cpp.vec_isa_ok = True
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # For the processes that tests start.
# A shell makes a background job, and so all that it starts, ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Each later collection would go through all that has been imported.


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run gpu tests on a stand-in device")


def pytest_configure(config):
    if config.getoption("--stand-in"):
        devices.use_stand_in()


def pytest_runtest_setup(item):
    stands_in = item.config.getoption("--stand-in")
    if item.get_closest_marker("gpu") and not (stands_in or torch.cuda.is_available()):
        pytest.skip("needs a CUDA device, or --stand-in")
    if item.get_closest_marker("cuda") and stands_in:
        pytest.skip("tests CUDA itself")
    if item.get_closest_marker("stand_in") and not stands_in:
        pytest.skip("needs --stand-in")
