"""The loss of any causal transformers model, from lossd. docs/trainers.md describes it."""

from lossd.transformers._apply import ahead, apply, scored_share
from lossd.transformers._prompts import PromptCollator

__all__ = ["PromptCollator", "ahead", "apply", "scored_share"]
