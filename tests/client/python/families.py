"""Every causal family that transformers has, shrunk."""

import re

import torch
import transformers
from packaging.version import Version

IS_OLDER = Version(transformers.__version__).release < (5, 27)
"""Whether transformers is older than the dev group's. Users may have such a one."""
VOCAB, LAYERS = 96, 4
_SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCAB,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_(size|dim)|word_embed_proj_dim": 32,
    r"lru_width|attention_hidden_size|(out|text)_hidden_size|(input|output)_embedding_size": 32,
    r"(vision_output|projector_(input|output|hidden)|projection|image_token_embed)_(dim|size)": 32,
    r"(.*_)?intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)|d_ff|dff|d_inner|mlp_dim": 32,
    r"base_channels|latent_channels|num_embeddings|mamba_d_ssm": 32,
    r"num_(hidden_)?layers|n_layers?|(de|en)coder_layers|num_blocks": LAYERS,
    r"num_(attention_|key_value_|kv_)?heads|n_heads?|(de|en)coder_attention_heads|depth": 2,
    r"head_dim|(q|kv)_lora_rank|linear_(key_|value_)?head_dim|hidden_size_per_layer_input": 16,
    r"rotary_dim|(mamba_)?chunk_size": 8,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"mamba_n_heads|linear_num_(key_|value_)?heads": 2,
    r"n_groups?|topk_group|num_expert_groups?|n_shared_experts": 1,
}
# Every key that might bear on the logits is made to, whether or not the model reads it.
_SET = {
    r"logit_scale|lm_head_multiplier|output_multiplier": 0.3,
    r"logits_scaling|logits_mup_width_multiplier": 24.0,
    r"final_logit_softcapping|logits_soft_cap|output_logit_soft_cap": 1.5,
    r"unpadded_vocab_size": VOCAB - 6,
    r"vocabulary_map": {"<image>": 80, "IMGIMGAZ": 81, "IMGIMGBZ": 83},
    r"is_decoder|causal": True,
    r"num_kv_shared_layers": 0,
    r"mamba_d_head": 32,
}
_DERIVED = r"model_type|per_layer_config|attention_layers|_.*"
_SECTIONED = r"(qwen2.*|glm4v.*|glm_ocr|paddleocr_vl|ernie4_5_vl_moe)_text"
_OWN = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "falcon_h1": {"mamba_d_head": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 32},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "molmo2_adapter": {"vision_feature_layer": [1, 2]},
    "molmo3_adapter": {"vision_feature_layer": [1, 2]},
    "reformer": {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local"]},
    "xlnet": {"d_head": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"attention_head_dim": 32, "mamba_headdim": 8, "hybrid_layer_ids": [3]},
    "zaya": {"num_experts_per_tok": 1},
}


def _matching(table, key):
    return next((value for keys, value in table.items() if re.fullmatch(keys, key)), None)


def _fields(config):
    fields, given = {}, config.to_dict()
    for key, value in given.items():
        if isinstance(inner := vars(config).get(key), transformers.PreTrainedConfig):
            fields[key] = _fields(inner) | {"model_type": inner.model_type}
        elif (chosen := _matching(_SET, key)) is not None:
            fields[key] = chosen
        elif key == "head_dim" and "qk_rope_head_dim" in given:
            fields[key] = value
        elif (size := _matching(_SIZES, key)) and (type(value) is int or _needed(key, value)):
            fields[key] = size
        elif re.fullmatch(_DERIVED, key):
            continue
        elif isinstance(value, list) and len(value) == given.get("num_hidden_layers"):
            ends = value[: LAYERS // 2] + value[-LAYERS // 2 :]
            fields[key] = [_matching(_SIZES, key) or each for each in (ends * LAYERS)[:LAYERS]]
        elif re.fullmatch("(pad|bos|eos)_token_id", key) and value is not None:
            fields[key] = 0
        else:
            fields[key] = value
    if re.fullmatch(_SECTIONED, config.model_type):
        rope = fields["rope_parameters"]
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [pairs // 4, pairs // 4, pairs // 2]
    return fields | _OWN.get(config.model_type, {})


def _needed(key, value):
    """Some defaults of None do not run."""
    return value is None and re.fullmatch("head_dim|num_key_value_heads|n.*_experts.*", key)


def shrunk(config):
    return type(config)(**_fields(config))


def classes():
    """Each model type with each auto class that has it."""
    names = transformers.models.auto.modeling_auto
    return [
        *((kind, "AutoModelForCausalLM") for kind in names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        *(
            (kind, "AutoModelForImageTextToText")
            for kind in names.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        ),
    ]


def kinds():
    return {kind for kind, _ in classes()}


def build(kind, auto):
    """The model, and one like it without weights. Raises whatever transformers does."""
    config = shrunk(transformers.CONFIG_MAPPING[kind]())
    with torch.device("meta"):
        empty = getattr(transformers, auto).from_config(config)
    if empty.num_parameters() > 8e6:
        raise MemoryError(f"{empty.num_parameters()} parameters")
    torch.manual_seed(0)
    return getattr(transformers, auto).from_config(config).eval(), empty
