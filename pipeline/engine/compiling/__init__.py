"""Running the operations of a step through ``torch.compile``."""

__all__: list[str] = []
