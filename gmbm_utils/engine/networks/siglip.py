"""SigLIP's image tower in timm's layers, so that a model on it needs no further package."""

from dataclasses import astuple, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmbm_utils.engine.core.settings import SIGLIP
from gmbm_utils.engine.networks.weights import read_weights


@dataclass(frozen=True)
class Tower:
    """SigLIP's image architecture, as the backbone's name in an exported model spells it."""

    width: int = 768
    depth: int = 12
    heads: int = 12
    hidden: int = 3072
    patch: int = 16
    size: int = 224
    resample: str = "bicubic"

    @property
    def name(self) -> str:
        return SIGLIP if self == Tower() else "siglip/" + "-".join(map(str, astuple(self)))

    @classmethod
    def named(cls, name: str) -> "Tower":
        if name == SIGLIP:
            return cls()
        *numbers, resample = name.removeprefix("siglip/").split("-")
        width, depth, heads, hidden, patch, size = map(int, numbers)
        return cls(width, depth, heads, hidden, patch, size, resample)

    def build(self, size: int, weights: str | None) -> nn.Module:
        from timm.models.vision_transformer import VisionTransformer

        vit = VisionTransformer(
            img_size=self.size,
            patch_size=self.patch,
            num_classes=0,
            global_pool="map",
            embed_dim=self.width,
            depth=self.depth,
            num_heads=self.heads,
            mlp_ratio=(self.hidden + 0.5) / self.width,  # timm rounds the product down
            class_token=False,
            act_layer="gelu_tanh",
        )
        if weights:
            vit.load_state_dict(_in_timms_names(read_weights(weights), self.depth))
        return _Unit(vit)


class _Unit(nn.Module):
    """An image tower with vectors of length 1, so that a head can hold cosines with phrases."""

    def __init__(self, vit: nn.Module) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(self.vit(images).float())


def _in_timms_names(whole: dict[str, Tensor], depth: int) -> dict[str, Tensor]:
    hub = {name.removeprefix("vision_model."): x for name, x in whole.items()}
    state = {
        "pos_embed": hub["embeddings.position_embedding.weight"][None],
        "attn_pool.latent": hub["head.probe"],
    }
    renamed = {
        "patch_embed.proj": "embeddings.patch_embedding",
        "norm": "post_layernorm",
        "attn_pool.proj": "head.attention.out_proj",
        "attn_pool.norm": "head.layernorm",
        **{f"attn_pool.mlp.{x}": f"head.mlp.{x}" for x in ("fc1", "fc2")},
    }
    in_a_block = {"attn.proj": "self_attn.out_proj", "norm1": "layer_norm1", "norm2": "layer_norm2"}
    for kind in ("weight", "bias"):
        state |= {f"{ours}.{kind}": hub[f"{theirs}.{kind}"] for ours, theirs in renamed.items()}
        query, *others = hub[f"head.attention.in_proj_{kind}"].chunk(3)
        state |= {f"attn_pool.q.{kind}": query, f"attn_pool.kv.{kind}": torch.cat(others)}
        for number in range(depth):
            block, layer = f"blocks.{number}", f"encoder.layers.{number}"
            parts = [hub[f"{layer}.self_attn.{x}_proj.{kind}"] for x in "qkv"]
            state[f"{block}.attn.qkv.{kind}"] = torch.cat(parts)
            for ours, theirs in (in_a_block | {x: x for x in ("mlp.fc1", "mlp.fc2")}).items():
                state[f"{block}.{ours}.{kind}"] = hub[f"{layer}.{theirs}.{kind}"]
    return state
