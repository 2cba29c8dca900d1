"""What making an env of ALE by its id needs beyond ``gymnasium.make``."""

from __future__ import annotations

import contextlib

import gymnasium as gym

from pipeline.errors import import_extra


def is_atari(id: str) -> bool:
    """Whether ``id`` names an env of ALE, which is registered here if it has to be."""
    if not isinstance(id, str):
        raise TypeError(f"Expected an env id, but got {id!r}. For an env object, use GymWrapper.")
    id = id.rpartition(":")[2]
    if id.startswith("ALE/") or "NoFrameskip-" in id:
        import_extra("ale_py", "atari", f"The env {id}")
        return True
    if id not in gym.registry and id.endswith(("-v0", "-v4")):  # As in "Pong-v4".
        with contextlib.suppress(ImportError):
            import_extra("ale_py", "atari", f"The env {id}")
    return id in gym.registry and str(gym.registry[id].entry_point).startswith("ale_py")


def vector_defaults(id: str, mode: gym.VectorizeMode | str | None) -> dict[str, object]:
    """Left to its own defaults, ALE's vector env plays another game than the same id does alone."""
    is_native = mode is None or gym.VectorizeMode(mode) is gym.VectorizeMode.VECTOR_ENTRY_POINT
    if is_atari(id) and is_native and gym.spec(id.rpartition(":")[2]).vector_entry_point:
        return {"reward_clipping": False, "noop_max": 0, "use_fire_reset": False}
    return {}
