"""Networks, actors, exploration modules and distributions. Language models are in ``rlrs.modules.llm``."""

from rlrs.modules import _multiagent, _recurrent
from rlrs.modules._actors import Actor, ActorValueOperator, TanhModule, ValueOperator
from rlrs.modules._base import SafeModule, SafeSequential
from rlrs.modules._exploration import (
    AdditiveGaussianModule,
    EGreedyModule,
    OrnsteinUhlenbeckProcessModule,
    RandomPolicy,
)
from rlrs.modules._layers import BatchRenorm1d, NoisyLazyLinear, NoisyLinear, reset_noise
from rlrs.modules._multiagent import *  # noqa: F403
from rlrs.modules._networks import MLP, Conv3dNet, ConvNet, DuelingCnnDQNet
from rlrs.modules._probabilistic import ProbabilisticActor
from rlrs.modules._probabilistic import ProbabilisticHead as SafeProbabilisticModule
from rlrs.modules._probabilistic import ProbabilisticSequential as SafeProbabilisticTensorDictSequential
from rlrs.modules._q_value import (
    DistributionalDQNnet,
    DistributionalQValueActor,
    DistributionalQValueModule,
    QValueActor,
    QValueModule,
)
from rlrs.modules._recurrent import *  # noqa: F403
from rlrs.modules.distributions import (
    Delta,
    IndependentNormal,
    MaskedCategorical,
    MaskedOneHotCategorical,
    NormalParamExtractor,
    OneHotCategorical,
    TanhDelta,
    TanhNormal,
)

__all__ = [
    "MLP",
    "Actor",
    "ActorValueOperator",
    "AdditiveGaussianModule",
    "BatchRenorm1d",
    "Conv3dNet",
    "ConvNet",
    "Delta",
    "DistributionalDQNnet",
    "DistributionalQValueActor",
    "DistributionalQValueModule",
    "DuelingCnnDQNet",
    "EGreedyModule",
    "IndependentNormal",
    "MaskedCategorical",
    "MaskedOneHotCategorical",
    "NoisyLazyLinear",
    "NoisyLinear",
    "NormalParamExtractor",
    "OneHotCategorical",
    "OrnsteinUhlenbeckProcessModule",
    "ProbabilisticActor",
    "QValueActor",
    "QValueModule",
    "RandomPolicy",
    "SafeModule",
    "SafeProbabilisticModule",
    "SafeProbabilisticTensorDictSequential",
    "SafeSequential",
    "TanhDelta",
    "TanhModule",
    "TanhNormal",
    "ValueOperator",
    "reset_noise",
]
__all__ += _multiagent.__all__
__all__ += _recurrent.__all__
