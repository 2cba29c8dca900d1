"""Benchmarks against peers. Run them with `make bench`, or `python -m benchmarks [NAME ...]`."""

import os

# Before NumPy, torch or OpenCV start their thread pools.
for variable in "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS":
    os.environ[variable] = "1"
