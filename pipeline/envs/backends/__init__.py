"""Other libraries' simulators as envs of this one."""

__all__: list[str] = []
