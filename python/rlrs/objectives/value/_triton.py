"""The CUDA back end: one Triton kernel, launched once for any estimator.

A *lane* is one sequence in time: a row of the batch and one of its features. A program takes a block of
lanes and a *segment* of time, which it solves backwards, a tile at a time.

Few, long lanes are cut into segments to fill the card. Programs never talk to each other, which would need
zeroed flags and so another launch. Each finds the ``x`` that follows its segment by reading ahead until the
episode ends or the product of the discounts is zero. At worst that is the rest of the lane, which is no
slower than leaving the lane in one piece.
"""

# Triton reads the kernels' annotations, so they must not become strings, and only `constexpr` has one.
# mypy: disable-error-code="no-untyped-def"

import math
import struct
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._equations import Operands, empty_outputs

# Elements that a program holds at once, and programs that fill the largest cards.
_TILE = 1024
_PROGRAMS = 256

# How a factor arrives. A number comes as the bits of a double, because Triton would round it to float32.
_BITS = tl.constexpr(0)
_ONE = tl.constexpr(1)
_EACH = tl.constexpr(2)


@triton.jit
def _compose(later_a, later_b, a, b):
    """Two runs of steps as one. ``b == 0`` is the end of a trace, which not even NaN may cross."""
    return a + tl.where(b == 0, 0.0, b * later_a), tl.where(b == 0, 0.0, b * later_b)


@triton.jit
def _load(pointer, at, inside, REAL: tl.constexpr):
    return tl.load(pointer + at, mask=inside, other=0.0).to(REAL)


@triton.jit
def _factor(factor, at, inside, FORM: tl.constexpr, REAL: tl.constexpr):
    if FORM == _BITS:
        value = factor.to(tl.int64).to(tl.float64, bitcast=True).to(REAL)
    elif FORM == _ONE:
        value = tl.load(factor).to(REAL)
    else:
        value = _load(factor, at, inside, REAL)
    return value


@triton.jit
def _first(x, AXIS: tl.constexpr, TIMES: tl.constexpr):
    """The tile's earliest step in each lane."""
    first = tl.expand_dims(tl.arange(0, TIMES), 1 - AXIS) == 0
    return tl.sum(tl.where(first, x, 0.0), AXIS, keep_dims=True)


@triton.jit(do_not_specialize=["gamma", "trace", "rho_max"])
def kernel(
    gamma,
    trace,
    rho_max,
    reward,
    done,
    terminated,
    value,
    next_value,
    log_pi,
    log_mu,
    out,
    target,
    lanes,
    steps,
    width,
    segment,
    KIND: tl.constexpr,
    HAS_VALUE: tl.constexpr,
    GAMMA: tl.constexpr,
    TRACE: tl.constexpr,
    RHO_MAX: tl.constexpr,
    REAL: tl.constexpr,
    AXIS: tl.constexpr,
    LANES: tl.constexpr,
    TIMES: tl.constexpr,
):
    """Tiles are ``TIMES`` steps along ``AXIS`` by ``LANES`` lanes along the other axis."""
    segments = tl.cdiv(steps, segment)
    program = tl.program_id(0).to(tl.int64)
    lane = tl.expand_dims(program // segments * LANES + tl.arange(0, LANES), AXIS)
    origin = lane // width * steps * width + lane % width
    offsets = tl.expand_dims(tl.arange(0, TIMES), 1 - AXIS)
    start = program % segments * segment
    stop = start + tl.minimum(segment, tl.cdiv(steps - start, TIMES) * TIMES)
    # V-trace's advantage needs x[t+1] beside step t, so its scan runs one step ahead of its stores.
    AHEAD: tl.constexpr = 1 if KIND == "vtrace" else 0

    # `later` is the x that follows the current tile. While reading ahead, it still lacks `weight` times the
    # x that follows the tiles read so far. One loop does both jobs, so that the equations appear once.
    later = tl.zeros(lane.shape, REAL)
    weight = tl.full(lane.shape, 1.0, REAL)
    reading_ahead = stop < (0 if KIND == "td0" else steps)
    tile = tl.where(reading_ahead, stop, stop - TIMES)
    while tile >= start:
        for shift in tl.static_range(AHEAD, -1, -1):
            time = tl.multiple_of(tile, TIMES) + offsets + shift
            at = origin + time * width
            inside = (lane < lanes) & (time < steps)

            g = _factor(gamma, at, inside, GAMMA, REAL)
            r = _load(reward, at, inside, REAL)
            if HAS_VALUE:
                v = _load(value, at, inside, REAL)
            if KIND != "reward_to_go":
                alive = tl.load(terminated + at, mask=inside, other=1) == 0
                n = tl.where(alive, _load(next_value, at, inside, REAL), 0.0)
            if KIND != "td0":
                goes_on = (tl.load(done + at, mask=inside, other=1) == 0) & (time < steps - 1)

            if KIND == "td0":
                x = r + g * n
            elif KIND == "reward_to_go":
                a, b = r, tl.where(goes_on, g, 0.0)
            elif KIND == "vtrace":
                ratio = tl.exp(_load(log_pi, at, inside, REAL) - _load(log_mu, at, inside, REAL))
                rho_ceiling = _factor(rho_max, at, inside, RHO_MAX, REAL)
                c_ceiling = _factor(trace, at, inside, TRACE, REAL)
                rho = tl.where(ratio > rho_ceiling, rho_ceiling, ratio)
                a = rho * (r + g * n - v)
                b = tl.where(goes_on, g * tl.where(ratio > c_ceiling, c_ceiling, ratio), 0.0)
            else:
                b = tl.where(goes_on, g * _factor(trace, at, inside, TRACE, REAL), 0.0)
                a = r + g * n - v if KIND == "gae" else r + (g - b) * n

            if KIND != "td0" and shift == AHEAD:
                run_a, run_b = tl.associative_scan((a, b), AXIS, _compose, reverse=True)
                x = run_a + tl.where(run_b == 0, 0.0, run_b * later)
                if reading_ahead:
                    later, weight = _compose(
                        _first(run_a, AXIS, TIMES), _first(run_b, AXIS, TIMES), later, weight
                    )
                else:
                    later = _first(x, AXIS, TIMES)
                if KIND == "vtrace":
                    following_target = x + v

        keep = inside & (tile < stop)
        if KIND == "vtrace":
            bootstrap = tl.where(goes_on & alive, following_target, n)
            tl.store(out + at, rho * (r + g * bootstrap - v), mask=keep)
            tl.store(target + at, v + a + tl.where(b == 0, 0.0, b * x), mask=keep)
        elif KIND == "gae":
            tl.store(out + at, x, mask=keep)
            tl.store(target + at, x + v, mask=keep)
        elif HAS_VALUE:
            tl.store(out + at, x - v, mask=keep)
        else:
            tl.store(out + at, x, mask=keep)

        if reading_ahead:
            reading_ahead = (tile + TIMES < steps) & (tl.max((weight != 0).to(tl.int32)) > 0)
            tile = tl.where(reading_ahead, tile + TIMES, stop - TIMES)
        else:
            tile -= TIMES


def _argument(factor: float | Tensor, device: torch.device) -> tuple[int | Tensor, int]:
    """A factor as the kernel takes it, and its form. Reading a number that is on the CPU syncs nothing."""
    if isinstance(factor, Tensor) and factor.device == device:
        return factor.contiguous(), (_EACH if factor.ndim else _ONE).value
    return struct.unpack("q", struct.pack("d", float(factor)))[0], _BITS.value


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def plan(
    kind: str, time_dim: int, operands: Operands, outputs: list[Tensor], tile: int = _TILE
) -> tuple[int, list[Any], dict[str, Any]]:
    """The number of programs, the kernel's arguments and its compile-time constants."""
    reward = operands.reward
    if kind == "td0":
        lanes, steps, width = 1, reward.numel(), 1
    else:
        dim = time_dim % reward.ndim
        steps, width = reward.shape[dim], math.prod(reward.shape[dim + 1 :])
        lanes = reward.numel() // steps
    # Neighbours in memory go along the tile's last axis: steps if the width is 1, and lanes otherwise.
    times = min(max(32, _power_of_two(steps)), max(32, tile // min(32, _power_of_two(width))))
    block = max(1, min(tile // times, _power_of_two(lanes)))
    blocks, tiles = -(-lanes // block), -(-steps // times)
    segment = times * (1 if kind == "td0" else -(-tiles // max(1, _PROGRAMS // blocks)))

    factors, forms = zip(*(_argument(factor, reward.device) for factor in operands[:3]), strict=True)
    # The kernel never reads the place of a tensor that its estimator lacks.
    tensors = [outputs[0] if x is None else x.contiguous() for x in operands[3:]]
    constants = {
        "KIND": kind,
        "HAS_VALUE": operands.value is not None,
        **dict(zip(("GAMMA", "TRACE", "RHO_MAX"), forms, strict=True)),
        "REAL": tl.float64 if reward.dtype == torch.float64 else tl.float32,
        "AXIS": int(width == 1),
        "LANES": block,
        "TIMES": times,
    }
    arguments = [*factors, *tensors, outputs[0], outputs[-1], lanes, steps, width, segment]
    return blocks * -(-steps // segment), arguments, constants


def launch(kind: str, time_dim: int, operands: Operands, tile: int = _TILE) -> list[Tensor]:
    """Run the kernel on checked operands, on the current device and stream."""
    reward = operands.reward
    outputs = empty_outputs(kind, reward)
    if reward.numel():
        programs, arguments, constants = plan(kind, time_dim, operands, outputs, tile)
        kernel[(programs,)](*arguments, **constants)
    return outputs
