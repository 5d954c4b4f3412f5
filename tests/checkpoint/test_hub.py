"""The real hub client, against a hub on loopback."""

import hashlib
import itertools
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, errors, hf_api

from quantkit import QuantkitWarning
from quantkit.checkpoint import locate, sidecars
from support.files import contents
from support.tiny import write_model

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        status, headers = hub.failure or (200, {})
        named = re.search(r"\b[0-9a-f]{40}\b", path)
        commit = named[0] if named else next(hub.branch_heads)
        if file := re.fullmatch(r"/org/name/resolve/\w+/(.+)", path):
            body = hub.files[file[1]]
            headers = headers | {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        elif "/tree/" in path:
            listed = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in hub.files.items()]
            body = json.dumps(listed).encode()
        else:
            siblings = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": "org/name", "sha": commit, "siblings": siblings}).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *details):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.failure = contents(write_model("llama", tmp_path / "served")), None
        server.branch_heads = itertools.repeat(COMMIT)
        # The client reads HF_ENDPOINT and its other variables once, on import.
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_templates_and_modules_are_fetched_and_pickles_are_not(hub):
    modules = json.dumps([{"path": ""}, {"path": "head"}]).encode()
    hub.files |= {"additional_chat_templates/rag.jinja": b"a", "modules.json": modules, "head/config.json": b"{}"}
    wanted = dict(hub.files)
    hub.files |= {"pytorch_model.bin": b"b", "onnx/model.onnx": b"c"}
    location = locate("org/name")
    assert contents(location.folder) == wanted
    assert sidecars.sidecars(location.folder) == sorted(wanted.keys() - {"model.safetensors"})


@pytest.mark.parametrize("prefix", ["", "runs/best/"])
def test_all_files_come_from_one_commit_while_the_branch_moves(hub, prefix):
    hub.files |= {"modules.json": json.dumps([{"path": "head"}]).encode(), "head/config.json": b"{}"}
    hub.files["other.safetensors"] = hub.files.pop("model.safetensors")
    wanted, hub.files = hub.files, {prefix + name: data for name, data in hub.files.items()}
    hub.branch_heads = (f"{count:040x}" for count in itertools.count())
    assert contents(locate(f"org/name/{prefix}".rstrip("/")).folder) == wanted


@pytest.mark.parametrize(
    ("failure", "status", "words"),
    [
        ((401, {}), 2, "private, set HF_TOKEN"),
        ((404, {"X-Error-Code": "RepoNotFound"}), 2, "no such model"),
        ((404, {"X-Error-Code": "RevisionNotFound"}), 2, "no revision"),
        ((403, {"X-Error-Code": "GatedRepo"}), 2, "gated"),
        ((403, {}), 2, "denied access (HTTP 403)"),
        ((503, {}), 3, "HTTP 503"),
        ((429, {}), 3, "HTTP 429"),
    ],
)
def test_a_failure_names_its_cause(hub, cli, failure, status, words):
    hub.failure = failure
    outcome = cli("inspect", "org/name")
    assert (outcome.status, words in outcome.err) == (status, True), outcome.err


def test_the_command_follows_hf_endpoint_and_exits_3_when_it_fails(hub, tmp_path):
    hub.failure = (503, {})
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path / "home")}
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | settings
    command = [sys.executable, "-m", "quantkit", "inspect", "org/name"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, "HTTP 503" in done.stderr) == (3, True), done.stderr


def test_offline_mode_is_named(hub, cli, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cli("inspect", "org/name").refused("HF_HUB_OFFLINE")


def test_a_hub_that_cannot_be_reached_may_be_retried(hub, cli):
    hub.shutdown()
    hub.server_close()
    outcome = cli("inspect", "org/name")
    assert (outcome.status, "Check the network" in outcome.err) == (3, True)


@pytest.mark.skipif(
    not hasattr(errors, "IncompleteSnapshotError"), reason="older clients do not know what a cache lacks"
)
def test_a_cache_is_used_while_it_has_what_matters(hub, cli):
    hub.files["processor_config.json"] = b"{}"
    location = locate("org/name")
    hub.failure = (503, {})
    (location.folder / "processor_config.json").unlink()
    with pytest.warns(QuantkitWarning, match=r"cached copy is used without processor_config\.json"):
        assert locate("org/name") == location
    location.weights.unlink()
    assert cli("inspect", "org/name").status == 3


@pytest.mark.parametrize("path", ["runs/best", "runs/best/model.safetensors"])
def test_weights_in_a_subfolder_are_named_and_can_be_given(hub, cli, path):
    hub.files = {f"runs/best/{name}": data for name, data in hub.files.items()}
    cli("quantize", "org/name").refused("org/name/runs/best")
    cli("quantize", "org/name/runs/worst").refused("no such file or folder on the hub")
    assert cli("quantize", f"org/name/{path}", "-o", "q").status == 0
    assert cli("inspect", "q", "--json").json["source"]["revision"] == COMMIT
    assert cli("eval", "q", "--limit", 1).status == 0


@pytest.mark.parametrize(
    ("file", "words"),
    [("onnx/decoder.onnx", "org/name/onnx/decoder.onnx"), ("q8.gguf", "GGUF"), ("pytorch_model.bin", "pickles")],
)
def test_a_repository_of_another_format_is_named(hub, cli, file, words):
    hub.files[file] = hub.files.pop("model.safetensors")
    cli("quantize", "org/name").refused(words)


@pytest.mark.parametrize("name", ["org/name", "org/name/onnx/model.onnx"])
def test_a_float_onnx_file_is_fetched_with_its_data_and_config(hub, name):
    del hub.files["model.safetensors"]
    hub.files |= {"onnx/model.onnx": b"a", "onnx/model.onnx_data": b"b", "onnx/model_quantized.onnx": b"c"}
    location = locate(name)
    assert sorted(file.name for file in location.weights.parent.iterdir()) == ["model.onnx", "model.onnx_data"]
    assert (location.folder, location.name, location.revision) == (location.weights.parents[1], "name", COMMIT)


def test_eval_takes_a_hub_id_with_a_file_name(cli, hub, tmp_path):
    cli("quantize", "served", "-o", "m.gguf")
    hub.files = {"tiny-Q8_0.gguf": (tmp_path / "m.gguf").read_bytes(), "other.gguf": b""}
    local = cli("eval", "m.gguf", "--limit", 1, "--json").json
    remote = cli("eval", "org/name/tiny-Q8_0.gguf", "--against", "served", "--limit", 1, "--json").json
    assert (remote["model"], remote["metrics"]) == ("tiny-Q8_0", local["metrics"])
    assert cli("eval", "org/name/none.gguf", "--against", "served").refused("no such file")
