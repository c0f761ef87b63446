"""Networks for a group of agents."""

__all__: list[str] = []
