"""Data sets on a Hub of the test's own, which `datasets` reaches over HTTP."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse

import datasets
import huggingface_hub
import pytest

from jaxrl import train
from jaxrl.config.data_revisions import with_data_commits
from jaxrl.config.loading import load_config
from jaxrl.data.config import DataConfig, Source
from jaxrl.data.readers.sources import read_rows
from jaxrl.errors import ConfigError, DataError
from tests import tiny

NAME, FIRST, SECOND = "someone/sums", "1" * 40, "2" * 40
FILES = {
    FIRST: {"README.md": "Sums.", "train.csv": "prompt,answer,id,note\na,007,1,NA\nb,1.50,2,\n"},
    SECOND: {"README.md": "More sums.", "train.csv": "prompt,answer\nc,a\n"},
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, refs = urllib.parse.urlsplit(self.path).path, self.server.refs
        found = re.fullmatch(rf"(?:/api)?/datasets/{NAME}(?:/([\w-]+)/([\w.]+)/?(.*))?", path)
        kind, revision, name = found.groups() if found else (None, "none", None)
        if (commit := refs.get(revision or "main", revision)) not in FILES:
            return self.answer("", 404, {"X-Error-Code": "RevisionNotFound"})
        files = FILES[commit]
        if kind in ("tree", "paths-info"):
            asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            listed = [it for it in files if (it in asked if asked else not name)]
            return self.answer(
                json.dumps([{"type": "file", "path": it, "size": len(files[it]), "oid": "0"} for it in listed])
            )
        if kind != "resolve":
            return self.answer(json.dumps({"id": NAME, "sha": commit, "siblings": [{"rfilename": it} for it in files]}))
        if name not in files:
            return self.answer("", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.answer(
            files[name], 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name].encode()).hexdigest()}
        )

    do_HEAD = do_POST = do_GET

    def answer(self, text, status=200, headers=()):
        self.send_response(status)
        for header in {"Content-Length": len(text), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(text.encode() * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def refs(job, monkeypatch):
    """The Hub's branches and tags."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.refs, url, constants = (
            {"main": FIRST, "v1": FIRST},
            f"http://127.0.0.1:{server.server_port}",
            huggingface_hub.constants,
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(job / "hub"))
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", job / "cache")
        for switch in ("USE_PARQUET_EXPORT", "HF_UPDATE_DOWNLOAD_COUNTS"):
            monkeypatch.setattr(datasets.config, switch, False)
        yield server.refs
        server.shutdown()


def read(**options):
    return [
        {"prompt": row.prompt, **row.columns}
        for row in read_rows(Source(path=NAME, **options), "data.train", DataConfig())
    ]


def prompts(**options):
    return [row["prompt"] for row in read(**options)]


def test_a_table_on_the_hub_keeps_the_text_that_a_type_would_change():
    assert read() == [
        {"prompt": "a", "answer": "007", "id": 1, "note": "NA"},
        {"prompt": "b", "answer": "1.50", "id": 2, "note": None},
    ]


def test_a_revision_is_a_branch_a_tag_or_a_commit(refs):
    refs["main"] = SECOND
    assert prompts() == prompts(revision="main") == ["c"]
    assert prompts(revision="v1") == prompts(revision=FIRST) == ["a", "b"]
    with pytest.raises(DataError, match=r"data\.train: someone/sums .*'v2' doesn't exist"):
        read(revision="v2")
    with pytest.raises(ConfigError, match=r"data\.train\.revision cannot apply"):
        read_rows(Source(path="train.jsonl", revision="v1"), "data.train", DataConfig())


def test_without_the_hub_no_other_commit_is_read_in_its_place(monkeypatch):
    online = read()
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert read() == read(revision=FIRST) == online
    assert with_data_commits(load_config(model="m", data=NAME)).data.train.revision == FIRST
    with pytest.raises(DataError, match=f"revision {SECOND}, but the Hub cannot be reached.*{FIRST}"):
        read(revision=SECOND)


def test_every_source_is_held_to_a_commit(refs):
    refs["main"] = SECOND
    data = {"train": [NAME, "train.jsonl"], "eval": {"path": NAME, "revision": "v1"}}
    given = load_config(model="m", data=data, pretrain={"data": NAME})
    pinned = with_data_commits(given)
    assert [source.revision for source in (*pinned.data.train, pinned.data.eval)] == [SECOND, None, FIRST]
    assert pinned.pretrain.revision == SECOND
    refs["main"] = FIRST
    assert with_data_commits(given, before=pinned) == pinned
    assert with_data_commits(given, before=given) == given, "a run that recorded no commit resumes as it is"


def test_a_run_resumes_on_the_commit_that_it_began_with(job, refs):
    command = ["--config", "job.yaml", f"data.train={NAME}", "trajectories.save=16"]
    assert train.main([*command, "run.steps=1"]) == 0
    assert load_config("run/config.yaml").data.train.revision == FIRST
    refs["main"] = SECOND
    assert train.main([*command, "run.steps=2"]) == 0
    lines = map(json.loads, (job / "run/trajectories.jsonl").read_text().splitlines())
    assert {line["prompt"] for line in lines if line["step"] == 2} == {"a", "b"}
    assert tiny.read_metrics()[-1]["step"] == 2
