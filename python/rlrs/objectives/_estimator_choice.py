"""The value estimators that a loss can be given by name, and their default settings."""

from __future__ import annotations

from enum import Enum
from typing import Any

from rlrs.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace


class ValueEstimators(Enum):
    """The choices of ``LossModule.make_value_estimator``."""

    TD0 = "td0"
    TD1 = "td1"
    TDLambda = "tdlambda"
    GAE = "gae"
    VTrace = "vtrace"


def as_choice(value_type: object) -> ValueEstimators:
    """The member that a member, its name in any case, or another library's member of that name stands for."""
    name = value_type.name if isinstance(value_type, Enum) else value_type
    for choice in ValueEstimators:
        if isinstance(name, str) and name.lower() == choice.value:
            return choice
    raise ValueError(
        f"Unknown value estimator {value_type!r}. Give an estimator, its class, or one of "
        f"{', '.join(str(choice) for choice in ValueEstimators)}."
    )


def default_value_kwargs(value_type: ValueEstimators | str) -> dict[str, Any]:
    """The settings that ``make_value_estimator`` starts from.

    >>> default_value_kwargs(ValueEstimators.GAE)
    {'gamma': 0.99, 'lmbda': 0.95, 'differentiable': True}
    """
    if as_choice(value_type) in (ValueEstimators.TDLambda, ValueEstimators.GAE):
        return {"gamma": 0.99, "lmbda": 0.95, "differentiable": True}
    return {"gamma": 0.99, "differentiable": True}


def estimator_class(choice: ValueEstimators) -> Any:
    return {
        ValueEstimators.TD0: TD0Estimator,
        ValueEstimators.TD1: TD1Estimator,
        ValueEstimators.TDLambda: TDLambdaEstimator,
        ValueEstimators.GAE: GAE,
        ValueEstimators.VTrace: VTrace,
    }[choice]
