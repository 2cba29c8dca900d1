"""Training a policy with PPO, and evaluating and deploying it together with its chain."""

from pipeline.models.networks import make_actor_critic
from pipeline.train.cli.commands import main
from pipeline.train.config import TrainConfig
from pipeline.train.deploy.exporting import export_policy
from pipeline.train.deploy.policy import Policy, load_policy
from pipeline.train.evaluation import evaluate
from pipeline.train.refits.own_loop import refit
from pipeline.train.runs.metrics import read_metrics
from pipeline.train.runs.plotting import plot_runs
from pipeline.train.runs.requests import edit_run
from pipeline.train.trainer import Trainer

__all__ = [
    "Policy",
    "TrainConfig",
    "Trainer",
    "edit_run",
    "evaluate",
    "export_policy",
    "load_policy",
    "main",
    "make_actor_critic",
    "plot_runs",
    "read_metrics",
    "refit",
]
