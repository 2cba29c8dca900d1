import pytest

from pipeline.envs import TensorEnv, TransformedEnv
from pipeline.transforms import Compose
from tests.devices import GPU
from tests.tensor_toys import Counters, on_tensors

# By name: the device, and what is done to the env.
EXECUTORS = {
    "host": ("cpu", lambda env: env),
    "tensors": ("cpu", on_tensors),
    "traced": ("cpu", lambda env: env.compile(simulator=True, backend="eager")),
    "gpu": (GPU, lambda env: env),
    "gpu graph": (GPU, lambda env: env.compile()),
    "gpu graph with simulator": (GPU, lambda env: env.compile(simulator=True)),
}


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.gpu] * ("gpu" in name)) for name in EXECUTORS]
)
def make(request):
    """Return a function that puts transforms around ``Counters``, for each way to run them."""
    device, finish = EXECUTORS[request.param]

    def build(*transforms, info_keys=None, **options):
        base = TensorEnv(Counters(device=device, **options), info_keys=info_keys)
        return finish(TransformedEnv(base, Compose(*transforms)))

    return build
