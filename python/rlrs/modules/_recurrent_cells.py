"""The equations of the LSTM and the GRU, in plain operations that can be captured, mapped and exported."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

#: ``(h, c)`` of an LSTM, or ``(h,)`` of a GRU.
State = tuple[Tensor, ...]


def lstm_step(from_input: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    """``c' = f c + i g`` and ``h' = o tanh(c')``. ``from_input`` is the input's share of the gates."""
    hidden, cell = state
    i, f, g, o = (from_input + linear(hidden, weight, bias)).chunk(4, -1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def gru_step(from_input: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    """``h' = (1 - z) n + z h``. ``from_input`` is the input's share of the gates."""
    (hidden,) = state
    input_r, input_z, input_n = from_input.chunk(3, -1)
    r, z, n = linear(hidden, weight, bias).chunk(3, -1)
    n = (input_n + (input_r + r).sigmoid() * n).tanh()
    return (n + (input_z + z).sigmoid() * (hidden - n),)


def _step_cell(cell: Any, step: Any, x: Tensor, state: State | None, parts: int) -> State:
    shape = (*x.shape[:-1], cell.hidden_size)
    if state is None:
        state = (x.new_zeros(shape),) * parts
    if any(part.shape != shape for part in state):
        raise ValueError(
            f"An input of shape {list(x.shape)} needs a state of shape {list(shape)}, but got "
            f"{[list(part.shape) for part in state]}."
        )
    return step(linear(x, cell.weight_ih, cell.bias_ih), state, cell.weight_hh, cell.bias_hh)


class LSTMCell(nn.LSTMCell):
    """``torch.nn.LSTMCell`` in plain operations, for any number of batch dimensions and for ``vmap``.

    >>> import torch
    >>> hidden, cell = LSTMCell(3, 5)(torch.zeros(2, 3))
    >>> hidden.shape
    torch.Size([2, 5])
    """

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        hidden, cell = _step_cell(self, lstm_step, input, hx, 2)
        return hidden, cell


class GRUCell(nn.GRUCell):
    """``torch.nn.GRUCell`` in plain operations, for any number of batch dimensions and for ``vmap``."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return _step_cell(self, gru_step, input, None if hx is None else (hx,), 1)[0]
