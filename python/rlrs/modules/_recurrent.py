"""Recurrent networks, stepped by a collector or run over whole sequences."""

__all__: list[str] = []
