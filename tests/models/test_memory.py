import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch.autograd import forward_ad
from torch.distributions import Categorical

import pipeline.transforms as T
from pipeline.envs import GymEnv, SerialEnv, TransformedEnv
from pipeline.models import GRUModule, LSTMModule, carry_memory, make_actor_critic
from pipeline.objectives import GAE, ClipPPOLoss
from pipeline.specs import Unbounded
from tests.toys import Opaque, Sampling
from tests.train.worlds import register, train

KINDS = pytest.mark.parametrize("kind", [GRUModule, LSTMModule])


def random_ends():
    return Sampling(gym.spaces.Box(-1, 1, (3,)), end_probability=0.3)


def batch(*chain):
    torch.manual_seed(0)
    env = TransformedEnv(SerialEnv(3, random_ends), T.Compose(*chain))
    env.set_seed(0)
    return env


def collect(env, *networks, steps=12):
    """Return a rollout that starts in mid-episode."""

    def policy(root):
        for network in networks:
            root = network(root)
        return env.rand_action(root)

    env.rollout(2, policy, break_when_any_done=False)
    return env.rollout(steps, policy, break_when_any_done=False, auto_reset=False)


def by_hand(module, data, inputs):
    """Run torch's own cell over one row at a time."""
    outputs = []
    for row, sequence in zip(data, inputs):
        state = row["recurrent_state"][0]
        for x, is_first in zip(sequence, row["is_init"]):
            state = torch.zeros_like(state) if is_first else state
            if isinstance(module, LSTMModule):
                state = torch.cat(module.cell(x, state.chunk(2)))
            else:
                state = module.cell(x, state)
            outputs.append(state[: module.hidden_size])
    return torch.stack(outputs).unflatten(0, data.shape)


@KINDS
@pytest.mark.parametrize("can_look", [True, False])
def test_outputs_and_gradients_over_time_equal_torchs_cell(kind, can_look, monkeypatch):
    env, module = batch(), kind(3, 5)
    carry_memory(env, module)
    data = collect(env, module)
    assert data["is_init"][:, 1:].any() and data["recurrent_state"][:, 0].any()
    monkeypatch.setattr("pipeline.models.recurrent.can_read_freely", lambda tensor: can_look)
    inputs, weights = data["observation"].clone().requires_grad_(), torch.randn(3, 12, 5)
    ours = module(data.copy().set("observation", inputs))["features"]
    expected = by_hand(module, data, inputs)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(data["features"], expected)
    leaves = [inputs, *module.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, weights) for y in (ours, expected)))


@KINDS
@pytest.mark.parametrize("case", ["zeros", "stored states", "saturated", "NaN", "float64"])
def test_the_quick_loop_gives_what_single_steps_give(kind, case, monkeypatch):
    torch.manual_seed(0)
    dtype = torch.float64 if case == "float64" else torch.float32
    module, firsts = kind(3, 19).to(dtype), torch.rand(4, 9, 1) < 0.4
    inputs = torch.randn(4, 9, 3, dtype=dtype) * (1000 if case == "saturated" else 1)
    stored = torch.randn(4, 9, 19 * (1 + (kind is LSTMModule)), dtype=dtype)
    leaves = [inputs.requires_grad_(), *module.parameters()]
    if case == "stored states":
        leaves.append(stored.requires_grad_())
    else:
        stored[firsts[..., 0]] = 0
    if case == "NaN":
        inputs.data[0, 2], firsts[0, 4], stored[0, 4] = torch.nan, True, 0
    data = {"observation": inputs, "recurrent_state": stored, "is_init": firsts}

    def results():
        outputs = module(TensorDict(data, [4, 9], names=[None, "time"]))["features"]
        return outputs, *torch.autograd.grad(outputs.sin().sum(), leaves)

    quick = results()
    monkeypatch.setattr("pipeline.models.recurrent.can_read_freely", lambda tensor: False)
    assert quick[0][:, 4:].isfinite().all()
    for actual, expected in zip(quick[: 1 if case == "NaN" else None], results()):
        size = expected.nan_to_num().abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * size, equal_nan=True)


@KINDS
def test_higher_and_forward_derivatives_over_time_equal_those_of_torchs_cell(kind):
    env, module = batch(), kind(3, 5)
    carry_memory(env, module)
    data = collect(env, module)

    def derivatives(features):
        x = data["observation"].clone().requires_grad_()
        leaves = [x, *module.parameters()]
        first = torch.autograd.grad(features(x).square().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(each.square().mean() for each in first), leaves)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(features(forward_ad.make_dual(x, x.sin()))).tangent
        return first, second, tangent, torch.func.grad(lambda x: features(x).sum())(x)

    ours = derivatives(lambda x: module(data.copy().set("observation", x))["features"])
    expected = derivatives(lambda x: by_hand(module, data, x))
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)


@KINDS
def test_memory_outlives_an_edit_of_the_chain(kind):
    env, module = batch(T.RewardScaling(0, 2)), kind(3, 5)
    carry_memory(env, module)
    last = collect(env, module)[:, -1]["next"]
    env.transform[:] = [T.RewardClipping(-1, 1)]
    first = env.rollout(1, break_when_any_done=False, auto_reset=False)[:, 0]
    expected = last["recurrent_state"] * ~last["done"]
    assert expected.any() and first["recurrent_state"].equal(expected)


def test_misuse_of_memory_is_explained():
    env, module = batch(), GRUModule(3, 5)
    with pytest.raises(KeyError, match="carry_memory"):
        env.rollout(2, module)
    with pytest.raises(ValueError, match="state_key of its own"):
        carry_memory(env, module, GRUModule(3, 5))
    with pytest.raises(TypeError, match="TransformedEnv"):
        make_actor_critic(GymEnv("CartPole-v1"), memory="gru")
    carry_memory(env, module)
    with pytest.raises(ValueError, match="did not run while the data was collected"):
        GRUModule(3, 5)(collect(env).set("recurrent_state", torch.zeros(3, 12, 5)))
    shuffled = collect(env, module)[:, torch.randperm(12)].refine_names(None, "time")
    with pytest.raises(ValueError, match="do not follow each other"):
        module(shuffled)


def value_head(width):
    return TensorDictModule(torch.nn.Linear(width, 1), ["features"], ["state_value"])


@KINDS
def test_gae_gives_each_next_frame_the_value_that_its_own_history_leads_to(kind):
    env, critic = batch(), TensorDictSequential(kind(3, 5), value_head(5))
    carry_memory(env, critic)
    data = collect(env, critic)
    one_step_each = [critic(side.reshape(-1).copy()) for side in (data, data["next"])]
    GAE(0.9, 0.9, critic)(data)
    for side, expected in zip((data, data["next"]), one_step_each):
        torch.testing.assert_close(side["state_value"].flatten(0, 1), expected["state_value"])


@KINDS
def test_a_network_on_next_forgets_at_an_episodes_end(kind):
    env, module = batch(), kind(3, 5)
    carry_memory(env, module)
    after = collect(env, module)["next"]
    assert after["done"][:, :-1].any()
    expected = module(after.reshape(-1).copy())["features"]
    torch.testing.assert_close(module(after.copy())["features"].flatten(0, 1), expected)


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_a_critic_remembers_between_rollouts_that_only_its_actor_collects(memory):
    def second_rollout(policy_of):
        env = batch()
        actor, critic = make_actor_critic(env, memory=memory)
        later = make_actor_critic(env, memory=memory)  # They have the same keys.
        policy = policy_of(actor, critic)
        env.rollout(3, policy, break_when_any_done=False)
        data = env.rollout(5, policy, break_when_any_done=False, auto_reset=False)
        assert later and data["critic_memory"][:, 0].any()
        return GAE(0.9, 0.9, critic)(data)

    expected = second_rollout(TensorDictSequential)
    for policy_of in (lambda actor, _: actor), (lambda actor, _: lambda root: actor(root)):
        assert second_rollout(policy_of)["state_value"].equal(expected["state_value"])


def test_a_network_that_an_edit_has_left_behind_does_not_stop_rollouts():
    env = batch()
    networks = make_actor_critic(env, memory="gru")
    env.transform.append(T.CatFrames(2, -1))
    assert networks and env.rollout(2)["observation"].shape[-1] == 6


def with_torchrls_gru():
    from torchrl.modules import GRUModule as TheirGRU

    env = batch(T.InitTracker(), T.TensorDictPrimer({"recurrent_state": Unbounded((1, 5))}))
    gru = TheirGRU(input_size=3, hidden_size=5, in_key="observation", out_key="features")
    actor = ProbabilisticTensorDictSequential(
        gru,
        TensorDictModule(torch.nn.Linear(5, 2), ["features"], ["logits"]),
        ProbabilisticTensorDictModule(
            ["logits"], ["action"], distribution_class=Categorical, return_log_prob=True
        ),
    )
    return env, actor


def test_torchrls_gru_in_an_actor_gets_its_gradient_through_time():
    env, actor = with_torchrls_gru()
    env.rollout(2, actor, break_when_any_done=False)
    data = env.rollout(12, actor, break_when_any_done=False, auto_reset=False)
    data["advantage"] = torch.randn(3, 12, 1)
    loss = ClipPPOLoss(actor)(data)["loss_objective"]

    state, terms = data["recurrent_state"][:, 0].transpose(0, 1), []
    for step in data.unbind(1):
        output, state = actor[0].gru(step["observation"][:, None], state * ~step["is_init"])
        log_prob = Categorical(logits=actor[1].module(output[:, 0])).log_prob(step["action"])
        terms.append((log_prob - step["action_log_prob"]).exp() * step["advantage"][:, 0])
    totals, weights = (loss, -torch.stack(terms).mean()), list(actor.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(total, weights) for total in totals))


def test_torchrls_gru_that_did_not_run_in_a_rollout_is_refused():
    env, actor = with_torchrls_gru()
    data = collect(env).update({"advantage": torch.ones(3, 12, 1)})
    with pytest.raises(ValueError, match="did not run while the data was collected"):
        ClipPPOLoss(actor)(data)


@pytest.mark.parametrize("mode", [None, True])
def test_gae_is_right_for_torchrls_gru(mode):
    from torchrl.modules import GRUModule as TheirGRU
    from torchrl.modules import set_recurrent_mode

    env = batch(T.InitTracker(), T.TensorDictPrimer({"recurrent_state": Unbounded((1, 5))}))
    gru = TheirGRU(input_size=3, hidden_size=5, in_key="observation", out_key="features")
    critic = TensorDictSequential(gru, value_head(5))
    data = collect(env, critic)
    expected = critic(data["next"].reshape(-1).copy())["state_value"]
    with set_recurrent_mode(mode):
        GAE(0.9, 0.9, critic)(data)
    following, goes_on = data["state_value"][:, 1:], ~data["next", "done"][:, :-1]
    assert data["next", "state_value"][:, :-1][goes_on].equal(following[goes_on])
    torch.testing.assert_close(data["next", "state_value"].flatten(0, 1), expected)


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_the_loss_meets_the_collecting_policy_also_between_filler_steps(memory):
    env = TransformedEnv(Opaque([random_ends] * 3))
    env.set_seed(0)
    actor, critic = make_actor_critic(env, memory=memory)
    with torch.no_grad():
        actor.heads[0].linear.weight.mul_(300)
    data = env.rollout(20, TensorDictSequential(actor, critic), break_when_any_done=False)
    assert not data["valid"].all()
    result = ClipPPOLoss(actor, critic, clip_epsilon=1e-4)(GAE(0.9, 0.9, critic)(data))
    assert result["clip_fraction"] == 0


@KINDS
def test_it_runs_where_no_value_can_be_read(kind):
    module = kind(3, 5).to("meta")
    width = 5 if kind is GRUModule else 10
    entries = {"observation": torch.zeros(2, 4, 3), "recurrent_state": torch.zeros(2, 4, width)}
    entries["is_init"] = torch.zeros(2, 4, 1, dtype=torch.bool)
    data = TensorDict(entries, [2, 4], names=[None, "time"]).to("meta")
    assert module(data)["features"].shape == (2, 4, 5)


class Recall(gym.Env):
    """Shows a sign, then nothing. The fourth action earns 1 if it repeats the sign."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.t = self.np_random.integers(2), 0
        return np.array([2.0 * self.answer - 1], np.float32), {}

    def step(self, action):
        self.t += 1
        is_over = self.t == 4
        return np.zeros(1, np.float32), float(is_over and action == self.answer), is_over, False, {}


register("Recall-v0", Recall)


@pytest.mark.parametrize(
    ("memory", "low", "high"), [("gru", 0.95, 1), ("lstm", 0.95, 1), (None, 0, 0.7)]
)
def test_only_memory_solves_a_task_of_recall(memory, low, high):
    sizes = {"steps": 8000, "envs": 16, "rollout_steps": 18, "minibatch_size": 144, "epochs": 4}
    sizes |= {"memory_size": 16} if memory else {}
    trainer = train("Recall-v0", memory=memory, learning_rate=0.01, **sizes)
    assert low <= np.mean(trainer.metrics["returns"]) <= high
