"""Each known batched simulator behind one protocol. No other code knows any of them by name."""

__all__: list[str] = []
