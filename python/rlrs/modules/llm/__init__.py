"""Hugging Face causal language models as TensorDict policies. These need ``rlrs[transformers]``."""

from rlrs.modules.llm._flat import from_hf_transformers
from rlrs.modules.llm._nested import TransformersWrapper

__all__ = ["TransformersWrapper", "from_hf_transformers"]
