"""Clients that connect, hang up and send bad requests, and what must be true after them."""

import asyncio
import json
import random
import time
from collections import Counter

from tests.server.wire import encoded, read_events, read_status, sent

CLIENTS = 200
MOST_GROWTH_BYTES = 32 << 20
_HANG_S = 120

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_WORDS = ["the", "fox", "ran", "over", "a", "hill", "🦊", "and", "sat", "down"]
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
_OPTIONS = [
    {},
    {"temperature": 0},
    {"n": 2, "top_p": 0.9},
    {"top_k": 5, "presence_penalty": 1, "logit_bias": {"7": 3}},
    {"stop": ["e", " a"]},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
]
_BAD = [
    (CHAT, b'{"messages": ['),
    (CHAT, b"\xff\xfe"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
    (CHAT, {"messages": [{"role": "user", "content": "?"}], "temperature": -1}),
    (TEXT, {"prompt": [2**30]}),
    (TEXT, {"prompt": "?", "max_tokens": 2**30, "stream": True}),
    (TEXT, b'{"prompt": ' + b"[" * 500 + b"]" * 500 + b"}"),
    (RESPONSES, {"input": "?", "previous_response_id": "resp_1"}),
]


class _Client:
    """Each of its `acts` checks what it is told, and gives the name of what happened."""

    def __init__(self, port, seed, most_words, most_tokens):
        self.port, self.random = port, random.Random(seed)
        self.most_words, self.most_tokens = most_words, most_tokens
        self.acts = self.whole, self.stream, self.leave, self.leave_stream, self.bad, self.half

    def request(self, stream):
        """Prompts begin in one of a few ways, so they share pages, and evict each other's."""
        draw, opening = self.random, random.Random(self.random.randrange(30))
        words = opening.choices(_WORDS, k=opening.randrange(self.most_words))
        text = " ".join(words + draw.choices(_WORDS, k=draw.randint(1, 8)))
        tokens, options = draw.randint(1, self.most_tokens), draw.choice(_OPTIONS)
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens}
        path, body = draw.choice(
            [
                (CHAT, chat | options),
                (CHAT, chat | options | {"logprobs": True, "top_logprobs": 3}),
                (TEXT, {"prompt": text, "max_tokens": tokens} | options),
                (TEXT, {"prompt": text[-99:], "max_tokens": 0, "echo": True, "logprobs": 1}),
                (RESPONSES, {"input": text, "max_output_tokens": tokens}),
            ]
        )
        return encoded(path, body | {"stream": stream})

    async def is_accepted(self, reader):
        status = await read_status(reader)
        assert status in (200, 429), await reader.read()
        return status == 200

    async def whole(self):
        async with sent(self.port, self.request(stream=False)) as reader:
            if not await self.is_accepted(reader):
                return "queue_full"
            assert json.loads(await reader.read())["usage"]["total_tokens"]
            return "whole"

    async def stream(self):
        async with sent(self.port, self.request(stream=True)) as reader:
            if not await self.is_accepted(reader):
                return "queue_full"
            *earlier, last = [data async for data, _ in read_events(reader)]
            assert not any("error" in json.loads(data) for data in earlier), earlier[-1]
            assert last == b"[DONE]" or json.loads(last)["response"]["error"] is None, last
            return "stream"

    async def leave(self):
        async with sent(self.port, self.request(stream=self.random.random() < 0.5)):
            await asyncio.sleep(self.random.uniform(0, 0.3))
            return "leave"

    async def leave_stream(self):
        async with sent(self.port, self.request(stream=True)) as reader:
            if not await self.is_accepted(reader):
                return "queue_full"
            await reader.readline()
            return "leave_stream"

    async def bad(self):
        async with sent(self.port, encoded(*self.random.choice(_BAD))) as reader:
            assert await read_status(reader) in (400, 429)
            assert json.loads(await reader.read())["error"]["message"]
            return "bad"

    async def half(self):
        request = self.request(stream=False)
        async with sent(self.port, request[: self.random.randrange(len(request))]):
            await asyncio.sleep(0.05)
            return "half"

    async def run(self, goes_on, counts):
        while goes_on():
            async with asyncio.timeout(_HANG_S):
                counts[await self.random.choice(self.acts)()] += 1


async def _round(port, seconds, first_seed, sizes, awaited):
    """It lasts until all that is `awaited` has happened, which on a slow machine takes longer."""
    counts, until_s = Counter(), time.monotonic() + seconds

    def goes_on():
        late_s, missing = time.monotonic() - until_s, awaited - counts.keys()
        assert not missing or late_s < _HANG_S, missing
        return late_s < 0 or missing

    clients = (_Client(port, first_seed + number, *sizes) for number in range(CLIENTS))
    await asyncio.gather(*(client.run(goes_on, counts) for client in clients))
    return counts


def soak(server, seconds, most_words, most_tokens, device_bytes=lambda: 0, also=frozenset()):
    """The first fifth of the time brings memory to its working size. Gives what happened.

    That includes all that a client can do, and what is in `also`.
    """
    awaited = {"whole", "stream", "leave", "leave_stream", "bad", "half", *also}
    canary = {"prompt": "the fox", "max_tokens": 8, "temperature": 0}
    expected, states, counts = server.ask(TEXT, canary)[1]["choices"], [], Counter()
    for number, share in enumerate((0.2, 0.8)):
        how = share * seconds, number * CLIENTS, (most_words, most_tokens), awaited
        counts += asyncio.run(_round(server.port, *how))
        server.wait_until_idle(_HANG_S)
        assert server.ask(TEXT, canary)[1]["choices"] == expected
        states.append(server.metrics() | {"device_bytes": device_bytes()})
    before, after = states
    growth = {name: after[name] - before.get(name, 0) for name in after}
    assert after["sequences_ended_total:cancelled"]
    assert "sequences_ended_total:error" not in after
    assert growth["kv_pages"] == 0 and growth["device_bytes"] <= 0
    assert growth["process_resident_memory_bytes"] < MOST_GROWTH_BYTES
    assert growth["process_open_fds"] < CLIENTS // 10
    assert server.ask("/health")[0] == 200
    return dict(counts) | {
        "generated_tokens": after["generated_tokens_total"],
        "cached_tokens": after["prefix_cache_hit_tokens_total"],
        "grown_bytes": growth["process_resident_memory_bytes"],
    }
