"""lossd's losses under PyTorch's autograd and autocast. docs/losses.md describes them.

The modules have the names of Liger-Kernel 0.8.7's without the prefix, and the same arguments,
order, defaults and results. Each loss's constructor also takes `client=`. As in Liger-Kernel, a
module ignores the options of another `loss_type`.

Where its loss has a use for them, the `forward` of a FusedLinear module also takes these keywords
of `fused_loss`: `denominator`, `cut_vocab`, `logit_scale`, `softcap`, `teacher_logit_scale`,
`teacher_softcap`, `row_weights`, `sequence_offsets`, `reference_log_probs`,
`reference_sequence_log_probs`, `teacher_top_ids`, `teacher_top_log_probs` and `precision`.
FusedLinearKLDivLoss and FusedLinearScoreCenteringLoss do not.

The losses on full distributions take inputs with any number of leading axes. The layers leave their
inputs as they were.
"""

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
