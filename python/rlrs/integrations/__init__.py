"""rlrs with other packages: ``ray``, ``sb3`` and ``minari``. Each needs the extra of its name."""

__all__: list[str] = []
