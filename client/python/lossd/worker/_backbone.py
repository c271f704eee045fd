"""Turns token ids into last hidden states, and knows the lengths for which that holds."""

import inspect
import threading
from typing import Any

import torch

from lossd._models import parts
from lossd._models.transform import Transform

_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def _ropes(text: Any) -> list[dict[str, Any]]:
    """One set of RoPE's parameters for all layers, or one for each kind of layer."""
    given = getattr(text, "rope_parameters", None) or {}
    return [each for each in (given, *given.values()) if isinstance(each, dict)]


def _counts_places(text: Any) -> bool:
    """Llama 4's scale of the queries may follow the place in the row, by too little to prove."""
    by_rope = any(rope.get("llama_4_scaling_beta") for rope in _ropes(text))
    return by_rope or bool(getattr(text, "attn_temperature_tuning", False))


def _acts_on_each_token(adapter: Any) -> bool:
    """Others may look for tokens in the row, which no short proof would hold."""
    return adapter.peft_type == "LORA" and not getattr(adapter, "alora_invocation_tokens", None)


class Backbone:
    def __init__(self, model: Any, transform: Transform) -> None:
        model, inner = parts.without_runtime(model), parts.unwrapped(model)
        self._module = transform.backbone_of(model)
        self._peft = model if parts.is_peft(model) else None
        self.embedding = inner.get_input_embeddings()
        self.input_vocab = len(self.embedding.weight)
        text = inner.config.get_text_config(decoder=True)
        self._ropes = _ropes(text)
        limits = (getattr(text, key, None) or 0 for key in _LIMITS)
        self._positions = next((limit for limit in limits if limit > 0), 0)
        self._is_dynamic = any("dynamic" in rope.get("rope_type", "") for rope in self._ropes)
        self._kept_keys = getattr(text, "keep_window_size", None)
        self._virtual_tokens = 0
        if self._peft is not None:
            self._virtual_tokens = getattr(model.active_peft_config, "num_virtual_tokens", 0) or 0
        self.takes_positions = (
            "position_ids" in inspect.signature(type(self._module).forward).parameters
            and not _counts_places(text)
            and all(map(_acts_on_each_token, getattr(inner, "peft_config", {}).values()))
            and not self._virtual_tokens
        )
        """Whether it is worth trying on sequences that lie end to end."""

    @property
    def device(self) -> torch.device:
        device: torch.device = self.embedding.weight.device
        return device

    @property
    def max_length(self) -> int | None:
        """A config that stretches RoPE may count its positions before that, or after."""
        if not self._positions or self._is_dynamic:
            return None
        stretched = ((rope.get("factor") or 1) * self._unstretched(rope) for rope in self._ropes)
        return int(max([self._positions, *stretched])) - self._virtual_tokens

    def _unstretched(self, rope: dict[str, Any]) -> int:
        return int(rope.get("original_max_position_embeddings") or self._positions)

    def may_share_a_pass(self, length: int, longest: int) -> bool:
        """LongRoPE and dynamic RoPE encode a whole batch as they do its longest sequence.

        Doge keeps a number of keys, and which of equal ones depends on the length with padding.
        """
        length, longest = length + self._virtual_tokens, longest + self._virtual_tokens
        if self._kept_keys and self._kept_keys < length < longest:
            return False
        if self._is_dynamic and length < longest > self._positions:
            return False
        long = (rope for rope in self._ropes if rope.get("rope_type") == "longrope")
        return not any(length <= self._unstretched(rope) < longest for rope in long)

    def __call__(
        self, input_ids: torch.Tensor, position_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self._is_dynamic and input_ids.shape[1] + self._virtual_tokens >= self._positions:
            self._run(input_ids[:1, :1])  # It keeps the longest length so far, until a short one.
        if position_ids is None:
            return self._run(input_ids)
        # Without a mask, transformers would build one of the row's length squared.
        mask = torch.ones_like(input_ids)
        return self._run(input_ids, position_ids=position_ids, attention_mask=mask)

    def _run(self, input_ids: torch.Tensor, **given: torch.Tensor) -> torch.Tensor:
        if self._peft is None:
            hidden: torch.Tensor = self._module(input_ids=input_ids, use_cache=False, **given)[0]
            return hidden

        # Some adapters, such as learned prompts, act only in PEFT's own forward.
        states: list[torch.Tensor] = []
        thread = threading.get_ident()

        def keep(_: object, __: object, output: Any) -> None:
            if threading.get_ident() == thread:
                states.append(output[0])

        with self._module.register_forward_hook(keep):
            given = {"attention_mask": torch.ones_like(input_ids)} | given
            self._peft(input_ids=input_ids, use_cache=False, logits_to_keep=1, **given)
        return states[-1][:, -input_ids.shape[1] :]
