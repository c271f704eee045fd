"""lossd's losses under PyTorch's autograd and autocast. docs/losses.md describes them."""

from lossd.torch.accumulation import HeadAccumulator
from lossd.torch.cross_entropy import CrossEntropyOutput, FusedLinearCrossEntropyLoss
from lossd.torch.distillation import (
    FusedLinearCosineSimilarityLoss,
    FusedLinearJSD,
    FusedLinearJSDLoss,
)
from lossd.torch.distributions import JSD, CrossEntropyLoss, FusedCETVDLoss, KLDIVLoss, TVDLoss
from lossd.torch.functional import fused_loss, teacher_logprobs, token_divergence, token_logprobs
from lossd.torch.grpo import FusedLinearGRPOLoss
from lossd.torch.kto import FusedLinearKTOLoss
from lossd.torch.layers import GEGLUMLP, DyT, SwiGLUMLP, rotary_pos_emb
from lossd.torch.paired import (
    FusedLinearCPOLoss,
    FusedLinearDPOLoss,
    FusedLinearORPOLoss,
    FusedLinearSimPOLoss,
)
from lossd.torch.score_centering import FusedLinearScoreCenteringLoss, ISCorrection
from lossd.torch.soft_labels import FusedLinearKLDivLoss

__all__ = [
    "GEGLUMLP",
    "JSD",
    "CrossEntropyLoss",
    "CrossEntropyOutput",
    "DyT",
    "FusedCETVDLoss",
    "FusedLinearCPOLoss",
    "FusedLinearCosineSimilarityLoss",
    "FusedLinearCrossEntropyLoss",
    "FusedLinearDPOLoss",
    "FusedLinearGRPOLoss",
    "FusedLinearJSD",
    "FusedLinearJSDLoss",
    "FusedLinearKLDivLoss",
    "FusedLinearKTOLoss",
    "FusedLinearORPOLoss",
    "FusedLinearScoreCenteringLoss",
    "FusedLinearSimPOLoss",
    "HeadAccumulator",
    "ISCorrection",
    "KLDIVLoss",
    "SwiGLUMLP",
    "TVDLoss",
    "fused_loss",
    "rotary_pos_emb",
    "teacher_logprobs",
    "token_divergence",
    "token_logprobs",
]
