"""Meta tensors hold no values, so whatever runs on them reads nothing on the host."""

import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline import transforms as T
from pipeline.envs import TensorEnv, TransformedEnv, check_env_specs
from pipeline.objectives import GAE, ClipPPOLoss, KLPENPPOLoss, PPOLoss
from pipeline.train import make_actor_critic
from tests.tensor_toys import DISABLED, MODES, Counters, Scripted, play
from tests.transforms.chains import TABLE, Picker, Sampler

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class CpuTensors(TorchDispatchMode):
    """Lists the operations that are given a CPU tensor, which on a GPU would be uploads."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(torch.is_tensor(x) and x.is_cpu for x in tree_leaves((args, kwargs))):
            self.operations.append(function)
        return function(*args, **(kwargs or {}))


def test_the_watch_for_uploads_sees_one():
    with CpuTensors() as seen:
        torch.ones(2).to("meta")
    assert seen.operations


@pytest.mark.parametrize("line", TABLE, ids=lambda line: getattr(line, "__name__", line))
def test_every_transform_steps_without_a_read_or_an_upload(line):
    for mode in MODES:
        base = TensorEnv(Scripted(Sampler(), mode, "meta"))
        transform = Picker(base.specs, 0, mode is DISABLED, "meta").make(line)
        env = TransformedEnv(base, transform)
        check_env_specs(env, steps=1)
        assert play(env, 2)["next", "done"].is_meta
        root = env.rand_action()
        with CpuTensors() as seen:
            env.step_and_maybe_reset(root)
        assert not seen.operations


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [PPOLoss, ClipPPOLoss, KLPENPPOLoss])
def test_advantages_and_losses_run_on_a_rollout(mode, kind):
    chain = T.Compose(T.ActionClip(), T.VecNorm(), T.CatFrames(2, -1), T.RewardNorm())
    env = TransformedEnv(TensorEnv(Counters(mode, device="meta")), chain)
    actor, critic = make_actor_critic(env)
    data = GAE(0.9, 0.9, critic, average_gae=True)(env.rollout(3, actor, break_when_any_done=False))
    loss = kind(actor, critic, normalize_advantage=True, clip_value=0.2)
    for batch in data, data.reshape(-1):
        terms = loss(batch)
        sum(terms[key] for key in loss.out_keys if key.startswith("loss_")).backward()
    assert all(parameter.grad.is_meta for parameter in loss.parameters())


def test_edits_and_resets_of_rows_read_nothing():
    env = TransformedEnv(TensorEnv(Counters(device="meta")), T.Compose(T.VecNorm()).to("meta"))
    step = env.rand_step(env.reset())
    env.transform.extend([T.ObservationNorm(1, 2), T.ActionScaling(), T.CatFrames(3, -1)])
    env.transform.to("meta")
    assert env.reset({"_reset": step["next", "done"]})["observation"].shape == (2, 3)
    assert pickle.loads(pickle.dumps(env)).rand_step()["next", "observation"].is_meta


def test_to_moves_statistics_and_other_casts_leave_them():
    env = TransformedEnv(TensorEnv(Counters()), norm := T.VecNorm())
    play(env, 1)
    state = env.state_dict()
    assert env.transform.half()[0].statistics.mean("observation").tolist() == [1.5]
    assert norm.clone().to("meta").statistics.mean("observation").is_meta
    on_meta = TransformedEnv(TensorEnv(Counters(device="meta")), T.VecNorm())
    play(on_meta, 1)
    on_meta.load_state_dict(state)
    play(on_meta, 1)  # It has nothing to learn from, and loses nothing.
    torch.testing.assert_close(on_meta.state_dict(), state)
