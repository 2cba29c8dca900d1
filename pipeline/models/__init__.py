"""The default actor and critic, and recurrent modules for networks of your own."""

from pipeline.models.networks import make_actor_critic
from pipeline.models.recurrent import GRUModule, LSTMModule
from pipeline.models.support import carry_memory

__all__ = ["GRUModule", "LSTMModule", "carry_memory", "make_actor_critic"]
