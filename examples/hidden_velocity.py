"""Registers CartPole and Pendulum without their velocities, which only memory can make up for.

pipeline train CartPoleNoVel-v1 --import examples.hidden_velocity --memory lstm
"""

import gymnasium as gym

CARTPOLE, PENDULUM = "CartPoleNoVel-v1", "PendulumNoVel-v1"


class Positions(gym.ObservationWrapper):
    """Shows only the elements ``kept`` of another env's observations."""

    def __init__(self, env_id, kept, render_mode=None):
        super().__init__(gym.make(env_id, render_mode=render_mode))
        space, self.kept = self.env.observation_space, kept
        self.observation_space = gym.spaces.Box(space.low[kept], space.high[kept])

    def observation(self, observation):
        return observation[self.kept]


gym.register(CARTPOLE, lambda **options: Positions("CartPole-v1", [0, 2], **options))
gym.register(PENDULUM, lambda **options: Positions("Pendulum-v1", [0, 1], **options))
