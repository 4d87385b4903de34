"""Asks a server with OpenAI's own client. Usage: client.py URL. Prints the embedding of "cat"."""

import sys

import openai

client = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="unused", max_retries=0)
one = client.embeddings.create(model="any", input="cat")
two = client.embeddings.create(model="any", input=["a dog", "cat"], encoding_format="float")
assert [item.index for item in two.data] == [0, 1] and two.usage.total_tokens == 7
assert all(
    abs(x - y) < 1e-7 for x, y in zip(one.data[0].embedding, two.data[1].embedding, strict=True)
)
try:
    client.embeddings.create(model="any", input=[])
except openai.BadRequestError as error:
    assert (error.param, error.type) == ("input", "invalid_request_error")
    print(one.data[0].embedding)
