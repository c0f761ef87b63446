"""Records what a function sends to torch's dispatcher, and replays it without Python.

``_captured`` chooses between replaying, recording and running eagerly. A call is recorded by ``_recorder``
(tensor operations) and ``_watcher`` (the Python state that it reads), which ``_recording`` joins. ``_native``
replays it on the CPU and ``_cuda`` on a GPU.
"""

from rlrs._capture._captured import Captured, CaptureWarning, capture
from rlrs._capture._expansions import expand_as, linear_scan
from rlrs._capture._recorder import call_at_each_replay, is_recording
from rlrs._capture._trace import CaptureError

__all__ = ["CaptureError", "CaptureWarning", "Captured", "capture"]
__all__ += ["call_at_each_replay", "expand_as", "is_recording", "linear_scan"]
