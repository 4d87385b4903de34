"""Samples architectures from timm, torchvision and `transformers`, with random weights."""

import dataclasses
import itertools
import random
from collections.abc import Iterator
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch.utils.flop_counter import FlopCounterMode

# Larger models would make a census take hours.
MOST_PARAMETERS = 32e6
MOST_FLOPS = 10e9
# A large batch of images is sized so that its forward pass takes about this many FLOPs.
BATCH_FLOPS = 12e9
VOCABULARY = 8000

TEXT = [
    "albert",
    "bert",
    "bloom",
    "convbert",
    "deberta-v2",
    "distilbert",
    "electra",
    "gemma",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mobilebert",
    "modernbert",
    "mpnet",
    "olmo2",
    "opt",
    "phi",
    "qwen2",
    "qwen3",
    "roberta",
    "roformer",
    "squeezebert",
    "starcoder2",
    "t5",
]
SOUND = [
    "audio-spectrogram-transformer",
    "data2vec-audio",
    "hubert",
    "sew",
    "speech_to_text",
    "unispeech",
    "wav2vec2",
    "wav2vec2-bert",
    "wav2vec2-conformer",
    "wavlm",
    "whisper",
]
# The sources of models are used round-robin, in this order.
SOURCES = ["timm", "text", "torchvision", "timm", "sound", "timm", "text"]


@dataclasses.dataclass(frozen=True)
class Case:
    source: str
    architecture: str
    # The shape of the model's one input.
    shape: tuple[int, ...]
    # For `transformers`: the number of layers, the number of heads, and the width of a head.
    size: tuple[int, ...] = ()

    def __str__(self) -> str:
        parts = [self.architecture, *("x".join(map(str, it)) for it in (self.size, self.shape))]
        return " ".join(filter(None, parts))

    def input(self) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        if self.source == "text":
            return torch.randint(5, VOCABULARY, self.shape, generator=generator)
        return torch.randn(self.shape, generator=generator)

    def blank_model(self) -> torch.nn.Module:
        if self.source == "timm":
            return FirstOutput(timm.create_model(self.architecture))
        if self.source == "torchvision":
            # The auxiliary classifiers would run in PyTorch, but be left out of the export.
            has_heads = self.architecture in ("googlenet", "inception_v3")
            options = {"aux_logits": False, "init_weights": False} if has_heads else {}
            return FirstOutput(torchvision.models.get_model(self.architecture, **options))
        model = transformers.AutoModel.from_config(self.config())
        return FirstOutput(model.get_encoder() if model.config.is_encoder_decoder else model)

    def config(self) -> Any:
        """Architectures name their sizes differently, so this sets only the names that exist."""
        layers, heads, head = self.size
        width, defaults = heads * head, transformers.AutoConfig.for_model(self.architecture)
        sizes = {
            "hidden_size embedding_size": width,
            "intermediate_size hidden_dim ffn_dim encoder_ffn_dim d_ff": 4 * width,
            "word_embed_proj_dim": width,
            "num_hidden_layers": layers,
            "num_attention_heads decoder_attention_heads": heads,
            "num_key_value_heads": heads // 2,
            "head_dim d_kv": head,
            "vocab_size": VOCABULARY,
            "pad_token_id": 1,
            "use_cache apply_spec_augment": False,
            "layerdrop encoder_layerdrop mask_time_prob": 0.0,
            "conv_dim": [width // 2] * len(getattr(defaults, "conv_dim", [])),
            "max_source_positions": self.shape[-1] // 2 if self.architecture == "whisper" else 512,
            "max_length": self.shape[1],
        }
        known = {
            name: value
            for names, value in sizes.items()
            for name in names.split()
            if hasattr(defaults, name)
        }
        rates = {name: 0.0 for name in vars(defaults) if "dropout" in name or "pdrop" in name}
        return transformers.AutoConfig.for_model(self.architecture, **known, **rates)

    def model(self) -> torch.nn.Module:
        """Builds the model in training mode, without dropout. Each process gets the same
        weights.
        """
        torch.manual_seed(0)
        model = self.blank_model().train()
        with torch.no_grad():
            # Perturb biases and scales. They start out equal or at 0, so an exporter would merge or
            # remove them.
            for vector in (it for it in model.parameters() if it.dim() == 1):
                vector.add_(torch.randn_like(vector), alpha=0.1)
        for layer in model.modules():
            for rate in ("p", "drop_prob", "drop_rate", "dropout", "attention_dropout"):
                if isinstance(getattr(layer, rate, None), float):
                    setattr(layer, rate, 0.0)
        return model


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> Any:
        y = self.model(x)
        return y if isinstance(y, torch.Tensor) else y[0]


def batch_norms(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [it for it in model.modules() if hasattr(it, "running_var")]


def calibrate(model: torch.nn.Module, x: torch.Tensor) -> None:
    """Sets the running statistics of batch norms from one batch. With the default statistics, a
    deep network's activations vanish or explode.
    """
    norms = batch_norms(model)
    for norm in norms:
        norm.momentum = 1.0  # type: ignore[assignment]
    if norms:
        with torch.no_grad():
            model(torch.randn(4, *x.shape[1:]))


def image_case(source: str, name: str, is_large: bool) -> Case | None:
    """Returns None if the model is too large."""
    side = 224
    if source == "timm" and (config := timm.models.get_pretrained_cfg(name)):
        side = config.input_size[-1]
    single = Case(source, name, (1, 3, side, side))
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = single.blank_model().eval()
        if sum(it.numel() for it in model.parameters()) > MOST_PARAMETERS:
            return None
        model(torch.empty(single.shape))
    if (flops := counter.get_total_flops()) > MOST_FLOPS:
        return None
    batch = min(max(round(BATCH_FLOPS / flops), 2), 16) if is_large else 1
    return Case(source, name, (batch, 3, side, side))


def sequence_case(source: str, name: str, is_large: bool, rng: random.Random) -> Case:
    size = (rng.choice([2, 3, 4]), rng.choice([4, 6, 8]), rng.choice([32, 48, 64]))
    batch, length = 1, rng.randrange(8, 64)
    if is_large:
        length = rng.randrange(64, 500)
        batch = 1000 // length
    # Audio inputs are waveforms or mel spectrograms, sized so that the encoder sees about `length`
    # positions.
    shapes = {
        "audio-spectrogram-transformer": (batch, length + 16, 128),
        "speech_to_text": (batch, 4 * length, 80),
        "wav2vec2-bert": (batch, length, 160),
        "whisper": (batch, 80, 2 * length),
    }
    samples = (-(-batch // 2), 320 * length + 80)
    shape = (batch, length) if source == "text" else shapes.get(name, samples)
    return Case(source, name, shape, size)


def families(source: str) -> list[list[str]]:
    """Returns the source's model names, grouped by architecture, such as ResNet."""
    if source == "timm":
        return [timm.list_models(module=it) for it in timm.models.list_modules()]
    if source == "torchvision":
        names = torchvision.models.list_models(torchvision.models)
        by_module = itertools.groupby(
            names, lambda it: torchvision.models.get_model_builder(it).__module__
        )
        return [list(group) for _, group in by_module]
    return [[name] for name in (TEXT if source == "text" else SOUND)]


def draw(seed: int) -> Iterator[Case]:
    """Yields cases with small and large inputs in turn. No source repeats an architecture."""
    rng = random.Random(seed)
    left = {it: rng.sample(families(it), len(families(it))) for it in dict.fromkeys(SOURCES)}
    for source, is_large in zip(itertools.cycle(SOURCES), itertools.cycle([False, True])):
        case = None
        while case is None and left[source]:
            names = [it for it in left[source].pop() if not it.startswith("test_")]
            for name in rng.sample(names, min(len(names), 3)):
                if source in ("text", "sound"):
                    case = sequence_case(source, name, is_large, rng)
                elif case is None:
                    try:
                        case = image_case(source, name, is_large)
                    except (RuntimeError, NotImplementedError):
                        continue  # It does not run on the meta device, so its size is unknown.
        if case:
            yield case
        elif not any(left.values()):
            return
