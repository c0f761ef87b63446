"""Networks, actors, exploration modules and distributions. Language models are in ``rlrs.modules.llm``."""

from rlrs.modules import _multiagent, _recurrent
from rlrs.modules._actors import Actor, ActorValueOperator, TanhModule, ValueOperator
from rlrs.modules._exploration import AdditiveGaussianModule, EGreedyModule, RandomPolicy
from rlrs.modules._multiagent import *  # noqa: F403
from rlrs.modules._networks import MLP, Conv3dNet, ConvNet, DuelingCnnDQNet
from rlrs.modules._probabilistic import ProbabilisticActor
from rlrs.modules._q_value import QValueActor, QValueModule
from rlrs.modules._recurrent import *  # noqa: F403
from rlrs.modules.distributions import NormalParamExtractor, OneHotCategorical, TanhNormal

__all__ = [
    "MLP",
    "Actor",
    "ActorValueOperator",
    "AdditiveGaussianModule",
    "Conv3dNet",
    "ConvNet",
    "DuelingCnnDQNet",
    "EGreedyModule",
    "NormalParamExtractor",
    "OneHotCategorical",
    "ProbabilisticActor",
    "QValueActor",
    "QValueModule",
    "RandomPolicy",
    "TanhModule",
    "TanhNormal",
    "ValueOperator",
]
__all__ += _multiagent.__all__
__all__ += _recurrent.__all__
