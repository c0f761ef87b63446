"""Recurrent networks, stepped by a collector or run over whole sequences."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor, nn

from rlrs import _torch
from rlrs._arguments import positive, require_defaults
from rlrs._capture import is_recording
from rlrs.data.tensor_specs import Unbounded
from rlrs.modules._base import required
from rlrs.modules._recurrent_cells import GRUCell, LSTMCell, State
from rlrs.modules._recurrent_mode import current, recurrent_mode, set_recurrent_mode
from rlrs.modules._recurrent_primers import (
    INIT,
    get_env_transforms_from_module,
    get_primers_from_module,
    transforms,
)
from rlrs.modules._recurrent_sequences import GRU, LSTM, PlainLayers, in_lockstep, one_step, run_by_run

__all__ = [
    "GRU",
    "LSTM",
    "GRUCell",
    "GRUModule",
    "LSTMCell",
    "LSTMModule",
    "get_env_transforms_from_module",
    "get_primers_from_module",
    "recurrent_mode",
    "set_recurrent_mode",
]


def time_dim(steps: TensorDictBase) -> int:
    """The batch dimension that is named "time", or else the last."""
    names = steps.names
    return names.index("time") if "time" in names else steps.ndim - 1


def _keys(kind: str, key: Any, keys: Any, states: Sequence[NestedKey]) -> list[NestedKey]:
    if (key is None) == (keys is None):
        raise ValueError(f"Give exactly one of {kind}_key and {kind}_keys, but got {key!r} and {keys!r}.")
    if isinstance(keys, str):
        raise ValueError(f"{kind}_keys is a list, but got {keys!r}. For one key, give {kind}_key.")
    found = [unravel_key(each) for each in ([key, *states] if keys is None else keys)]
    if kind == "in" and found[-1:] == [INIT]:
        found.pop()
    if len(found) != 1 + len(states):
        raise ValueError(
            f"{kind}_keys must be a value's and then the state's, as in {['x', *states]}: {keys}."
        )
    return found


class RecurrentModule(TensorDictModuleBase):
    """What ``LSTMModule`` and ``GRUModule`` share. ``_LAYERS`` is the attribute that holds the layers."""

    DEFAULT_IN_KEYS: ClassVar[list[Any]]
    DEFAULT_OUT_KEYS: ClassVar[list[Any]]
    _LAYERS: ClassVar[str]
    # torch's class of those layers, and that in plain operations.
    _KINDS: ClassVar[tuple[Any, Any]]

    def _set_up(
        self,
        rnn: Any,
        options: dict[str, Any],
        keys: tuple[Any, Any, Any, Any],
        python_based: bool,
        backend: str,
        default_mode: bool | None,
        **unused: tuple[Any, Any],
    ) -> None:
        name = type(self).__name__
        if backend not in ("auto", "pad", "scan"):
            require_defaults(name, recurrent_backend=(backend, "pad"))
        if rnn is None:
            sizes = {
                size: positive(size, options[size]) for size in ("input_size", "hidden_size", "num_layers")
            }
            rnn = self._KINDS[bool(python_based) or backend == "scan"](**options | sizes)
        elif options["input_size"] is not None or options["hidden_size"] is not None:
            raise ValueError(f"Give {name} either {self._LAYERS}= or the sizes of a new one, not both.")
        elif not isinstance(rnn, self._KINDS):
            raise TypeError(
                f"{self._LAYERS}= takes a torch.nn.{self._KINDS[0].__name__}, but got {type(rnn)}."
            )
        if not rnn.batch_first:
            raise ValueError(f"{name} needs batch_first=True.")
        require_defaults(name, bidirectional=(rnn.bidirectional, False), **unused)
        self.add_module(self._LAYERS, rnn)
        self.in_keys = [*_keys("in", *keys[:2], self.DEFAULT_IN_KEYS), INIT]
        self.out_keys = _keys("out", *keys[2:], self.DEFAULT_OUT_KEYS)
        self.default_recurrent_mode = default_mode

    @property
    def recurrent_mode(self) -> bool:
        """Whether a call would now run over sequences."""
        return bool(self.default_recurrent_mode if current.mode is None else current.mode)

    @property
    def state_keys(self) -> list[tuple[NestedKey, NestedKey]]:
        """For each part of the state, where it is read and where the one that follows is written."""
        return list(zip(self.in_keys[1:-1], self.out_keys_source[1:], strict=True))

    def _state_shapes(self) -> list[tuple[int, int]]:
        rnn = getattr(self, self._LAYERS)
        sizes = (rnn.proj_size or rnn.hidden_size, rnn.hidden_size)[: len(self.DEFAULT_IN_KEYS)]
        return [(rnn.num_layers, size) for size in sizes]

    def _remade(self, kind: Any) -> Any:
        old = getattr(self, self._LAYERS)
        if not isinstance(old, kind):
            names = (
                "num_layers",
                "bias",
                "batch_first",
                "dropout",
                *(["proj_size"] if old.proj_size else []),
            )
            options = {name: getattr(old, name) for name in names}
            new = kind(old.input_size, old.hidden_size, device="meta", **options).train(old.training)
            for name, parameter in old.named_parameters():
                setattr(new, name, parameter)
            setattr(self, self._LAYERS, new)
        return self

    def make_python_based(self) -> Any:
        """Move the weights to layers in plain operations, and return this module."""
        return self._remade(self._KINDS[1])

    def make_cudnn_based(self) -> Any:
        """Move the weights to torch's own layers, with their fused kernels, and return this module."""
        return self._remade(self._KINDS[0])

    def require_state_under_next(self) -> None:
        """Refuse keys with which a stored step would not hold the state that it started from."""
        if any(written != unravel_key(("next", read)) for read, written in self.state_keys):
            raise RuntimeError(
                f"This {type(self).__name__} must write each state under ('next', key), where key is what it "
                f"reads, but has in_keys={self.in_keys} and out_keys={self.out_keys}."
            )

    def make_tensordict_primer(self) -> Any:
        """A ``TensorDictPrimer`` that puts this module's state among an environment's specs."""
        self.require_state_under_next()
        dtype = next(self.parameters()).dtype
        pairs = zip(self.state_keys, self._state_shapes(), strict=True)
        specs = {key: Unbounded(shape, dtype=dtype) for (key, _), shape in pairs}
        return transforms().TensorDictPrimer(specs, expand_specs=True)

    def _starts(self, tensordict: TensorDictBase, rows: torch.Size) -> Tensor:
        """``is_init`` for each of ``rows``, which may go on past the batch dimensions, to agents."""
        given = tensordict.get(INIT, None)
        if given is None:
            raise KeyError(
                f"{type(self).__name__} reads {INIT!r} to know where episodes start, but the keys are "
                f"{list(tensordict.keys(True, True))}. Add an InitTracker to the environment."
            )
        flags = given.squeeze(-1) if given.ndim > tensordict.ndim else given
        if flags.shape != rows[: flags.ndim]:
            raise ValueError(f"{INIT!r} has shape {list(given.shape)}, but the steps have {list(rows)}.")
        return flags.bool().reshape((*flags.shape, *[1] * (len(rows) - flags.ndim))).expand(rows)

    def _stored(self, tensordict: TensorDictBase, x: Tensor, dtype: torch.dtype) -> tuple[State, bool]:
        """The state at each step, and whether ``tensordict`` has one. If not, it is zeros."""
        keys, shapes = self.in_keys[1:-1], [(*x.shape[:-1], *shape) for shape in self._state_shapes()]
        if all(tensordict.get(key, None) is None for key in keys):
            return tuple(x.new_zeros((), dtype=dtype).expand(shape) for shape in shapes), False
        state = tuple(required(tensordict, key, self).to(dtype) for key in keys)
        for key, part, shape in zip(keys, state, shapes, strict=True):
            if part.shape != shape:
                raise ValueError(
                    f"{key!r} has shape {list(part.shape)}, but an input of shape {list(x.shape)} needs "
                    f"{list(shape)}: [*steps, layers, size]. Give each recurrent module keys of its own, and "
                    "for a state of each agent either no primer or one of that shape."
                )
        return state, True

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the output and the state that follows into ``tensordict``, and return it."""
        rnn, x = getattr(self, self._LAYERS), required(tensordict, self.in_keys[0], self)
        if x.ndim <= tensordict.ndim or x.shape[-1] != rnn.input_size:
            raise ValueError(
                f"{self.in_keys[0]!r} has shape {list(x.shape)}, but {type(self).__name__} needs the batch "
                f"size, {list(tensordict.shape)}, and a last dimension of {rnn.input_size}."
            )
        rows = x.shape[:-1]
        starts, (state, is_stored) = (
            self._starts(tensordict, rows),
            self._stored(tensordict, x, rnn.weight_hh_l0.dtype),
        )
        if self.recurrent_mode:
            y, state = self._over_sequences(rnn, time_dim(tensordict), x, starts, state)
        else:
            if is_stored:
                state = tuple(torch.where(starts[..., None, None], 0, part) for part in state)
                # A sequence starts from what is stored, so the step must hold the state that it really had.
                for key, part in zip(self.in_keys[1:-1], state, strict=True):
                    tensordict.set(key, part)
            flat = tuple(part.reshape(-1, *part.shape[-2:]) for part in state)
            y, state = one_step(rnn, x.reshape(-1, x.shape[-1]), flat)
            y, state = y.view(*rows, y.shape[-1]), tuple(part.view(*rows, *part.shape[1:]) for part in state)
        for key, value in zip(self.out_keys_source, (y, *state), strict=bool(state)):
            if key != "_":
                tensordict.set(key, value)
        return tensordict

    def _over_sequences(
        self, rnn: Any, time: int, x: Tensor, starts: Tensor, state: State
    ) -> tuple[Tensor, State]:
        if time < 0 or not starts.numel():
            raise ValueError(
                f"In recurrent mode {type(self).__name__} needs a time dimension, and some steps. "
                "For a single step, use set_recurrent_mode(False)."
            )
        last = starts.ndim - 1
        shape = starts.transpose(time, last).shape

        def as_rows(value: Tensor) -> Tensor:
            return value.transpose(time, last).reshape(-1, shape[-1], *value.shape[last + 1 :])

        def as_given(value: Tensor) -> Tensor:
            return value.reshape(*shape, *value.shape[2:]).transpose(time, last)

        run = in_lockstep if isinstance(rnn, PlainLayers) or is_traced(x) else run_by_run
        y, state = run(rnn, as_rows(x), as_rows(starts), tuple(map(as_rows, state)), current.kept)
        return as_given(y), tuple(map(as_given, state))


def require_own_states(parts: Iterable[Any]) -> None:
    """Refuse recurrent modules among ``parts``, which all run at each step, that keep a state at one key."""
    ours = dict.fromkeys(part for part in parts if isinstance(part, RecurrentModule))
    keys = [key for part in ours for _, key in part.state_keys if key != "_"]
    if len(set(keys)) < len(keys):
        raise ValueError(
            f"The network's recurrent modules write their states at {keys}, and so overwrite each other's. "
            "Give each keys of its own."
        )


def is_traced(x: Tensor) -> bool:
    """Whether the operations are being made into a graph, whose shapes cannot depend on values."""
    if torch.compiler.is_compiling() or is_recording() or _torch.is_transforming():
        return True
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


class LSTMModule(RecurrentModule):
    """An LSTM on TensorDicts, which takes one step at a time or runs over sequences.

    It reads a value, the state ``h`` and ``c`` as ``[*batch, layers, size]``, and ``"is_init"``. It writes
    its output, and the state that follows under ``"next"``. A state that is absent is zeros.

    A single step starts from zeros where ``"is_init"`` is set, and puts those in place of the state that it
    was given. In recurrent mode, time is the batch dimension named "time", or else the last. The first step,
    and each with ``"is_init"``, then starts from the state that is stored with it. The state that follows is
    written at the step before each such start and at the last, and zeros elsewhere.

    Args:
        input_size, hidden_size, num_layers, bias, dropout, proj_size, device: As in ``torch.nn.LSTM``.
        python_based: Use ``LSTM`` and not torch's layers, which ``torch.compile`` declines.
            ``recurrent_backend="scan"`` does the same. ``rlrs.capture`` and ``vmap`` need neither.
        in_key: The value's key, with the state at ``"recurrent_state_h"`` and ``"recurrent_state_c"``.
        in_keys: Or the keys of all three.
        out_key: The output's key, with the state at those keys under ``"next"``.
        out_keys: Or the keys of all three.
        lstm: A ``torch.nn.LSTM`` with ``batch_first=True``, instead of the sizes.
        default_recurrent_mode: The mode outside ``set_recurrent_mode``; by default, single steps.

    >>> from tensordict import TensorDict
    >>> lstm = LSTMModule(3, 8, in_key="observation", out_key="features")
    >>> step = TensorDict(observation=torch.zeros(3), is_init=torch.tensor([True]))
    >>> lstm(step)["next", "recurrent_state_h"].shape
    torch.Size([1, 8])
    """

    DEFAULT_IN_KEYS: ClassVar = ["recurrent_state_h", "recurrent_state_c"]
    DEFAULT_OUT_KEYS: ClassVar = [("next", "recurrent_state_h"), ("next", "recurrent_state_c")]
    _LAYERS, _KINDS = "lstm", (nn.LSTM, LSTM)

    def __init__(
        self,
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0,
        proj_size: int = 0,
        bidirectional: bool = False,
        python_based: bool = False,
        recurrent_backend: str = "pad",
        recurrent_compute_dtype: torch.dtype = torch.float32,
        recurrent_recompute: str = "none",
        recurrent_matmul_precision: str = "auto",
        *,
        in_key: NestedKey | None = None,
        in_keys: Sequence[NestedKey] | None = None,
        out_key: NestedKey | None = None,
        out_keys: Sequence[NestedKey] | None = None,
        device: Any = None,
        lstm: nn.LSTM | None = None,
        default_recurrent_mode: bool | None = None,
    ) -> None:
        super().__init__()
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        layout = {"bias": bias, "batch_first": batch_first, "bidirectional": bidirectional}
        self._set_up(
            lstm,
            {**sizes, **layout, "dropout": dropout, "proj_size": proj_size, "device": device},
            (in_key, in_keys, out_key, out_keys),
            python_based,
            recurrent_backend,
            default_recurrent_mode,
            recurrent_compute_dtype=(recurrent_compute_dtype, torch.float32),
            recurrent_recompute=(recurrent_recompute, "none"),
            recurrent_matmul_precision=(recurrent_matmul_precision, "auto"),
        )


class GRUModule(RecurrentModule):
    """``LSTMModule`` for a ``torch.nn.GRU``, whose state has one part: by default ``"recurrent_state"``."""

    DEFAULT_IN_KEYS: ClassVar = ["recurrent_state"]
    DEFAULT_OUT_KEYS: ClassVar = [("next", "recurrent_state")]
    _LAYERS, _KINDS = "gru", (nn.GRU, GRU)

    def __init__(
        self,
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0,
        bidirectional: bool = False,
        python_based: bool = False,
        recurrent_backend: str = "pad",
        recurrent_compute_dtype: torch.dtype = torch.float32,
        recurrent_recompute: str = "none",
        recurrent_matmul_precision: str = "auto",
        *,
        in_key: NestedKey | None = None,
        in_keys: Sequence[NestedKey] | None = None,
        out_key: NestedKey | None = None,
        out_keys: Sequence[NestedKey] | None = None,
        device: Any = None,
        gru: nn.GRU | None = None,
        default_recurrent_mode: bool | None = None,
    ) -> None:
        super().__init__()
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        layout = {"bias": bias, "batch_first": batch_first, "bidirectional": bidirectional}
        self._set_up(
            gru,
            {**sizes, **layout, "dropout": dropout, "device": device},
            (in_key, in_keys, out_key, out_keys),
            python_based,
            recurrent_backend,
            default_recurrent_mode,
            recurrent_compute_dtype=(recurrent_compute_dtype, torch.float32),
            recurrent_recompute=(recurrent_recompute, "none"),
            recurrent_matmul_precision=(recurrent_matmul_precision, "auto"),
        )
