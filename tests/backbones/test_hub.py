"""Weights come from the cache without a request, and a download ends only if it stalls."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from bayes_transfer.backbones import hub, zoo
from bayes_transfer.backbones.networks import BackboneUnavailableError, _load_named

COMMIT, PIECE, PIECES = "a" * 40, b"x" * 2**14, 12


class Hub(BaseHTTPRequestHandler):
    """It has one file under every name, and is silent from the step that the server ``stalls``."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        if self.server.stalls == "at once":
            self.server.over.wait()
        self.send_response(404 if self.server.over.is_set() else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", '"abc"')
        self.send_header("Content-Length", str(len(PIECE) * PIECES))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        for _ in range(PIECES * ("/resolve/" in self.path)):
            self.wfile.write(PIECE)
            self.server.over.wait(None if self.server.stalls == "midway" else 0.3)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.stalls, server.over = [], None, threading.Event()
        server.url, server.cache = f"http://127.0.0.1:{server.server_port}", tmp_path / "hub"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.fixture
def empty_hub(server, monkeypatch):
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("BAYES_TRANSFER_HUB_TIMEOUT", "2")
    return server


@pytest.mark.parametrize(("name", "when"), [("resnet18", "at once"), ("dinov2-small", "midway")])
def test_a_stalled_download_is_an_error(empty_hub, name, when):
    empty_hub.stalls = when
    with pytest.raises(BackboneUnavailableError, match=r"stalled.*BAYES_TRANSFER_HUB_TIMEOUT"):
        _load_named.__wrapped__(zoo.source_of(name))
    assert f"/resolve/{zoo.revision_of(name)}/" in empty_hub.requests[-1]


def test_a_slow_download_may_outlast_the_limit(empty_hub):
    assert hub.fetch("some/model", ["weights"], None).read_bytes() == PIECE * PIECES


def test_cached_weights_need_no_request(server, resnet18, dinov2):
    """The last two names are of no card, so the cache's own record gives their commit."""
    cached = hub.fetch("timm/resnet18.a1_in1k", ["model.safetensors"], zoo.revision_of("resnet18"))
    repository = server.cache / "models--timm--resnet18.a2_in1k"
    (folder := repository / "snapshots" / COMMIT).mkdir(parents=True)
    shutil.copy(cached, folder)
    (folder / "config.json").write_text('{"architecture": "resnet18", "num_classes": 1000}')
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    for name in ("timm--resnet18.a1_in1k", "facebook--dinov2-small"):
        (server.cache / f"models--{name}").symlink_to(
            Path(constants.HF_HUB_CACHE, f"models--{name}")
        )

    names = ["dinov2-small", "resnet18", "resnet18.a2_in1k", "hf-hub:timm/resnet18.a2_in1k"]
    script = (
        "from bayes_transfer.backbones.networks import load_backbone\n"
        f"print(*(load_backbone(name).fingerprint for name in {names}))"
    )
    settings = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(server.cache)}
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings)
    assert output.decode().split()[:2] == [dinov2.fingerprint, resnet18.fingerprint]
    assert server.requests == []
