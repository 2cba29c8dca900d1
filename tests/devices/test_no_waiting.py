"""On a GPU, a step never makes the host wait, and statistics follow their env there."""

import pytest
import torch

from pipeline import transforms as T
from pipeline.envs import TensorEnv, TransformedEnv
from tests.devices import GPU, not_waiting
from tests.tensor_toys import MODES, Counters, play

pytestmark = pytest.mark.gpu


def robot(device, mode=MODES[0], chain=None):
    chain = chain or T.Compose(T.ActionClip(), T.VecNorm(), T.CatFrames(4, -1), T.RewardNorm())
    return TransformedEnv(TensorEnv(Counters(mode, device=device)), chain)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_does_not_synchronise(mode, compiled):
    env = robot(GPU, mode).compile() if compiled else robot(GPU, mode)
    play(env, 5)
    root, action = env.reset(), env.action_spec.rand()
    with not_waiting():
        for _ in range(10):
            step, root = env.step_and_maybe_reset(root.set("action", action))
    assert step["next", "observation"].isfinite().all()


@pytest.mark.cuda
def test_a_compiled_chain_is_captured():
    from torch._dynamo.utils import counters

    skipped = counters["inductor"]["cudagraph_skips"]
    play(robot(GPU).compile(), 5)
    assert counters["inductor"]["cudagraph_skips"] == skipped


def test_a_seed_repeats_the_random_numbers_of_a_chain_on_the_device():
    def noisy(seed):
        env = robot(GPU, chain=T.AddNoise(std=1.0))
        return env.reset(seed=seed)["observation"]

    assert noisy(0).equal(noisy(0)) and not noisy(0).equal(noisy(1))


@pytest.mark.parametrize("devices", [("cpu", GPU), (GPU, "cpu")])
def test_statistics_load_and_move_across_devices(devices):
    first = robot(devices[0])
    play(first, 5)
    loaded, moved = (
        robot(devices[1]),
        robot(devices[1], chain=first.transform.clone().to(devices[1])),
    )
    loaded.load_state_dict(first.state_dict())
    for env in first, loaded, moved:
        play(env, 5)
        assert env.transform[1].statistics.mean("observation").device == env.device
    torch.testing.assert_close(loaded.state_dict(), moved.state_dict())
    assert loaded.transform[1].statistics.count("observation") == first.transform[
        1
    ].statistics.count("observation")
