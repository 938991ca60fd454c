"""Real servers and clients, and a backend that says what it is told to, since no tiny model calls tools."""

import asyncio
import base64
import contextlib
import dataclasses
import io

import httpx2
import openai

from jaxrl.serving.app import make_app
from jaxrl.serving.backend import GenerationChunk
from jaxrl.serving.loading import load_engine
from jaxrl.serving.server import serve_in_thread
from tests.envs import chat

NAME = "tiny"
HELLO = [{"role": "user", "content": "hello"}]


class ScriptedBackend:
    max_model_len = 2048

    def __init__(self, encoder):
        self.encoder = encoder
        self.requests = []
        self.say("hello" + chat.END)

    def say(self, text, chunk_size=1):
        self.ids = chat.ids_of(text, self.encoder)
        self.chunk_size = chunk_size

    async def generate(self, request):
        self.requests.append(request)
        ids, reason = self._ended(request)
        for start in range(0, len(ids), self.chunk_size):
            part = ids[start : start + self.chunk_size]
            is_last = start + self.chunk_size >= len(ids)
            yield GenerationChunk(part, [-0.5] * len(part), [], reason if is_last else None)
            await asyncio.sleep(0)

    def _ended(self, request):
        ids = self.ids[: request.max_new_tokens]
        for end in range(1, len(ids) + 1):
            text = self.encoder.decode_raw(ids[:end])
            if ids[end - 1] in self.encoder.stop_ids or any(stop in text for stop in request.stop_strings):
                return ids[:end], "stop"
        return ids, "length"

    @property
    def last_prompt(self):
        return self.encoder.decode_raw(self.requests[-1].prompt_ids)


@dataclasses.dataclass
class Served:
    backend: object
    url: str
    client: openai.OpenAI
    http: httpx2.Client


def client_of(url, api_key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, timeout=chat.WAIT)


@contextlib.contextmanager
def serving(backend, encoder, **options):
    with (
        serve_in_thread(make_app(backend, encoder, NAME, **options)) as url,
        client_of(url) as client,
        httpx2.Client(base_url=url, timeout=chat.WAIT) as http,
    ):
        yield Served(backend, url, client, http)


def scripted(encoder, **options):
    return serving(ScriptedBackend(encoder), encoder, **options)


@contextlib.contextmanager
def serving_model(path, **sizes):
    engine, encoder = load_engine(path, dtype="float32", **sizes)
    with engine, serving(engine, encoder) as served:
        yield served


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def with_image(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Colour?"}]
    return [{"role": "user", "content": parts}]
