"""Losses for language models."""

from rlrs.objectives.llm._grpo import GRPOLoss, group_relative_advantage

__all__ = ["GRPOLoss", "group_relative_advantage"]
