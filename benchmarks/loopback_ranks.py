"""Starting ranks with the environment that torchrun gives them, but listening on loopback alone."""

import contextlib
import os
import socket
import subprocess
import sys

from torch.distributed import TCPStore


@contextlib.contextmanager
def started_ranks(count, words, **options):
    """Yield the processes of ``python *words``, and kill those that are left afterwards."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, *map(str, words)],
            env=shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )
        for rank in range(count)
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
        del store
