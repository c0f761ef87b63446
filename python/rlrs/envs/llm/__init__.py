"""An environment whose episodes are a prompt and a language model's response."""

from rlrs.envs.llm._env import LLMEnv

__all__ = ["LLMEnv"]
