"""Where pickles of the first release's policy-gradient losses look for the class of their keys."""

from rlrs.objectives.on_policy import OnPolicyKeys


class OnPolicyLoss:
    _AcceptedKeys = OnPolicyKeys
