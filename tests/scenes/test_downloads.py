"""A model that cannot be loaded, from a stand-in for the hub on this machine."""

import http.server
import threading
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from tests.scenes.test_preparing import tiny_depth_model
from toolkit import InputError
from toolkit.scenes.preparing.networks import Network


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers with the status that the model is named after."""

    def do_HEAD(self):
        self.send_response(next((status for status in (403, 503) if f"/{status}/" in self.path), 404))
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "hub")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("the client retries"))
    yield server
    server.shutdown()
    server.server_close()


def failure(name):
    with pytest.raises(InputError) as raised:
        Network("depth", name, torch.device("cpu"))
    return str(raised.value)


def test_a_downloaded_model_loads_while_the_hub_fails(hub):
    tiny_depth_model(f"hub/models--owner--503/snapshots/{40 * 'a'}")
    Path("hub/models--owner--503/refs").mkdir()
    Path("hub/models--owner--503/refs/main").write_text(40 * "a")
    assert Network("depth", "owner/503", torch.device("cpu")).gives_disparity


def test_each_cause_is_named(hub, monkeypatch):
    Path("empty").mkdir()
    assert "the folder has no config.json" in failure("empty")
    assert "no such folder" in failure("models/depth/small")
    assert "has no such model" in failure("owner/404")
    assert "refuses the download (HTTP 403)" in failure("owner/403")
    assert "HTTP 503" in failure("owner/503")
    hub.shutdown()
    hub.server_close()
    assert "cannot be reached" in (message := failure("owner/model")) and "refused" in message
    assert "hf download owner/model --local-dir" in message
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in failure("owner/model")
