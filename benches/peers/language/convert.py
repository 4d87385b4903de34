"""Converts a Llama model from the hub to GGUF files, with llama.cpp's own writer and quantiser."""

import ctypes
import json
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401 (it lets NumPy hold bf16)
import numpy as np
from safetensors import safe_open

FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8": gguf.LlamaFileType.MOSTLY_Q8_0,
    "q6k": gguf.LlamaFileType.MOSTLY_Q6_K,
    "q4k": gguf.LlamaFileType.MOSTLY_Q4_K_M,
    "q4km": gguf.LlamaFileType.MOSTLY_Q4_K_M,
    "q4": gguf.LlamaFileType.MOSTLY_Q4_0,
    "q5km": gguf.LlamaFileType.MOSTLY_Q5_K_M,
    "q5k": gguf.LlamaFileType.MOSTLY_Q5_K_M,
    "q5": gguf.LlamaFileType.MOSTLY_Q5_0,
    "q5_1": gguf.LlamaFileType.MOSTLY_Q5_1,
    "q4_1": gguf.LlamaFileType.MOSTLY_Q4_1,
    "q3km": gguf.LlamaFileType.MOSTLY_Q3_K_M,
    "q2k": gguf.LlamaFileType.MOSTLY_Q2_K,
    "iq4nl": gguf.LlamaFileType.MOSTLY_IQ4_NL,
    "iq4xs": gguf.LlamaFileType.MOSTLY_IQ4_XS,
}


class Override(ctypes.Structure):
    """llama.cpp's `llama_model_tensor_override`. An empty entry terminates a list of them."""

    _fields_ = [("pattern", ctypes.c_char_p), ("type", ctypes.c_int)]


# Forces `ffn_down` to Q2_K. llama.cpp's default mix would give that matrix more bits, and in a
# small model no other matrix has a row length that is a multiple of Q2_K's block size.
Q2_K_DOWN = (Override * 2)(Override(b"ffn_down", gguf.GGMLQuantizationType.Q2_K))


def file_of(model: Path, weights: str, folder: Path) -> Path:
    """Returns the path of the GGUF file with these weights, and creates the file if needed."""
    path, partial = folder / f"{weights}.gguf", folder / f"{weights}.partial"
    if path.exists():
        return path
    if weights == "bf16":
        write(model, partial)
    else:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = FILE_TYPES[weights]
        if weights in ("q4k", "q5k"):
            # Match the block types of `generate`. By default, llama.cpp gives some layers more
            # bits.
            options.pure = True
            options.token_embedding_type = options.output_tensor_type = (
                gguf.GGMLQuantizationType.Q6_K
            )
        if weights == "q2k":
            options.tt_overrides = ctypes.cast(Q2_K_DOWN, type(options.tt_overrides))
        source = bytes(file_of(model, "bf16", folder))
        if llama_cpp.llama_model_quantize(source, bytes(partial), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp failed to quantise the model to {weights}")
    return partial.rename(path)


def write(model: Path, path: Path) -> None:
    config = json.loads((model / "config.json").read_text())
    file = gguf.GGUFWriter(path, "llama")
    file.add_block_count(config["num_hidden_layers"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(config["num_attention_heads"])
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_freq_base(config["rope_theta"])
    file.add_bos_token_id(config["bos_token_id"])
    file.add_eos_token_id(config["eos_token_id"])
    add_vocabulary(file, model)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    width = config["hidden_size"] // config["num_attention_heads"]
    with safe_open(model / "model.safetensors", "numpy") as tensors:
        for name in sorted(tensors.keys()):
            values = tensors.get_tensor(name)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp's rotary embedding pairs neighbouring elements, whereas transformers
                # pairs the two halves of a head.
                halves = values.reshape(-1, 2, width // 2, values.shape[1])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            own = str(names.get_name(name, [".weight"]))
            if values.ndim == 1:
                file.add_tensor(own, values.astype(np.float32))
            else:
                bits = values.astype("bfloat16").view(np.uint8)
                file.add_tensor(own, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def add_vocabulary(file: gguf.GGUFWriter, model: Path) -> None:
    """Writes the vocabulary. Only the tokenizer of the SmolLM models is supported."""
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    ids, special = tokenizer["model"]["vocab"], {it["content"] for it in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    kinds = [gguf.TokenType.CONTROL if it in special else gguf.TokenType.NORMAL for it in tokens]
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    file.add_token_types(kinds)
    file.add_token_merges(tokenizer["model"]["merges"])
    file.add_add_bos_token(False)
