"""The loss of any causal transformers model, from lossd. docs/trainers.md describes it."""

from lossd.transformers._apply import ahead, apply

__all__ = ["ahead", "apply"]
