"""Running the layers of an ``nn.LSTM`` or ``nn.GRU`` for one step, or along sequences that restart.

A *run* is the steps from one start to the next. It begins with the state that is stored at its first step.
Inputs are ``[rows, time, features]``, starts ``[rows, time]``, and states ``[rows, time, layers, size]``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear, pad
from torch.nn.utils.rnn import PackedSequence

from rlrs import _torch
from rlrs._arguments import require_defaults
from rlrs.modules._recurrent_cells import State, gru_step, lstm_step
from rlrs.modules._recurrent_mode import Kept

#: ``enter(layer, t, state)`` gives the state that time ``t`` starts from, given that of the time before.
_Enter = Callable[[int, int, State], State]
# Padding may multiply the steps by this much, and the fused kernel still beats a loop.
_MOST_PADDED = 5


def _is_changed(rnn: Any) -> bool:
    """Whether calling the layers may do something else than their equations say."""
    is_known = type(rnn).forward in (nn.LSTM.forward, nn.GRU.forward, PlainLayers.forward)
    return not (is_known and (torch.compiler.is_compiling() or _torch.is_unhooked(rnn)))


def _fused(rnn: Any, x: Any, state: State) -> tuple[Any, State]:
    """torch's own kernel, with states as ``[runs, layers, size]``."""
    state = tuple(part.transpose(0, 1).contiguous() for part in state)
    y, last = rnn(x, state if len(state) > 1 else state[0])
    return y, tuple(part.transpose(0, 1) for part in (last if len(state) > 1 else (last,)))


def _unroll_by_calls(rnn: Any, x: Tensor, sizes: list[int], enter: _Enter) -> tuple[Tensor, State]:
    """``_unroll`` for layers that have hooks or a ``forward`` of their own."""
    state: State = ()
    history = []
    for t, rows in enumerate(x.split(sizes)):
        layers = [enter(layer, t, tuple(part[:, layer] for part in state)) for layer in range(rnn.num_layers)]
        y, state = _fused(
            rnn, rows[:, None], tuple(torch.stack(part, 1) for part in zip(*layers, strict=True))
        )
        history.append((y[:, 0], *state))
    y, *states = (torch.cat(part) for part in zip(*history, strict=True))
    return y, tuple(states)


def _unroll(rnn: Any, x: Tensor, sizes: list[int], enter: _Enter) -> tuple[Tensor, State]:
    """The output and the state after each step. ``x`` has ``sizes[t]`` rows for each time, end to end."""
    return (_unroll_by_calls if _is_changed(rnn) else _unroll_by_equations)(rnn, x, sizes, enter)


def _weight(rnn: Any, name: str, layer: int) -> Any:
    """None for a bias or a projection that the layers lack."""
    return getattr(rnn, f"{name}_l{layer}", None)


def _unroll_by_equations(rnn: Any, x: Tensor, sizes: list[int], enter: _Enter) -> tuple[Tensor, State]:
    step, layers = lstm_step if rnn.mode == "LSTM" else gru_step, []
    for layer in range(rnn.num_layers):
        if layer and rnn.dropout:
            x = dropout(x, rnn.dropout, rnn.training)
        w_ih, w_hh, b_ih, b_hh, w_hr = (
            _weight(rnn, name, layer)
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
        )
        state: State = ()
        history = []
        for t, from_input in enumerate(linear(x, w_ih, b_ih).split(sizes)):
            state = step(from_input, enter(layer, t, state), w_hh, b_hh)
            if w_hr is not None:
                state = linear(state[0], w_hr), state[1]
            history.append(state)
        layers.append([torch.cat(part) for part in zip(*history, strict=True)] if t else list(state))
        x = layers[-1][0]
    return x, tuple(torch.stack(part, -2) for part in zip(*layers, strict=True))


def one_step(rnn: Any, x: Tensor, state: State) -> tuple[Tensor, State]:
    """The output and the state that follows, for inputs and states without a time dimension."""
    return _unroll(rnn, x, [len(x)], lambda layer, t, _: tuple(part[:, layer] for part in state))


def in_lockstep(rnn: Any, x: Tensor, starts: Tensor, stored: State, kept: Kept) -> tuple[Tensor, State]:
    """All rows advance together, and no operation depends on a value, so this can be recorded.

    The states that are not ``kept`` are zeros. If none is, the tuple is empty.
    """
    rows, steps = starts.shape
    restarts = starts.unsqueeze(-1).unbind(1)

    def enter(layer: int, t: int, state: State) -> State:
        given = tuple(part[:, t, layer] for part in stored)
        return (
            tuple(torch.where(restarts[t], *pair) for pair in zip(given, state, strict=True)) if t else given
        )

    y, states = _unroll(rnn, x.transpose(0, 1).flatten(0, 1), [rows] * steps, enter)
    states = () if kept == "none" else states
    y, *parts = (each.unflatten(0, (steps, rows)).transpose(0, 1).contiguous() for each in (y, *states))
    if kept == "last":
        ends = pad(starts[:, 1:], (0, 1), value=True)[..., None, None]
        parts = [torch.where(ends, part, 0) for part in parts]
    return y, tuple(parts)


def _beside(x: Tensor, *indices: np.ndarray) -> tuple[Tensor, ...]:
    together = torch.from_numpy(np.concatenate(indices)).to(x.device, non_blocking=True)
    return together.split([len(each) for each in indices])


def run_by_run(rnn: Any, x: Tensor, starts: Tensor, stored: State, kept: Kept) -> tuple[Tensor, State]:
    """``in_lockstep`` with the runs side by side, in as many steps as the longest has. It reads flags."""
    shape, flags = starts.shape, starts.numpy(force=True).copy()
    # torch's kernels give no state but the last, and are certain to exist only on these devices.
    can_fuse = kept != "all" and (x.is_cpu or x.is_cuda)
    flags[:, 0] = True
    first = np.flatnonzero(flags)
    lengths = np.diff(first, append=flags.size)
    longest, x = int(lengths.max()), x.flatten(0, 1)
    if can_fuse and len(first) * longest == len(x):
        initial = tuple(part[:, ::longest].flatten(0, 1) for part in stored)
        y, states = _fused(rnn, x.unflatten(0, (-1, longest)), initial)
        states = tuple(pad(part[:, None], (0, 0, 0, 0, longest - 1, 0)) for part in states if kept == "last")
        return y.reshape(*shape, -1), tuple(part.reshape(*shape, *part.shape[2:]) for part in states)

    run = flags.cumsum() - 1
    age = np.arange(flags.size) - first[run]
    # On the CPU only the LSTM has a fused kernel, for runs of one length. Padding spoils the last states.
    is_worth_padding = x.is_cpu and rnn.mode == "LSTM" and len(first) * longest <= _MOST_PADDED * len(x)
    if kept == "none" and is_worth_padding:
        rows, times, places = _beside(x, *np.divmod(first, shape[1]), run * longest + age)
        padded = x.new_zeros(len(first) * longest, x.shape[1]).index_copy_(0, places, x)
        y, _ = _fused(rnn, padded.unflatten(0, (-1, longest)), tuple(part[rows, times] for part in stored))
        return y.flatten(0, 1).index_select(0, places).unflatten(0, shape), ()

    # Longest first, so that the runs that are still going at any time are the first ones.
    order, sizes = np.argsort(-lengths, kind="stable"), np.bincount(age)
    place = (sizes.cumsum() - sizes)[age] + np.argsort(order)[run]
    rows, times, lasts, places, sources = _beside(
        x, *np.divmod(first[order], shape[1]), (first + lengths - 1)[order], place, np.argsort(place)
    )
    x, initial = x.index_select(0, sources), tuple(part[rows, times] for part in stored)
    # On the CPU, the backward pass of packed runs takes time that grows with the square of their length.
    if can_fuse and (x.is_cuda or not torch.is_grad_enabled()):
        packed, states = _fused(rnn, PackedSequence(x, torch.from_numpy(sizes)), initial)
        y = packed.data
    else:
        counts = sizes.tolist()

        def enter(layer: int, t: int, state: State) -> State:
            if not t:
                return tuple(part[:, layer] for part in initial)
            return state if counts[t] == counts[t - 1] else tuple(part[: counts[t]] for part in state)

        y, states = _unroll(rnn, x, counts, enter)
        wanted = places if kept == "all" else places[lasts]
        states = tuple(part.index_select(0, wanted) for part in states if kept != "none")
    if kept == "last":
        states = tuple(part.new_zeros(len(x), *part.shape[1:]).index_copy_(0, lasts, part) for part in states)
    y = y.index_select(0, places).unflatten(0, shape)
    return y, tuple(part.unflatten(0, shape) for part in states if kept != "none")


def _each(state: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return change(state) if isinstance(state, Tensor) else tuple(map(change, state))


class PlainLayers(nn.RNNBase):
    """Layers that are none of torch's own, which ``torch.compile`` declines and ``vmap`` cannot batch."""

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        if input.ndim == 2:
            state = None if hx is None else _each(hx, lambda part: part.unsqueeze(1))
            y, last = PlainLayers.forward(self, input.unsqueeze(1 - self.batch_first), state)
            return y.squeeze(1 - self.batch_first), _each(last, lambda part: part.squeeze(1))
        if input.ndim != 3:
            raise ValueError(f"The input needs a batch, a time and features, but has {list(input.shape)}.")
        x, is_lstm = input.transpose(0, 1) if self.batch_first else input, self.mode == "LSTM"
        steps, rows = x.shape[:2]
        sizes = (self.proj_size or self.hidden_size, self.hidden_size)[: 1 + is_lstm]
        shapes = [(self.num_layers, rows, size) for size in sizes]
        first = tuple(map(x.new_zeros, shapes)) if hx is None else tuple(hx) if is_lstm else (hx,)
        if [part.shape for part in first] != shapes:
            raise ValueError(
                f"The state needs the shapes {shapes}, but has {[each.shape for each in first]}."
            )

        def enter(layer: int, t: int, state: State) -> State:
            return state if t else tuple(part[layer] for part in first)

        y, states = _unroll_by_equations(self, x.flatten(0, 1), [rows] * steps, enter)
        y, last = y.unflatten(0, (steps, rows)), tuple(part[-rows:].transpose(0, 1) for part in states)
        return y.transpose(0, 1) if self.batch_first else y, last if is_lstm else last[0]


class LSTM(PlainLayers):
    """``torch.nn.LSTM`` in plain operations, for the compiler and ``vmap``. The batch is first by default."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        batch_first: bool = True,
        bias: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
        use_scan: bool = False,
    ) -> None:
        require_defaults("LSTM", bidirectional=(bidirectional, False), use_scan=(use_scan, False))
        layout = num_layers, bias, batch_first, dropout, False, proj_size
        super().__init__("LSTM", input_size, hidden_size, *layout, device, dtype)


class GRU(PlainLayers):
    """``torch.nn.GRU`` in plain operations, for the compiler and ``vmap``. The batch is first by default."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        use_scan: bool = False,
    ) -> None:
        require_defaults("GRU", bidirectional=(bidirectional, False), use_scan=(use_scan, False))
        layout = num_layers, bias, batch_first, dropout, False, 0
        super().__init__("GRU", input_size, hidden_size, *layout, device, dtype)
