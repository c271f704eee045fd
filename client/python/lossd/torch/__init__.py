"""lossd's losses under PyTorch's autograd and autocast."""

from lossd.torch.accumulation import HeadAccumulator
from lossd.torch.functional import fused_loss, token_divergence, token_logprobs

__all__ = ["HeadAccumulator", "fused_loss", "token_divergence", "token_logprobs"]
