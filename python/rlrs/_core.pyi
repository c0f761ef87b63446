from collections.abc import Sequence

from torch import Tensor

__version__: str

def estimate(kind: str, time_dim: int, operands: Sequence[object], /) -> tuple[Tensor, ...] | None: ...
