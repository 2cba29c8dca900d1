"""Teaching networks what a teacher would do, in the states that they reach themselves."""

__all__: list[str] = []
