"""What ``import torchrl`` finds in a process that inherits the alias. It puts the alias in its own place."""

import sys

from rlrs import _torchrl

del sys.modules[__name__]
_torchrl.alias_as_torchrl()
