"""Running one program twice, eagerly and captured, to compare everything that it leaves behind."""

import warnings

import pytest
import torch
from torch import nn

import rlrs

CALLS = 24


def close(ours, theirs, **tolerance):
    torch.testing.assert_close(ours, theirs, equal_nan=True, **{"rtol": 1e-4, "atol": 1e-5} | tolerance)


def network(*extra):
    return nn.Sequential(nn.Linear(4, 8), *extra, nn.Tanh(), nn.Linear(8, 2))


def data(seed, rows=6):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))


def both(program, **tolerance):
    """Compares what ``program(wrap)`` returns or yields, where ``wrap`` does nothing and where it captures.

    Returns the report of the last function that was captured, and the warnings' messages.
    """
    captured, outcomes = [], []

    def capture(function):
        captured.append(rlrs.capture(function))
        return captured[-1]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rlrs.CaptureWarning)
        for wrap in (lambda function: function, capture):
            torch.manual_seed(0)
            outcomes.append(list(program(wrap)))
    close(outcomes[1], outcomes[0], **tolerance)
    return captured[-1].report(), [
        str(each.message) for each in caught if each.category is rlrs.CaptureWarning
    ]


def replayed(program, at_least=CALLS // 2, **tolerance):
    """``both``, for a program that must be replayed without a warning."""
    report, messages = both(program, **tolerance)
    assert messages == []
    assert report.replays >= at_least, report
    return report


def refused(program, *words):
    """``both``, for a program that must run eagerly with one warning, and raise if it is strict."""
    _, messages = both(program)
    assert len(messages) == 1, messages
    for word in words:
        assert word in messages[0]
    with pytest.raises(rlrs.CaptureError) as error:
        list(program(lambda function: rlrs.capture(function, strict=True)))
    assert all(word in str(error.value) for word in words)


def snapshot(*modules):
    """Copies of the parameters, buffers and gradients."""
    tensors = [each for module in modules for each in (*module.parameters(), *module.buffers())]
    return [[each.detach().clone(), None if each.grad is None else each.grad.clone()] for each in tensors]
