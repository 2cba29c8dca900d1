"""RayEnv on a cluster of two nodes on loopback, for test_processes.py to run as a process."""

import contextlib
import os
import sys
from pathlib import Path

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

from pipeline.envs import GymWrapper, RayEnv, SerialEnv, TransformedEnv
from pipeline.envs.batches.cluster import on_loopback
from pipeline.train import TrainConfig, Trainer
from pipeline.transforms import VecNorm
from tests.toys import Counting


class Located(Counting):
    def node(self):
        return ray.get_runtime_context().get_node_id()


def check_training():
    small = {"steps": 64, "envs": 2, "rollout_steps": 16, "epochs": 1}
    weights = []
    for on_ray in False, True:
        with Trainer(TrainConfig("CartPole-v1", ray=on_ray, **small)) as trainer:
            assert isinstance(trainer.env.base_env, RayEnv if on_ray else SerialEnv)
            trainer.train()
            weights.append(trainer.actor.state_dict())
    assert all(x.equal(weights[1][name]) for name, x in weights[0].items())


def check_losing(cluster, node):
    norm = VecNorm("observation", "normalised")

    def make():
        return TransformedEnv(GymWrapper(Located(99)), norm.shared_copy())

    with RayEnv(2, make, workers=2, restart=True) as env:
        nodes = env.call("node")
        assert len(set(nodes)) == 2
        lost, kept = nodes.index(node.node_id), 1 - nodes.index(node.node_id)
        assert env.rollout(3)["next", "observation"].flatten().tolist() == [2, 3, 4] * 2
        actor = psutil.Process(env.worker_pids[lost])
        actor.suspend()  # It would outlive its node by some seconds, as on no real machine.
        cluster.remove_node(node, allow_graceful=False)
        with contextlib.suppress(psutil.NoSuchProcess):
            actor.kill()
        with pytest.warns(RuntimeWarning, match="died"):
            data = env.rollout(3, auto_reset=False, break_when_any_done=False)["next"]
        assert data["observation"][kept].flatten().tolist() == [5, 6, 7]
        assert data["observation"][lost].flatten().tolist() == [4, 2, 3]
        assert data["truncated"][lost].flatten().tolist() == [True, False, False]
        assert norm.statistics.count("observation") == 7 + 4 + 3
        assert env.call("node") == [nodes[kept]] * 2


if __name__ == "__main__":
    with on_loopback(Path(sys.argv[1])):
        cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False})
        try:
            second = cluster.add_node()
            cluster.connect()
            check_training()
            family = {os.getpid(), *(each.pid for each in psutil.Process().children(True))}
            sockets = [each for each in psutil.net_connections() if each.pid in family]
            ends = [end for each in sockets for end in (each.laddr, each.raddr)]
            assert ends and all(end.ip.endswith("127.0.0.1") for end in ends if end), ends
            check_losing(cluster, second)
        finally:
            ray.shutdown()
            cluster.shutdown()
