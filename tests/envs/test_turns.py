"""PettingZoo games in which the agents take turns."""

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

from pipeline.envs import PettingZooEnv, check_env_specs
from pipeline.models import make_actor_critic
from pipeline.train import TrainConfig, Trainer, load_policy

TIC_TAC_TOE = "classic/tictactoe-v3"


def game():
    return pettingzoo.make("aec", TIC_TAC_TOE)


@pytest.mark.parametrize(
    "make",
    [
        game,
        lambda: turn_based_aec_to_parallel(game()),
        lambda: BaseParallelWrapper(turn_based_aec_to_parallel(game())),
    ],
)
def test_only_the_player_to_move_has_a_choice_and_both_get_their_result(make):
    env, moves = PettingZooEnv(1, make), iter([0, 3, 1, 4, 2])
    data = env.rollout(9, lambda root: root.set("action", torch.full((1, 2), next(moves))))[0]
    assert data["action_mask"].sum(-1).tolist() == [[9, 1, 7, 1, 5], [1, 8, 1, 6, 1]]
    assert data["next", "reward"][..., 0].tolist() == [[0, 0, 0, 0, 1], [0, 0, 0, 0, -1]]
    assert data["next", "terminated"][:, -1].all() and data["valid"].all()


def test_a_waiting_player_gives_the_actor_no_gradient():
    env = PettingZooEnv(2, game)
    actor = make_actor_critic(env)[0]
    waiting = env.rollout(4, actor)[:, 1, ::2]
    distribution = actor.get_dist(waiting)
    (distribution.log_prob(waiting["action"]) + distribution.entropy()).sum().backward()
    assert not any(weight.grad.any() for weight in actor.parameters())


class Knockout(pettingzoo.AECEnv):
    """Each move puts the mover out. An agent observes whether it is to move, and has no mask."""

    possible_agents = ("a", "b", "c")

    def __init__(self, actions=None):
        self.metadata, self.render_mode, self.actions = {}, None, actions or spaces.Discrete(2)

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return self.actions

    def observe(self, agent):
        return int(agent == self.agent_selection)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "a"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if action is None:
            return self._was_dead_step(action)
        self.terminations[self.agent_selection] = True
        self.agent_selection = self.agents[1 % len(self.agents)]
        return self._deads_step_first()


def test_a_game_without_a_mask_gets_one_and_its_players_may_leave_early():
    env = PettingZooEnv(1, Knockout)
    data = env.rollout(9)[0]
    assert data["valid"][..., 0].int().tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert data["action_mask"].all(-1).equal(torch.eye(3, dtype=torch.bool))
    assert data["observation"].diagonal().tolist() == [1, 1, 1]
    check_env_specs(env)


def test_continuous_actions_in_turns_are_refused():
    with pytest.raises(TypeError, match="take turns.*is_parallelizable"):
        PettingZooEnv(1, lambda: Knockout(spaces.Box(0, 1)))


def test_an_aec_env_that_changes_once_in_a_round_steps_in_rounds():
    env = PettingZooEnv(1, lambda: pettingzoo.make("aec", "classic/rps-v2", max_cycles=3))
    assert env.rollout(9).shape == (1, 2, 3) and "action_mask" not in env.specs


def results_against_chance(policy, player, games=200):
    simulator, generator, results = game(), np.random.default_rng(0), []
    for _ in range(games):
        simulator.reset()
        for agent in simulator.agent_iter():
            observation, reward, ended, *_ = simulator.last()
            results += [reward] if ended and agent == player else []
            if ended:
                simulator.step(None)
            elif agent == player:
                simulator.step(policy.act(observation))
            else:
                simulator.step(generator.choice(observation["action_mask"].nonzero()[0]))
    return np.mean(results)


@pytest.mark.slow
def test_tic_tac_toe_trains_from_its_id(tmp_path):
    with Trainer(TrainConfig(TIC_TAC_TOE, steps=40_000, out=tmp_path)) as trainer:
        trainer.train()
    first, second = (results_against_chance(load_policy(tmp_path), f"player_{i}") for i in (1, 2))
    assert first > 0.7 and second > 0.3  # Chance gets 0.3 and -0.3.
