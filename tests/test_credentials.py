import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl import evaluate, train
from jaxrl.config.loading import load_config
from jaxrl.credentials import as_stored, secrets_in, with_secrets, without_secrets
from tests import tiny
from tests.rewards.scoring import serving

SECRET = "open-sesame-0123456789"
PLACES = [
    *({name: SECRET} for name in ("api_key", "apiKey", "X-API-Key", "hf_token", "password", "client_secret", "key")),
    {"extra_headers": {"Authorization": f"Bearer {SECRET}"}},
    {"auth": ["me", SECRET]},
    {"headers": [f"Authorization: Bearer {SECRET}"]},
    {"servers": [{"url": f"https://me:{SECRET}@example.com/a"}]},
    {"cache": f"redis://:{SECRET}@localhost"},
    {"repository": f"https://{SECRET}@example.com"},
    {"url": f"https://example.com/?page=2&access_token={SECRET}&sig={SECRET}x"},
    {"url": f"https://example.com/hook?code={SECRET}"},
    {"dsn": f"host=db password={SECRET} port=1"},
    *({"arguments": ["--with", f"{start}{SECRET}"]} for start in ("sk-", "gsk_", "eyJhbGciOiJI.eyJzdWIi.")),
    *({name: SECRET} for name in ("api_key_2", "private_key_pem", "db_pw", "passcode")),
    *({name: [SECRET]} for name in ("api_tokens", "passwords")),
    {"headers": [["Authorization", f"Basic {SECRET}"], ["x-api-key", SECRET]]},
    {"headers": [{"name": "x-api-key", "value": SECRET}]},
    *({"header": f"{start} {SECRET}"} for start in ("authorization: bearer", "Authorization: Token", "X-Auth-Token:")),
    {"command": ["server", "--api-key", SECRET]},
    {"command": f"server --token {SECRET} --port 1"},
    {"body": json.dumps({"page": "2", "api_key": SECRET})},
    {"dsn": f"host=db password='a {SECRET}'"},
    {"dsn": f"port=1,password={SECRET}"},
    {"command": f"server --url=https://example.com?token={SECRET}"},
    {"url": f"https://example.com/#access_token={SECRET}"},
    {"url": f"https://hooks.slack.com/services/T0/B0/{SECRET}"},
]


@pytest.mark.parametrize("options", PLACES, ids=str)
def test_a_secret_is_stored_as_the_name_of_a_variable(options):
    settings = {"environment": {"options": options}}
    stored = as_stored(settings)
    assert SECRET not in json.dumps(stored) and "${JAXRL_ENVIRONMENT_OPTIONS_" in json.dumps(stored)
    assert as_stored(stored) == stored
    rotated = json.loads(json.dumps(settings).replace("sesame", "barley"))
    assert without_secrets(settings) == without_secrets(stored) == without_secrets(rotated)
    assert any(SECRET in secret for secret in secrets_in(options))


@given(st.text("abcXYZ019-_.~%", min_size=1))
def test_a_stored_secret_comes_back_from_the_environment(secret):
    settings = {"options": {"api_key": secret, "url": f"https://me:{secret}@example.com/?key={secret}&page=2"}}
    with pytest.MonkeyPatch.context() as patch:
        stored = as_stored(settings)
        for name in ("API_KEY", "URL", "URL_2"):
            patch.setenv(f"JAXRL_OPTIONS_{name}", secret)
        assert with_secrets(stored) == settings


def test_what_only_resembles_a_secret_is_kept():
    options = {"max_tokens": 9, "eos_token": "</s>", "answer_key": "gold", "use_auth": True, "script": "echo ${HOME}"}
    options |= {"monkey": "Bo", "mask_token": "<m>", "secret": 42, "num_keys": 5000, "items": ["key", "door"]}
    settings = {"options": options | {"url": "http://localhost/?page=2"}, "data": {"system_prompt": "Say password=x."}}
    assert as_stored(settings) == with_secrets(settings) == without_secrets(settings) == settings


class Remote:
    """Its server is down for one row, and its error repeats the password."""

    def __init__(self, database, password):
        assert SECRET in database and password == SECRET

    def reset(self, id):
        self.is_down = id == 0

    def step(self, action):
        if self.is_down:
            raise ConnectionError(f"cannot log in with {SECRET}")
        return None, True


def files_with_secret(folder):
    return [file for file in Path(folder).rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def test_a_run_writes_no_secret_and_finds_them_again(job, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    verdict = {"choices": [{"message": {"content": f"You sent {SECRET}"}}]}
    with serving(lambda _: verdict) as server:
        judge = (
            f"{{name: judge, url: '{server.url}', model: m, prompt: '{{completion}}', options: {{api_key: {SECRET}}}}}"
        )
        options = f"{{database: 'postgres://me:{SECRET}@db/a', password: {SECRET}}}"
        command = ["--config", "job.yaml", f"rewards=[tests.tiny:share_of_vowels, {judge}]", "data.eval=eval.jsonl"]
        command += [f"environment={{name: {__name__}:Remote, options: {options}, max_context_tokens: 32}}"]
        command += ["monitoring={wandb: true, tensorboard: true}", "trajectories.save=2"]
        # In a process of its own, since a logger may record the command.
        first = tiny.python("-m", "jaxrl.train", *command, "run.steps=1")
        assert first.returncode == 0 and "cannot log in with (hidden)" in first.stderr, first.stderr
        assert SECRET not in first.stdout + first.stderr + repr(load_config("job.yaml", command[2:]))
        assert files_with_secret("run") == []

        command += ["monitoring.wandb=false"]
        assert train.main([*command, "run.steps=2"]) == 0
        shutil.copy("run/config.yaml", "stored.yaml")
        from_folder = ["--config", "stored.yaml", "run.steps=3"]
        assert train.main(from_folder) == 1
        assert "from the environment variable JAXRL_" in capsys.readouterr().err
        for name in ("REWARDS_1_OPTIONS_API_KEY", "ENVIRONMENT_OPTIONS_DATABASE", "ENVIRONMENT_OPTIONS_PASSWORD"):
            monkeypatch.setenv(f"JAXRL_{name}", SECRET)
        assert train.main(from_folder) == evaluate.main(command) == 0
    assert tiny.read_metrics()[-1]["step"] == 3
    assert {request.body["api_key"] for request in server.requests} == {SECRET}
    assert list(Path("run").rglob("results.json")) and files_with_secret("run") == []


def test_a_secret_that_came_from_a_variable_is_stored_under_its_name(monkeypatch):
    monkeypatch.setenv("MY_KEY", SECRET)
    assert as_stored({"options": {"api_key": SECRET}}) == {"options": {"api_key": "${MY_KEY}"}}


def test_a_short_secret_is_not_named_after_a_variable_that_equals_it_by_chance(monkeypatch):
    monkeypatch.setenv("ACCOUNT", "admin")
    assert as_stored({"options": {"password": "admin"}}) == {"options": {"password": "${JAXRL_OPTIONS_PASSWORD}"}}


def test_a_number_may_be_a_secret():
    assert secrets_in({"api_key": 123456789, "pin": 1234}) == ["123456789", "1234"]


def test_a_token_is_known_without_its_scheme():
    assert SECRET in secrets_in({"headers": {"Authorization": f"Bearer {SECRET}"}})
