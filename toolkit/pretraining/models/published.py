"""ViTs that transformers saved, under timm's names. Reading the file directly spares the dependency."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from toolkit.common.errors import InputError
from toolkit.pretraining.models.encoder import EncoderSpec

_RENAMINGS = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.patch_embeddings\.projection": "network.patch_embed.proj",
    r"^embeddings\.position_embeddings": "network.pos_embed",
    r"^embeddings\.cls_token": "network.cls_token",
    r"^encoder\.layer\.": "network.blocks.",
    r"^layernorm\.": "network.norm.",
    r"^decoder\.decoder_embed": "decoder.project",
    r"^decoder\.decoder_(layers|encoder\.layer)": "decoder.blocks",
    r"^decoder\.decoder_norm": "decoder.norm",
    r"^decoder\.decoder_pred": "decoder.to_pixels",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_NOT_NEEDED = ("classifier.", "pooler.", "embeddings.mask_token", "decoder.decoder_pos_embed")


def published_spec(name: str, config: Mapping[str, Any], preprocessing: Mapping[str, Any]) -> EncoderSpec:
    kind = config["model_type"]
    if kind not in ("vit", "vit_mae", "dinov2") or config.get("use_swiglu_ffn") or config["hidden_act"] != "gelu":
        raise InputError(
            f"encoder.name: {name} is a transformers model of type {kind}, and only plain ViT, ViTMAE and DINOv2 are "
            "read from that format. Use its timm name."
        )
    width, side = config["hidden_size"], config["image_size"]
    arguments = {
        "img_size": [side, side],
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": config["mlp_ratio"] if kind == "dinov2" else config["intermediate_size"] / width,
        "qkv_bias": config.get("qkv_bias", True),
    }
    if kind == "dinov2":
        arguments["init_values"] = config["layerscale_value"]
    if not {"image_mean", "image_std"} <= preprocessing.keys():
        raise InputError(f"encoder.name: {name} has no preprocessor_config.json with image_mean and image_std. Add it.")
    mean, std = (tuple(preprocessing[key]) for key in ("image_mean", "image_std"))
    return EncoderSpec("vit_base_patch16_224", arguments, (side, side), mean, std, config["layer_norm_eps"])


def published_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under `network.` for the encoder, and `decoder.` for an MAE's decoder."""
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMINGS.items():
            name = re.sub(pattern, replacement, name)
        if not name.startswith(_NOT_NEEDED):
            renamed[name] = tensor
    for name in [name for name in renamed if ".attn.query." in name]:
        parts = [renamed.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        renamed[name.replace("query", "qkv")] = torch.cat(parts)
    return renamed
