"""Carrying networks over to the inputs that an edited chain gives them."""

__all__: list[str] = []
