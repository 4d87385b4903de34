"""Runs llama.cpp on the workloads of `generate` and `batch`, with the same options and output."""

import argparse
import ctypes
import resource
import time
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
import numpy.typing as npt

WINDOW = 512
CHAT_PROMPT = 128
Logits = npt.NDArray[np.float32]


class Model:
    def __init__(self, options: argparse.Namespace) -> None:
        loading = llama.llama_model_default_params()
        # Do not map the file, or each matrix that llama.cpp repacks would be in memory twice.
        loading.load_mode = llama.LLAMA_LOAD_MODE_NONE
        model: Any = llama.llama_model_load_from_file(options.model.encode(), loading)
        self.vocabulary: Any = llama.llama_model_get_vocab(model)
        text = options.file.read_bytes()
        ids = (llama.llama_token * len(text))()
        count = llama.llama_tokenize(self.vocabulary, text, len(text), ids, len(ids), True, True)
        self.ids: list[int] = ids[:count]

        running = llama.llama_context_default_params()
        running.n_batch = running.n_ubatch = WINDOW
        length = CHAT_PROMPT if options.chats else count
        running.n_seq_max = options.chats or 1
        running.n_ctx = (
            WINDOW if options.perplexity else (length + options.tokens) * running.n_seq_max
        )
        running.n_threads = running.n_threads_batch = options.threads
        running.flash_attn_type = int(options.flash)
        self.context: Any = llama.llama_init_from_model(model, running)
        self.batch = llama.llama_batch_init(running.n_batch, 0, 1)

    def forward(self, ids: list[int], first: int, wanted: int, chat: int = 0) -> Logits:
        return self.decode([(token, at, chat) for at, token in enumerate(ids, first)], wanted)

    def decode(self, entries: list[tuple[int, int, int]], wanted: int) -> Logits:
        """Decodes `(token, position, chat)` entries, and returns the last `wanted` logit rows."""
        batch = self.batch
        batch.n_tokens = len(entries)
        for at, (token, position, chat) in enumerate(entries):
            batch.token[at], batch.pos[at] = token, position
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, chat
            batch.logits[at] = at >= len(entries) - wanted
        if llama.llama_decode(self.context, batch):
            raise RuntimeError("llama.cpp cannot decode")
        shape = (wanted, llama.llama_vocab_n_tokens(self.vocabulary))
        return np.ctypeslib.as_array(llama.llama_get_logits(self.context), shape)

    def text(self, token: int) -> bytes:
        piece = ctypes.create_string_buffer(256)
        return piece[: llama.llama_token_to_piece(self.vocabulary, token, piece, 256, 0, False)]  # type: ignore[return-value]


def perplexity(model: Model) -> float:
    losses = []
    for first in range(0, len(model.ids) - WINDOW + 1, WINDOW):
        window = model.ids[first : first + WINDOW]
        targets = window[WINDOW // 2 + 1 :]
        llama.llama_memory_clear(llama.llama_get_memory(model.context), False)
        logits = model.forward(window[:-1], 0, len(targets)).astype(np.float64)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[range(len(targets)), targets])
    return float(np.exp(np.mean(losses)))


def decode_chats(model: Model, chats: int, tokens: int) -> None:
    prompts = [model.ids[chat * CHAT_PROMPT :][:CHAT_PROMPT] for chat in range(chats)]
    last = [int(model.forward(ids, 0, 1, chat).argmax()) for chat, ids in enumerate(prompts)]
    start, decoded = time.perf_counter(), chats * (tokens - 1)
    for position in range(CHAT_PROMPT, CHAT_PROMPT + tokens - 1):
        entries = [(token, position, chat) for chat, token in enumerate(last)]
        last = model.decode(entries, chats).argmax(1).tolist()
    print(f"decode {decoded} tokens, {decoded / (time.perf_counter() - start):.2f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model")
    parser.add_argument("--file", type=Path)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--perplexity", action="store_true")
    parser.add_argument("--chats", type=int)
    parser.add_argument("--flash", action="store_true")
    options = parser.parse_args()
    print(f"interpreter {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss} KiB")

    start, model = time.perf_counter(), Model(options)
    if options.perplexity:
        print(f"perplexity {perplexity(model):.4f}")
        return
    if options.chats:
        return decode_chats(model, options.chats, options.tokens)
    loaded, count = time.perf_counter(), len(model.ids)
    for first in range(0, count, WINDOW):
        tokens = [int(model.forward(model.ids[first : first + WINDOW], first, 1).argmax())]
    prompted = time.perf_counter()
    for position in range(count, count + options.tokens - 1):
        tokens.append(int(model.forward(tokens[-1:], position, 1).argmax()))
    decoded, seconds = len(tokens) - 1, time.perf_counter() - prompted
    print(b"".join(map(model.text, tokens)).decode(errors="replace"))
    print(f"first token after {prompted - start:.3f} s")
    print(f"prompt {count} tokens, {count / (prompted - loaded):.2f} tokens/s")
    print(f"decode {decoded} tokens, {decoded / seconds:.2f} tokens/s")


if __name__ == "__main__":
    main()
