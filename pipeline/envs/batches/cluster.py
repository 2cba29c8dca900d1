"""Joining the user's Ray cluster, or running a local one for as long as envs need it."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import site
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.errors import import_extra

_users = 0
_local: tempfile.TemporaryDirectory[str] | None = None  # Set while a Ray started here is running.


def join() -> tuple[Any, bool]:
    """Return the connected ``ray`` module, and whether the cluster was started here."""
    global _users, _local
    ray = import_extra("ray", "ray", "RayEnv")
    if not ray.is_initialized():
        _local, on_termination = None, signal.getsignal(signal.SIGTERM)
        if not _connects(ray):
            home = tempfile.TemporaryDirectory(prefix="pipeline-ray-")
            with on_loopback(Path(home.name)):
                ray.init("local", include_dashboard=False, logging_level="warning")
            _local = home
        # Ray puts its handler in the place of the user's.
        if callable(on_termination) and signal.getsignal(signal.SIGTERM) is not on_termination:
            signal.signal(signal.SIGTERM, on_termination)
    _users += 1
    return ray, _local is not None


def _connects(ray: Any) -> bool:
    """Join a cluster that the user has started, as opposed to another script's private one."""
    from ray._private.utils import read_ray_address  # "ray start" leaves it in a file.

    named = os.environ.get("RAY_ADDRESS")
    address = named or read_ray_address()
    if not named and not (address and _answers(address)):
        return False
    ray.init(address)
    return True


def _answers(address: str) -> bool:
    """The file stays behind if a cluster is killed, and Ray would then retry for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError):
        return False
    return True


def leave() -> None:
    global _users, _local
    _users -= 1
    if not _users and _local is not None:
        import_extra("ray", "ray", "RayEnv").shutdown()
        _forget_token()
        _local.cleanup()
        _local = None


@contextlib.contextmanager
def on_loopback(home: Path) -> Iterator[None]:
    """Make a Ray that starts in this block listen on loopback alone, and contact nobody."""
    from unittest import mock

    from ray._private import ray_constants

    # Even with usage statistics off, Ray asks cloud metadata services where it is running,
    # unless it finds a cluster config in the home folder.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Ray keeps its access token there too. Unless the user has one, it makes one for this cluster.
    _forget_token()
    with contextlib.suppress(OSError):
        token = (Path.home() / ".ray" / "auth_token").read_bytes()
        (home / ".ray").mkdir(mode=0o700)
        (home / ".ray" / "auth_token").write_bytes(token)
    settings = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    # Ray reads the last of these on import, which in this process has already happened.
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Under "uv run", it would upload the working folder and install all packages again.
        mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False, create=True),
    ):
        yield


def _forget_token() -> None:
    """Ray remembers the first token that a process has used, which the next cluster lacks."""
    loader = getattr(importlib.import_module("ray._raylet"), "AuthenticationTokenLoader", None)
    if loader is not None:
        loader.instance().reset_cache()
