"""Joining the user's Ray cluster, or running a local one for as long as envs need it."""

from __future__ import annotations

import contextlib
import os
import site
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
        _local = None
        if not _connects(ray):
            home = tempfile.TemporaryDirectory(prefix="pipeline-ray-")
            with on_loopback(Path(home.name)):
                ray.init("local", include_dashboard=False, logging_level="warning")
            _local = home
    _users += 1
    return ray, _local is not None


def _connects(ray: Any) -> bool:
    try:
        ray.init(os.environ.get("RAY_ADDRESS") or "auto")
    except ConnectionError:
        if os.environ.get("RAY_ADDRESS"):
            raise
        return False
    return True


def leave() -> None:
    global _users, _local
    _users -= 1
    if not _users and _local is not None:
        import_extra("ray", "ray", "RayEnv").shutdown()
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
    # Ray keeps its access token there too, and every start in one process must find the same.
    usual, used = (folder / ".ray" / "auth_token" for folder in (Path.home(), home))
    _copy_token(usual, used)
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
    ):
        yield
    _copy_token(used, usual)


def _copy_token(source: Path, target: Path) -> None:
    with contextlib.suppress(OSError):  # There may be none yet, or one in place already.
        token = source.read_bytes()
        target.parent.mkdir(mode=0o700, exist_ok=True)
        with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(token)
