"""Whether this process has chosen how to start others.

``multiprocessing`` settles on the platform's default as soon as anything makes a lock, as a progress bar
does, and then reports it as if it had been chosen. So the default is given an identity of its own.
"""

from __future__ import annotations

import multiprocessing
from typing import Any

_settings: Any = multiprocessing.context._default_context
_UNCHOSEN = _settings._default_context = type(_settings._default_context)()


def chosen() -> str | None:
    """What was given to ``multiprocessing.set_start_method``, or was in force before rlrs was imported."""
    method = multiprocessing.get_start_method(allow_none=True)
    return None if method is None or multiprocessing.get_context() is _UNCHOSEN else method
