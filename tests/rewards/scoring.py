"""Short ways to score texts, and a real server to score them with."""

import contextlib
import http.server
import json
import threading

import numpy as np

from jaxrl.data.rows import Row
from jaxrl.rewards.config import RewardConfig, ScoringConfig
from jaxrl.rewards.manager import RewardManager
from jaxrl.rewards.reward import TrainerState


def make_reward_manager(*rewards, scoring=None, **others):
    configs = [RewardConfig.model_validate(reward) for reward in rewards]
    return RewardManager(configs, "answer", scoring=ScoringConfig(**scoring or {}), **others)


def rows_with(*answers, prompt="p"):
    return [Row(prompt, {"answer": answer}, f"line {number}") for number, answer in enumerate(answers, 1)]


def fenced(program):
    return f"Here:\n```python\n{program}\n```\n"


def scores_of(reward_manager, rows, texts, ids=None):
    return reward_manager(rows, texts, ids or [[7]] * len(texts), TrainerState())


def score(reward, text, answer=None, prompt="p"):
    """Scores one text; None if it is not scored. `reward` is a reward manager, or the config of its one reward."""
    reward_manager = reward if isinstance(reward, RewardManager) else make_reward_manager(reward)
    (total,) = scores_of(reward_manager, rows_with(answer, prompt=prompt), [text]).total
    return None if np.isnan(total) else total


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(self)
        with contextlib.suppress(ConnectionError):
            if (reply := self.server.respond(self)) is not None:
                self.reply(reply)

    def reply(self, content, status=200, **headers):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content_Length": len(data)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(respond):
    """`respond` is given each request, and returns the JSON to send; after None, the connection is just closed."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.respond, server.requests, server.url = respond, [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
