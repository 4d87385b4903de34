"""Chats with a server by OpenAI's own client. Usage: chat_client.py URL. Prints the answer."""

import sys
from typing import Any

import openai

client = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="unused", max_retries=0)
[model] = [it.id for it in client.models.list()]
messages: Any = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
options: Any = {"model": model, "messages": messages, "seed": 7, "max_completion_tokens": 40}

whole = client.chat.completions.create(**options)
text, usage = whole.choices[0].message.content, whole.usage
assert text and usage and (usage.prompt_tokens, usage.completion_tokens) == (24, 40)
assert whole.choices[0].finish_reason == "length"

with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
    pieces = [event.delta for event in stream if event.type == "content.delta"]
    assert "".join(pieces) == text and stream.current_completion_snapshot.usage == usage

stopped = client.chat.completions.create(**options, stop=text[10:13]).choices[0]
assert (stopped.message.content, stopped.finish_reason) == (text.split(text[10:13])[0], "stop")

# An answer goes back as it came, with its null fields.
messages += [whole.choices[0].message.model_dump(), {"role": "user", "content": "More"}]
assert client.chat.completions.create(**options).choices[0].message.content != text

try:
    client.chat.completions.create(**options, n=2)
except openai.BadRequestError as error:
    assert error.param == "n"
    sys.stdout.buffer.write(text.encode())
