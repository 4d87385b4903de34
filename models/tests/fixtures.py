"""Writes `fixtures`: small random models that `transformers` makes, and what it computes with them.

`chat` is a Qwen3 with a token for each byte. `chats.json` has the prompts that some templates make,
and the greedy answer. `encoders.json` has the embeddings of the other folders.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FIXTURES = Path(__file__).parent / "fixtures"
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
TEMPLATES = [
    (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # Python's methods, a namespace, loop controls, and the whitespace around blocks.
    """{%- set seen = namespace(count=0) %}
    {% for m in messages[::-1] %}
        {% if m['role'] == 'system' or tools is not none %}{% continue %}{% endif %}
        {% set seen.count = seen.count + 1 %}
{{ '<|im_' + 'start|>' + m.role.title() }} {{ m.content.split('</think>')[-1].strip() | tojson }}
    {% endfor %}
{{ seen.count }}{{ strftime_now('%%') }}{{ bos_token }}{{ eos_token }}
""",
]
MESSAGES = [
    {"role": "system", "content": "Be brief & {{ kind }}."},
    {"role": "user", "content": " Is 1 + 1 two? "},
    {"role": "assistant", "content": "Hm.</think>\nYes."},
    {"role": "user", "content": 'A "b"'},
]
TEXTS = ["cat", " A cat <pad> sat, <mask> é ", "a cat sat on the mat " * 40]
WORDS = ["a", "cat", "sat", "on", "the", "mat"]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def randomise(model: torch.nn.Module, deviation: float) -> None:
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float(name.lower().endswith("norm.weight")), deviation)


def write_chat() -> None:
    plain = Tokenizer(models.BPE({byte: id for id, byte in enumerate(BYTES)}, []))
    plain.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.decoder = decoders.ByteLevel()
    plain.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer: Any = transformers.TokenizersBackend(
        tokenizer_object=plain, eos_token="<|im_end|>", chat_template=TEMPLATES[0]
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 2}
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer),
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=1024,
        **sizes,
    )
    model: Any = transformers.Qwen3ForCausalLM(config)
    randomise(model, 0.3)
    model.half().save_pretrained(FIXTURES / "chat")
    tokenizer.save_pretrained(FIXTURES / "chat")
    plain.save(str(FIXTURES / "chat/tokenizer.json"), pretty=False)
    model, cases = model.float(), []
    for template in TEMPLATES:
        prompt = tokenizer.apply_chat_template(
            MESSAGES, chat_template=template, add_generation_prompt=True, return_dict=False
        )
        ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)
        answer = ids[0, len(prompt) :].tolist()
        cases.append({"template": template, "prompt": prompt, "answer": answer})
    (FIXTURES / "chats.json").write_text(json.dumps(cases) + "\n")


def write_encoders() -> None:
    def numbered(tokens: list[str]) -> dict[str, int]:
        return {token: id for id, token in enumerate(SPECIAL + tokens)}

    pieces = [(token, -1.0) for token in SPECIAL + [f"▁{word}" for word in WORDS]]
    tokenizers: dict[str, Any] = {
        "roberta": transformers.RobertaTokenizer(numbered([*BYTES, "at"]), [("a", "t")]),
        "xlm-roberta": transformers.XLMRobertaTokenizer(pieces),
        "mpnet": transformers.MPNetTokenizer(numbered(["[UNK]", *WORDS])),
    }
    sizes = {"hidden_size": 4, "intermediate_size": 8, "num_attention_heads": 2}
    found = {}
    for family, tokenizer in tokenizers.items():
        config = transformers.AutoConfig.for_model(
            family, vocab_size=len(tokenizer), num_hidden_layers=2, max_position_embeddings=162
        )
        config.update(sizes)
        with tempfile.TemporaryDirectory() as folder:
            transformers.AutoModel.from_config(config).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            parts = [modules.Transformer(folder, max_seq_length=160), modules.Pooling(4)]
            model = SentenceTransformer(modules=parts)
        randomise(model, 0.6)
        model.save(str(FIXTURES / family), create_model_card=False)
        path = FIXTURES / family / "tokenizer.json"
        path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False) + "\n")
        found[family] = SentenceTransformer(str(FIXTURES / family)).encode(TEXTS).tolist()
    (FIXTURES / "encoders.json").write_text(json.dumps([TEXTS, found]) + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    write_chat()
    write_encoders()
