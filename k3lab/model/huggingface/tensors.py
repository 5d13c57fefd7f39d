"""Between the official tensors and `K3`'s state dict: other names, and experts stored one by one."""

import re
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from k3lab.model.config import ModelConfig
from k3lab.model.errors import ModelError
from k3lab.model.huggingface.mxfp4 import decode_mxfp4, encode_mxfp4
from k3lab.model.k3 import K3

# Ours, then theirs. They apply in this order.
RENAMES = (
    ("vision.", ""),
    ("embed_tokens.", "model.embed_tokens."),
    ("backbone.", "model."),
    ("output_site.norm.", "norm."),
    ("output_site.query", "output_attn_res_proj.weight"),
    ("output_site.key_gain", "output_attn_res_norm.weight"),
    ("mixer_site.norm.", "input_layernorm."),
    ("mixer_site.query", "self_attention_res_proj.weight"),
    ("mixer_site.key_gain", "self_attention_res_norm.weight"),
    ("ffn_site.norm.", "post_attention_layernorm."),
    ("ffn_site.query", "mlp_res_proj.weight"),
    ("ffn_site.key_gain", "mlp_res_norm.weight"),
    (".mixer.", ".self_attn."),
    ("router.weight", "gate.weight"),
    ("router.bias", "gate.e_score_correction_bias"),
    ("latent_down.", "routed_expert_down_proj."),
    ("latent_norm.", "routed_expert_norm."),
    ("latent_up.", "routed_expert_up_proj."),
    (".experts.gate_proj", ".experts.{expert}.w1.weight"),
    (".experts.up_proj", ".experts.{expert}.w3.weight"),
    (".experts.down_proj", ".experts.{expert}.w2.weight"),
)
ALWAYS_FLOAT32 = ("conv1d.weight", "A_log", "dt_bias", "o_norm.weight", "router.bias")


def official_name(name: str, config: ModelConfig) -> str:
    """The official name of one of our tensors; for stacked experts, with `{expert}` to fill in."""
    prefix = "language_model." if config.vision_config and not name.startswith("vision.") else ""
    if match := re.match(r"backbone\.layers\.(\d+)\.", name):
        mixer, feed_forward = config.mixers[int(match[1])], config.feed_forwards[int(match[1])]
        name = name.replace(".ffn.", ".block_sparse_moe." if feed_forward == "moe" else ".mlp.")
        # The second factor of a low-rank projection has a name of its own.
        if mixer == "mla" and config.q_lora_rank:
            name = name.replace(".q_proj.", ".q_b_proj.")
        if mixer == "kda" and not config.linear_attn_config.use_full_rank_gate:
            name = name.replace(".g_proj.", ".g_b_proj.")
    for ours, theirs in RENAMES:
        name = name.replace(ours, theirs)
    return prefix + name


def to_official(model: K3, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in _stored_tensors(model).items():
        theirs = official_name(name, model.config)
        if "{expert}" in theirs and model.config.expert_quantization:
            for expert, matrix in enumerate(tensor.cpu()):  # From the master weights, whatever `dtype` is.
                stem = theirs.format(expert=expert)
                yield from zip((f"{stem}_packed", f"{stem}_scale"), encode_mxfp4(matrix), strict=True)
            continue
        tensor = tensor.to("cpu", torch.float32 if name.endswith(ALWAYS_FLOAT32) else dtype)
        if "{expert}" in theirs:
            yield from ((theirs.format(expert=expert), matrix.clone()) for expert, matrix in enumerate(tensor))
        else:
            yield theirs, (tensor[None] if name.endswith("_site.query") else tensor).contiguous()


def from_official(config: ModelConfig, names: Collection[str], read: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """Our state dict from the stored tensors `names`. Each must be used, and have the shape that `config` implies."""
    with torch.device("meta"):
        expected = _stored_tensors(K3(config))
    unused = set(names)

    def take(name: str, shape: torch.Size) -> Tensor:
        # What is quantised shows in the names alone: the ignore list of quantization_config is incomplete.
        parts = [f"{name}_packed", f"{name}_scale"] if f"{name}_packed" in names else [name]
        if missing := [part for part in parts if part not in names]:
            raise ModelError(f"the checkpoint has no tensor {missing[0]}, which config.json calls for")
        unused.difference_update(parts)
        # bfloat16 holds every MXFP4 value exactly.
        tensor = read(name) if parts == [name] else decode_mxfp4(*map(read, parts)).bfloat16()
        if name.endswith("A_log"):
            tensor = tensor.flatten()[: shape[0]]  # The release pads it with zeros to head_dim.
        elif name.endswith("res_proj.weight"):
            tensor = tensor.flatten()
        if tensor.shape != shape:
            raise ModelError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor

    state = {}
    for name, like in expected.items():
        theirs = official_name(name, config)
        if "{expert}" in theirs:
            state[name] = torch.stack([take(theirs.format(expert=e), like.shape[1:]) for e in range(len(like))])
        else:
            state[name] = take(theirs, like.shape)
    if config.tie_word_embeddings:
        state["lm_head.weight"] = state["embed_tokens.weight"]
        unused.discard(official_name("lm_head.weight", config))
    if unused:
        raise ModelError(
            f"config.json has no place for {len(unused)} of the checkpoint's tensors, such as {min(unused)}"
        )
    return state


def _stored_tensors(model: K3) -> dict[str, Tensor]:
    """Everything but a tied head and the MTP layer, which the release leaves out too."""
    left_out = ("mtp.", "lm_head.") if model.config.tie_word_embeddings else ("mtp.",)
    return {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(left_out)}
