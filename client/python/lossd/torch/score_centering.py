"""REINFORCE, less the score that the sampler expects. docs/losses.md has the formula."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lossd._base.checks import check_integers
from lossd.errors import InvalidArgument
from lossd.routes import Route
from lossd.torch._module import LossModule
from lossd.torch._picked import picked_logits
from lossd.torch._sampled import masked_labels, tokens_per_rank
from lossd.torch._shards import operand_dtype, whole
from lossd.torch.functional import token_logprobs

_DUAL_CLIP = 3.0
_MOST_LOG_RATIO = 20.0


class ISCorrection(NamedTuple):
    """ISCorrection(low=0, high=inf, outside="drop", sign="both") weights each token.

    The weight is the token's ratio p / q while that lies within [low, high]. Beyond that it is 0,
    or the bound with outside="clamp".
    """

    low: float = 0.0
    high: float = math.inf
    outside: Literal["drop", "clamp"] = "drop"
    sign: Literal["both", "ppo"] = "both"
    """With "ppo" the band is [0, high] where the advantage is not negative, and else [low, 3]."""

    def check(self) -> "ISCorrection":
        if self.outside not in ("drop", "clamp") or self.sign not in ("both", "ppo"):
            raise InvalidArgument(
                f"outside is {self.outside!r} and sign {self.sign!r}, but they must be drop or "
                "clamp, and both or ppo"
            )
        return self


def _weighted(correction: ISCorrection | None, p: Tensor, q: Tensor, rewarded: Tensor) -> Tensor:
    """q times the weight of p / q, from the logarithms of both."""
    if correction is None:
        return q.exp()
    low = q + (math.log(correction.low) if correction.low > 0 else -math.inf)
    high = q + math.log(correction.high) if correction.high < math.inf else q.new_tensor(math.inf)
    within = (low <= p) & (p <= high)
    if correction.sign == "ppo":
        within = torch.where(rewarded, p <= high, (low <= p) & (p <= q + math.log(_DUAL_CLIP)))
    beyond = p.clamp(low, high).exp() if correction.outside == "clamp" else 0.0
    return torch.where(within, p.exp(), beyond)


class FusedLinearScoreCenteringLoss(LossModule):
    """REINFORCE, minus the score that the sampler expects. docs/losses.md has the formula.

    eps is the least mass that the policy's rest is taken to have. chunk_size has no effect.
    """

    def __init__(
        self,
        score_center: bool = True,
        correction: ISCorrection | None = None,
        temperature: float = 1.0,
        eps: float = 1e-6,
        chunk_size: int | None = None,
        *,
        client: Route | None = None,
    ) -> None:
        super().__init__(client)
        self.score_center, self.correction = score_center, correction and correction.check()
        self.temperature, self.eps, self.chunk_size = temperature, eps, chunk_size

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        sampler_token_logps: Tensor,
        sampler_topk_ids: Tensor,
        sampler_topk_logps: Tensor,
        bias: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the means of entropy, kl_head and frac_masked.

        It divides by a rank's share of num_items_in_batch. Without that it counts over all ranks,
        so every rank must make the call.
        """
        live = attention_mask != 0
        _check(live, advantages, sampler_token_logps, sampler_topk_ids, sampler_topk_logps)
        labels = masked_labels(selected_token_ids, live)
        sampled, entropy = token_logprobs(
            _input, lin_weight, labels, bias, temperature=self.temperature, client=self.client
        )
        # From here on each row has a last axis, of 1 or of the top tokens.
        live, sampled, entropy = live[..., None], sampled[..., None], entropy.detach()[..., None]
        ids = torch.cat([labels[..., None], sampler_topk_ids.long()], -1).where(live, 0)
        logits = _logits_of(ids, _input.where(live, 0), lin_weight, bias) / self.temperature
        top = sampled + (logits[..., 1:] - logits[..., :1])
        gain = advantages.detach().float().reshape(len(live), -1, 1).where(live, 0)

        with torch.no_grad():  # q is the sampler, and the rest are the tokens outside its top.
            rewarded, q_top = gain >= 0, sampler_topk_logps.float()
            log_ratio = sampled - sampler_token_logps.float()[..., None]
            log_ratio = log_ratio.clamp(-_MOST_LOG_RATIO, _MOST_LOG_RATIO)
            log_one = torch.zeros_like(log_ratio)
            weight = _weighted(self.correction, log_ratio, log_one, rewarded).where(live, 0)
            q_rest = 1 - q_top.exp().sum(-1, True)
            rest_ratio = q_rest.clamp(min=0) / (1 - top.exp().sum(-1, True)).clamp(min=self.eps)
            of_rest = _weighted(self.correction, log_one, rest_ratio.log(), rewarded).where(live, 0)
            of_top = _weighted(self.correction, top, q_top, rewarded) - of_rest * top.exp()
            terms = (q_top.exp() * (q_top - top)).where(q_top > -math.inf, 0)
            kl = terms.sum(-1, True) + q_rest * rest_ratio.clamp(min=1e-9).log()
            series = {"entropy": entropy, "kl_head": kl, "frac_masked": (weight == 0).float()}
            count = live.sum().clamp(min=1)
            metrics = {name: it.where(live, 0).sum() / count for name, it in series.items()}

        score = weight * sampled
        if self.score_center:
            score = score - (of_top.where(live, 0) * top).sum(-1, True) + of_rest * entropy
        loss = -(gain * score).sum() / tokens_per_rank(live, num_items_in_batch)
        return loss.float(), metrics


def _check(live: Tensor, advantages: Tensor, sampled: Tensor, ids: Tensor, top: Tensor) -> None:
    check_integers("labels", ids)
    shape = tuple(live.shape)
    by_sequence_or_token = (shape[:1], (*shape[:1], 1), shape)
    fits = {  # Under torch.compile, `in` does not compare symbolic sizes.
        "advantages": any(tuple(advantages.shape) == it for it in by_sequence_or_token),
        "sampler_token_logps": tuple(sampled.shape) == shape,
        "sampler_topk_ids": tuple(ids.shape[:-1]) == shape,
        "sampler_topk_logps": top.shape == ids.shape,
    }
    for name, fit in fits.items():
        if len(shape) != 2 or not fit:
            raise InvalidArgument(f"{name} does not fit an attention_mask of shape {shape}")


def _logits_of(ids: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Those tokens' logits, from operands that are rounded as the engine's are."""
    dtype = operand_dtype(hidden, weight)
    rows, weight = hidden.flatten(0, -2).to(dtype), whole(weight).to(dtype)
    logits: Tensor = picked_logits(rows, weight, ids.flatten(0, -2)).view(ids.shape)
    return logits if bias is None else logits + whole(bias).float()[ids]
