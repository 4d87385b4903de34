"""Writes `fixtures`: a tiny Llama, and in `configs.jsonl` what `transformers` makes of its variants.

Each line is a case: the keys that it sets or drops in `config.json`, the tensors that it drops or
takes from `extras.safetensors`, the prompt as repeated pieces, the greedy continuation, and the
perplexity of the prompt's first window.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

FIXTURES = Path(__file__).parent / "fixtures"
LETTERS = "abcdefghijklmnop"
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(LETTERS),
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 4,
    "eos_token_id": None,
}
SHORT = [["abcapdkeefgmhnoijlb", 27]]
LONG = [["abc", 300], ["p", 4096]]
MISTRAL = {"model_type": "mistral"}
TIED = {"tie_word_embeddings": True}
LLAMA_3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
BIASES = ["q_proj.bias", "k_proj.bias", "v_proj.bias"]
NORMS = ["q_norm.weight", "k_norm.weight"]
QWEN_2, QWEN_3 = {"model_type": "qwen2"}, {"model_type": "qwen3"}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
CASES: list[dict[str, Any]] = [
    {"name": "defaults"},
    {"name": "tied, with a head of its own", "set": TIED},
    {"name": "tied", "set": TIED, "without": "lm_head.weight"},
    {"name": "tied, with only the head", "set": TIED, "without": "model.embed_tokens.weight"},
    {"name": "no end", "drop": "eos_token_id"},
    {"name": "ends", "set": {"eos_token_id": [5, 14]}},
    {"name": "ends of its generation config", "generation": {"eos_token_id": [5, 14]}},
    {"name": "Mistral's key heads", "set": MISTRAL, "drop": "num_key_value_heads"},
    {"name": "narrow window", "set": MISTRAL | {"sliding_window": 5}},
    {"name": "wide window", "set": MISTRAL | {"sliding_window": 300}},
    {"name": "default window", "set": MISTRAL, "prompt": LONG},
    {"name": "no window", "set": MISTRAL | {"sliding_window": None}, "prompt": LONG},
    {"name": "old linear", "set": {"rope_scaling": {"type": "linear", "factor": 2}}},
    {"name": "new base", "set": {"rope_scaling": {}, "rope_parameters": {"rope_theta": 50}}},
    {"name": "llama3", "set": {"rope_parameters": LLAMA_3, "rope_theta": 1e5}},
    {
        "name": "llama3 with its first context outside",
        "set": {"rope_scaling": LLAMA_3, "original_max_position_embeddings": 64},
    },
    {"name": "epsilon", "set": {"rms_norm_eps": 0.1, "hidden_act": "swish"}},
    {"name": "biases", "set": {"attention_bias": True}, "with": [*BIASES, "o_proj.bias"]},
    {"name": "qwen2", "set": QWEN_2, "with": BIASES},
    {"name": "qwen2, unused window", "set": QWEN_2 | {"sliding_window": 5}, "with": BIASES},
    {
        "name": "qwen2, late window",
        "set": QWEN_2 | WINDOW | {"max_window_layers": 1},
        "with": BIASES,
    },
    {"name": "qwen3", "set": QWEN_3, "with": NORMS},
    {
        "name": "qwen3, early window",
        "set": QWEN_3 | WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
        "with": NORMS,
    },
    {"name": "repetition penalty", "generation": {"repetition_penalty": 1.5}},
]


def save_tiny() -> None:
    torch.manual_seed(0)
    FIXTURES.mkdir(exist_ok=True)
    tensors = LlamaForCausalLM(LlamaConfig(**CONFIG)).state_dict()
    for tensor in tensors.values():
        torch.nn.init.normal_(tensor, float(tensor.ndim == 1), 0.5)
    save_file({name: it.half() for name, it in tensors.items()}, FIXTURES / "model.safetensors")
    sizes = dict(zip([*BIASES, "o_proj.bias", *NORMS], [64, 32, 32, 16, 4, 4], strict=True))
    extras = {
        f"model.layers.{layer}.self_attn.{name}": torch.randn(size) / 2 + (name in NORMS)
        for layer in range(2)
        for name, size in sizes.items()
    }
    save_file(extras, FIXTURES / "extras.safetensors")
    (FIXTURES / "config.json").write_text(json.dumps(CONFIG) + "\n")
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(FIXTURES / "tokenizer.json"), pretty=False)


def run(case: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = shutil.copytree(FIXTURES, Path(temporary) / "model")
        config, tensors = CONFIG | case.get("set", {}), load_file(FIXTURES / "model.safetensors")
        config.pop(case.get("drop", ""), None)
        tensors.pop(case.get("without", ""), None)
        extras, wanted = load_file(FIXTURES / "extras.safetensors"), tuple(case.get("with", []))
        tensors |= {name: it for name, it in extras.items() if name.endswith(wanted)}
        (folder / "config.json").write_text(json.dumps(config))
        if "generation" in case:
            (folder / "generation_config.json").write_text(json.dumps(case["generation"]))
        save_file(tensors, folder / "model.safetensors")
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = case.get("prompt", SHORT)
    ids = torch.tensor([[LETTERS.index(it) for piece, count in prompt for it in piece * count]])
    added = model.generate(ids, do_sample=False, max_new_tokens=24)[0, ids.shape[1] :].tolist()
    ends = model.generation_config.eos_token_id
    if added[-1] in (ends if isinstance(ends, list) else [ends]):
        added.pop()
    result = {"prompt": prompt, "text": "".join(LETTERS[id] for id in added)}
    if prompt == SHORT:
        logits = model(ids[:, :511]).logits[0, 256:]
        loss = torch.nn.functional.cross_entropy(logits, ids[0, 257:512])
        result["perplexity"] = round(loss.exp().item(), 4)
    return case | result


def main() -> None:
    save_tiny()
    results = {case["name"]: run(case) for case in CASES}
    assert results["default window"]["text"] != results["no window"]["text"]
    lines = [json.dumps(result) + "\n" for result in results.values()]
    (FIXTURES / "configs.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
