"""Several envs as one batch: in this process, in workers, or on Ray."""

__all__: list[str] = []
