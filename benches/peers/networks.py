"""Published models in PyTorch, each with a batch and with its weights renamed for
`src/networks.rs`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import twins
from torch import Tensor, nn

Arrays = dict[str, Tensor]
Network = tuple[nn.Module, Arrays, Arrays]


class Wrapped(nn.Module):
    """Wraps a `transformers` model as a function from one tensor to another."""

    def __init__(self, model: nn.Module, pick: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.model, self.pick = model.eval(), pick

    def forward(self, x: Tensor) -> Tensor:
        return self.pick(self.model(x))


def pretrained(name: str, **settings: Any) -> Any:
    import transformers

    return transformers.AutoModel.from_pretrained(name, **settings)


def token_ids(model: str, count: int, length: int) -> Tensor:
    import transformers

    text = Path("/usr/share/common-licenses/GPL-3").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"]
    return torch.tensor(ids[: count * length]).reshape(count, length)


def photograph() -> Tensor:
    from matplotlib import cbook, image

    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"), "jpg"))
    scaled = F.interpolate(pixels.permute(2, 0, 1)[None] / 255, (224, 224), mode="area")
    return ((scaled - 0.45) / 0.225).contiguous()


def named(prefix: str, module: nn.Module) -> Arrays:
    return {f"{prefix}.{name}": it for name, it in module.state_dict().items()}


def transformer(blocks: list[list[Any]], norm: nn.Module) -> Arrays:
    """Names a transformer's weights. Each block lists its two norms, then the weight and the
    bias of each of its four linear layers.
    """
    arrays = named("transformer.norm", norm)
    products = ["attention.in_proj_", "attention.out_proj.", "up.", "down."]
    for index, (norm1, norm2, *pairs) in enumerate(blocks):
        prefix = f"transformer.blocks.{index}"
        arrays |= named(f"{prefix}.norm1", norm1) | named(f"{prefix}.norm2", norm2)
        for name, (weight, bias) in zip(products, pairs, strict=True):
            arrays |= {f"{prefix}.{name}weight": weight, f"{prefix}.{name}bias": bias}
    return arrays


def joined(*layers: nn.Linear, gain: Tensor | None = None) -> tuple[Tensor, Tensor]:
    weight = torch.cat([it.weight for it in layers])
    bias = torch.cat([torch.zeros(len(it.weight)) if it.bias is None else it.bias for it in layers])
    return (weight, bias) if gain is None else (weight * gain[:, None], bias * gain)


def linears(module: nn.Module) -> list[nn.Linear]:
    return [it for it in module.modules() if isinstance(it, nn.Linear)]


def minilm() -> Network:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = Wrapped(pretrained(name), lambda it: F.normalize(it.last_hidden_state.mean(1)))
    return model, {}, {"input": token_ids(name, 32, 128)}


def dinov2() -> Network:
    model = pretrained("facebook/dinov2-small")
    blocks = []
    for it in model.encoder.layer:
        *qkv, out, up, down = linears(it)
        scaled = (
            joined(out, gain=it.layer_scale1.lambda1),
            joined(down, gain=it.layer_scale2.lambda1),
        )
        blocks.append([it.norm1, it.norm2, joined(*qkv), scaled[0], joined(up), scaled[1]])
    embeddings = model.embeddings
    # Interpolate the position embeddings once, so that no contender does so in each call.
    positions = embeddings.interpolate_pos_encoding(torch.zeros(1, 257, 384), 224, 224).detach()
    embeddings.position_embeddings = nn.Parameter(positions)
    weights = transformer(blocks, model.layernorm)
    weights |= named("patches", embeddings.patch_embeddings.projection)
    weights |= {"first": embeddings.cls_token, "positions": positions}
    return Wrapped(model, lambda it: it.last_hidden_state), weights, {"input": photograph()}


def whisper() -> Network:
    import transformers

    model = pretrained("openai/whisper-tiny").encoder
    blocks = []
    for it in model.layers:
        own, norms = it.self_attn, [it.self_attn_layer_norm, it.final_layer_norm]
        qkv = joined(own.q_proj, own.k_proj, own.v_proj)
        blocks.append([*norms, qkv, *map(joined, [own.out_proj, it.fc1, it.fc2])])
    weights = transformer(blocks, model.layer_norm) | {"positions": model.embed_positions.weight}
    weights |= named("conv1", model.conv1) | named("conv2", model.conv2)
    # A voice-like sound: harmonics whose pitch and loudness waver, over some noise.
    time = np.arange(30 * 16_000) / 16_000
    phase = 2 * np.pi * (140 * time + 12 * np.sin(2.3 * time))
    sound = sum(np.sin(k * phase) / k for k in range(1, 20)) * np.sin(7 * time) ** 2
    sound = 0.1 * sound + np.random.default_rng(0).normal(0, 0.003, len(time))
    features = transformers.WhisperFeatureExtractor()(sound, sampling_rate=16_000)
    x = torch.tensor(np.array(features["input_features"]))
    return Wrapped(model, lambda it: it.last_hidden_state), weights, {"input": x}


def resnet50() -> Network:
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    weights = named("stem.0", model.conv1) | named("stem.1", model.bn1) | named("fc", model.fc)
    for index, it in enumerate([*model.layer1, *model.layer2, *model.layer3, *model.layer4]):
        units = [(it.conv1, it.bn1), (it.conv2, it.bn2), (it.conv3, it.bn3)]
        weights |= named(
            f"blocks.{index}.units", nn.Sequential(*(nn.Sequential(*u) for u in units))
        )
        weights |= named(f"blocks.{index}.downsample", it.downsample) if it.downsample else {}
    return model, weights, {"input": photograph()}


def distilgpt2() -> Network:
    import transformers

    name = "distilbert/distilgpt2"
    off = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "use_cache": False}
    whole = transformers.AutoModelForCausalLM.from_pretrained(name, **off)
    model, blocks = whole.transformer, []
    for it in model.h:
        products = [it.attn.c_attn, it.attn.c_proj, it.mlp.c_fc, it.mlp.c_proj]
        blocks.append([it.ln_1, it.ln_2, *((one.weight.T, one.bias) for one in products)])
    weights = transformer(blocks, model.ln_f) | named("tokens", model.wte)
    ids = token_ids(name, 4, 129)
    batch = {"input": ids[:, :-1].contiguous(), "labels": ids[:, 1:].contiguous()}
    return Wrapped(whole, lambda it: it.logits), weights | {"positions": model.wpe.weight}, batch


def resnet18() -> Network:
    model = twins.ResNet()
    batch = {"input": torch.randn(8, 3, 224, 224), "labels": torch.randint(1000, (8,))}
    return model, dict(model.state_dict()), batch


def gpt() -> Network:
    model, ids = twins.Gpt(65), torch.randint(65, (2, 12, twins.CONTEXT))
    weights = {
        name.replace("project.", "attention.in_proj_").replace("join", "attention.out_proj"): it
        for name, it in model.state_dict().items()
    }
    return model, weights, {"input": ids[0], "labels": ids[1]}


ALL = {it.__name__: it for it in (minilm, dinov2, whisper, resnet50, distilgpt2, resnet18, gpt)}
