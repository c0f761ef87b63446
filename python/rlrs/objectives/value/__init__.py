"""Value estimators: TensorDict modules here, and functions of tensors in ``functional``."""

from . import advantages, functional
from .advantages import *  # noqa: F403

__all__ = [*advantages.__all__, "functional"]
