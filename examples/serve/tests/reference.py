"""Writes `serving/fixtures`: some texts, and their embeddings by sentence-transformers on PyTorch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from sentence_transformers import SentenceTransformer

TEXTS = [
    "cat",
    " ",
    "The ferry leaves at noon, unless the fog stays.",
    "  Leading blanks,\ttabs\r\nand A LINE BREAK.  ",
    "Der Bäcker öffnet früh, obwohl es draußen schneit.",
    "今日は雨ですが、駅まで歩きます。",
    "Поезд опаздывает на двадцать минут.",
    "القطار متأخر اليوم",
    "naïve café 🙂 [SEP] x² ≠ 3.5e-7 \u0000\u200b",
    'fn main() { println!("{}", 6 * 7); }',
    " ".join(f"Lock {index} of the canal lifts a barge." for index in range(9)),
    # Past the 256 tokens at which a text is cut.
    " ".join(f"On day {index} the river rose by {index % 7} inches." for index in range(40)),
]


def main() -> None:
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    folder = Path(__file__).parent / "serving/fixtures"
    cut = model.tokenizer(TEXTS, truncation=True, max_length=model.max_seq_length)
    results = {
        # One batch, so that PyTorch pads all but the longest.
        "embeddings": model.encode(TEXTS, batch_size=len(TEXTS)),
        "tokens": np.array([len(ids) for ids in cut["input_ids"]], np.uint64),
    }
    save_file(results, folder / "pytorch.safetensors")
    (folder / "texts.json").write_text(json.dumps(TEXTS, ensure_ascii=False, indent=1) + "\n")


if __name__ == "__main__":
    main()
