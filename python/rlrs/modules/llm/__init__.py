"""Hugging Face causal language models as TensorDict policies. These need ``rlrs[transformers]``."""

from rlrs.modules.llm._causal_lm import CausalLM
from rlrs.modules.llm._flat import from_hf_transformers
from rlrs.modules.llm._nested import TransformersWrapper
from rlrs.modules.llm._scores import Exchange

__all__ = ["CausalLM", "Exchange", "TransformersWrapper", "from_hf_transformers"]
