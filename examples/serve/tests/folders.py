"""Writes `serving/fixtures/tiny`, a folder that sentence-transformers saves, and `folders.jsonl`.

Each line of `folders.jsonl` is a case: the files that it replaces in that folder, and the
embeddings that sentence-transformers then gives for the texts on the first line.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import BertConfig, BertModel, BertTokenizer

FIXTURES = Path(__file__).parent / "serving/fixtures"
TINY = FIXTURES / "tiny"
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a cat Cat ##s cafe café query : sat on the mat 雨 天 [ ]"
TEXTS = ["cat", " Cats sat [SEP] café 雨天 ", "query " + "a cat sat on the mat " * 5]
WIDTH = 4
POOLING = "1_Pooling/config.json"
MODEL = "config_sentence_transformers.json"
MODULE = "sentence_bert_config.json"
TOKENIZER = "tokenizer_config.json"
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
OLD_MODES = ["lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "max_tokens", "cls_token"]
Files = dict[str, Any]


def save_tiny() -> None:
    torch.manual_seed(0)
    vocabulary = {word: index for index, word in enumerate(WORDS.split())}
    config = BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=WIDTH,
        intermediate_size=8,
        num_attention_heads=2,
        num_hidden_layers=1,
        max_position_embeddings=24,
    )
    with tempfile.TemporaryDirectory() as folder:
        BertModel(config).save_pretrained(folder)
        BertTokenizer(vocabulary).save_pretrained(folder)
        model = SentenceTransformer(
            modules=[
                modules.Transformer(folder, max_seq_length=16),
                modules.Pooling(WIDTH),
                modules.Dense(WIDTH, WIDTH, use_residual=True),
                modules.LayerNorm(WIDTH),
                modules.Dropout(),
                modules.Dense(WIDTH, 3, bias=False, use_residual=True),
                modules.Normalize(),
            ]
        )
    for name, parameter in model.named_parameters():
        is_scale = name.lower().endswith("norm.weight")
        torch.nn.init.normal_(parameter, float(is_scale), 0.2 if is_scale else 0.6)
    shutil.rmtree(TINY, ignore_errors=True)
    model.save(str(TINY), create_model_card=False)


def changed(file: str, *dropped: str, **keys: Any) -> Files:
    saved = json.loads((TINY / file).read_text())
    return {file: {key: saved[key] for key in saved if key not in dropped} | keys}


def old_modules(*paths: str) -> Files:
    """Lists the Transformer, the Pooling and the modules at `paths` under their old class names."""
    entries = [
        {"name": f"module {path}", "path": path, "type": f"sentence_transformers.models.{kind}"}
        for path in ["", "1_Pooling", *paths]
        for kind in [path[2:] or "Transformer"]
    ]
    return {"modules.json": entries}


def cases() -> dict[str, Files]:
    prompt = changed(MODEL, prompts={"q": "query: "}, default_prompt_name="q")
    old_pooling = {f"pooling_mode_{mode}": True for mode in OLD_MODES}
    cased = changed(TOKENIZER, do_lower_case=False)
    found = {
        "as saved": {},
        "prompt": prompt,
        "unused prompt": changed(MODEL, prompts={"q": "query: "}),
        "truncate_dim": changed(MODEL, truncate_dim=2),
        "large truncate_dim": changed(MODEL, truncate_dim=99),
        "old modules": old_modules("2_Dense", "6_Normalize") | {"6_Normalize/config.json": None},
        "max_seq_length": {MODULE: {"max_seq_length": 20, "do_lower_case": False}},
        "no length": changed(TOKENIZER, model_max_length=int(1e30)),
        "left truncation": changed(TOKENIZER, truncation_side="left"),
        "cased": cased,
        "lowered by the module": cased | changed(MODULE, do_lower_case=True),
        "accents": changed(TOKENIZER, strip_accents=False),
        "Chinese words": changed(TOKENIZER, tokenize_chinese_chars=False),
        "split special tokens": changed(TOKENIZER, split_special_tokens=True),
        "generic class": changed(
            TOKENIZER, do_lower_case=False, tokenizer_class="PreTrainedTokenizerFast"
        ),
        "default config": changed("config.json", "hidden_act", "layer_norm_eps", "type_vocab_size"),
        "epsilon": changed("config.json", layer_norm_eps=0.1),
    }
    for name, files in {
        "all modes": changed(POOLING, pooling_mode=MODES[::-1]),
        "old modes": {POOLING: {"word_embedding_dimension": WIDTH} | old_pooling},
        "no mode": {POOLING: {"word_embedding_dimension": WIDTH, "pooling_mode_cls_token": False}},
        "prompt left out": prompt | changed(POOLING, pooling_mode=MODES, include_prompt=False),
        "no prompt to leave out": changed(POOLING, include_prompt=False),
    }.items():
        found[name] = old_modules() | files
    for name in ["gelu_new", "relu", "silu", "tanh", "sigmoid", "linear"]:
        found[name] = old_modules() | changed("config.json", hidden_act=name)
    for name in ["Identity", "GELU", "ReLU", "Sigmoid", "SiLU"]:
        options = {"activation_function": f"torch.nn.{name}"}
        found[name] = old_modules("2_Dense") | changed("2_Dense/config.json", **options)
    found["plain Dense"] = old_modules("2_Dense") | {
        "2_Dense/config.json": {"in_features": WIDTH, "out_features": WIDTH}
    }
    return found


def embed(files: Files) -> list[list[float]]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = shutil.copytree(TINY, Path(temporary) / "model")
        for file, content in files.items():
            (folder / file).unlink()
            if content is not None:
                (folder / file).write_text(json.dumps(content))
        rows = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    return [[round(float(value), 6) for value in row] for row in rows]


def main() -> None:
    save_tiny()
    lines = [{"name": name, "files": it, "embeddings": embed(it)} for name, it in cases().items()]
    text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in [TEXTS, *lines])
    (FIXTURES / "folders.jsonl").write_text(text)


if __name__ == "__main__":
    main()
