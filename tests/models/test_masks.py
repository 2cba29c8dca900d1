import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch

import pipeline.transforms as T
from pipeline.envs import GymEnv, SerialEnv, TransformedEnv
from pipeline.models import make_actor_critic
from pipeline.train import Trainer, evaluate, load_policy
from tests.toys import Sampling
from tests.train.worlds import Masked, small, train

LAYOUTS = [((4,), False), ((2, 3), False), ((3, 3), False), ((2, 3), True), ((2, 2), True)]


def named_before(transform):
    return T.Compose(T.ActionMask(mask_key="legal"), transform)


CHAINS = {
    "default": ("action_mask", lambda: None),
    "named": ("legal", lambda: T.ActionMask(mask_key="legal")),
    "hidden": ("legal", lambda: named_before(T.Exclude("legal"))),
    "before norms": ("legal", lambda: named_before(T.VecNorm())),
}


@pytest.mark.parametrize(
    ("layout", "chain"),
    [*((layout, "default") for layout in LAYOUTS), *((LAYOUTS[3], chain) for chain in CHAINS)],
)
def test_no_forbidden_action_in_training_evaluation_or_deployment(layout, chain, tmp_path):
    simulators, (key, make_chain) = [], CHAINS[chain]

    def make():
        simulators.append(Masked(*layout, key))
        return simulators[-1]

    train("mine", make_chain(), env=lambda n: SerialEnv(n, make), out=tmp_path, eval_every=32)
    env, policy = make(), load_policy(tmp_path)
    for seed in range(20):
        env.step(policy.act(env.reset(seed=seed)[0]))
    assert len(simulators) == 5 and all(each.actions and not each.forbidden for each in simulators)


@pytest.mark.parametrize(("counts", "joint"), LAYOUTS)
def test_probabilities_are_the_unmasked_ones_over_what_is_allowed(counts, joint):
    torch.manual_seed(0)
    simulator = Masked(counts, joint)
    env = TransformedEnv(simulator)
    actor = make_actor_critic(env, in_keys="policy")[0].requires_grad_(False)
    actor.heads[0].linear.weight.mul_(100)
    root = env.reset(seed=0)  # Its mask forbids something in every layout.
    choices = list(itertools.product(*map(range, counts)))
    actions = torch.tensor(choices).reshape(-1, *env.action_spec.shape)
    allowed = torch.tensor([simulator.mask[simulator.places(each)].all() for each in choices])
    assert 1 < allowed.sum() < len(allowed)
    free = actor.get_dist(root.copy().set("action_mask", torch.ones_like(root["action_mask"])))
    expected = free.log_prob(actions).exp() * allowed
    expected /= expected.sum()
    bound = actor.get_dist(root)
    torch.testing.assert_close(bound.log_prob(actions).exp(), expected)
    torch.testing.assert_close(bound.entropy(), torch.special.entr(expected).sum())
    assert bound.mode.equal(actions[expected.argmax()])
    draws = bound.sample((4000, 1)) == actions
    shares = draws.reshape(4000, len(actions), -1).all(-1).float().mean(0)
    torch.testing.assert_close(shares, expected, rtol=0, atol=0.03)


@pytest.mark.parametrize(("counts", "joint"), LAYOUTS)
def test_random_actions_follow_the_same_masks(counts, joint):
    simulator = Masked(counts, joint)
    TransformedEnv(simulator, T.ActionMask()).rollout(100, break_when_any_done=False)
    assert len(simulator.actions) == 100 and not simulator.forbidden


@pytest.mark.parametrize("one_hot", [False, True])
def test_taxi_takes_no_illegal_action(one_hot):
    taxi = GymEnv("Taxi-v4", info_keys=["action_mask"], categorical_action_encoding=not one_hot)
    env = TransformedEnv(taxi, T.ActionMask())
    data = env.rollout(300, make_actor_critic(env)[0], break_when_any_done=False)
    actions = data["action"].long().argmax(-1) if one_hot else data["action"]
    assert data["action_mask"].gather(-1, actions[:, None]).all()


def test_the_default_chain_leaves_a_mask_alone():
    with Trainer(small("Masked-v0")) as trainer:
        assert sorted(trainer.env.transform[0].in_keys) == ["critic", "policy"]


def test_a_mask_that_an_edit_names_binds_from_then_on():
    with Trainer(small("Masked-v0", env_kwargs={"key": "legal"}), transform=T.Compose()) as trainer:
        trainer.update()
        before = trainer.env.get_attr("forbidden")
        trainer.env.transform.append(T.ActionMask(mask_key="legal"))
        trainer.update()
        evaluate(trainer.env, trainer.actor, 4)
        assert all(before) and trainer.env.get_attr("forbidden") == before


def showing(mask):
    mask = np.array(mask, np.float32)
    space = gym.spaces.Dict(action_mask=gym.spaces.Box(mask, mask))
    return lambda n: SerialEnv(n, lambda: Sampling(space, gym.spaces.Discrete(3)))


@pytest.mark.parametrize("can_look", [True, False])
@pytest.mark.parametrize(
    ("mask", "message"),
    [([1, 0.5, 0], "only 0 and 1"), ([0, 0, 0], "allows no action"), ([1, 1], r"shape \(3,\)")],
)
def test_a_bad_mask_is_an_error(mask, message, can_look, monkeypatch):
    monkeypatch.setattr("pipeline.models.actor_critic.can_read_freely", lambda tensor: can_look)
    with pytest.raises(ValueError, match=f"'action_mask'.*{message}"):
        train("mine", env=showing(mask))


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        (lambda: T.VecNorm(["action_mask"]), "Keep it out of transforms such as VecNorm"),
        (lambda: T.Compose(T.ActionMask(), T.VecNorm(["action_mask"])), "only 0 and 1"),
        (lambda: T.CatFrames(2, -1, ["action_mask"]), "does not fit the action"),
    ],
)
def test_a_chain_that_changes_the_mask_is_an_error(chain, message):
    with pytest.raises(ValueError, match=message):
        train("Masked-v0", chain())


@pytest.mark.parametrize(
    "member",
    [
        T.CatTensors(["action_mask", "policy"]),
        T.Select("policy"),
        T.Rename(["action_mask"], [("a", "action_mask")]),
    ],
)
def test_a_mask_that_the_policy_cannot_see_is_an_error(member):
    make_actor_critic(TransformedEnv(Masked(), T.Compose(T.ActionMask(), member.clone())))
    make_actor_critic(TransformedEnv(Masked(), T.Exclude("action_mask")))
    with pytest.raises(ValueError, match=r"would not follow.*ActionMask\(mask_key=.*action_mask"):
        make_actor_critic(TransformedEnv(Masked(), member))
