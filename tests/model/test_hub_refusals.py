"""What the hub answers when it has no weights to give, from a server on the loopback interface."""

import functools
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from ssd.errors import UserError
from ssd.model.backbones import pretrained
from ssd.model.backbones.pretrained import describe_weights

ANSWERS = {"gated": (401, "GatedRepo"), "typo": (404, "RepoNotFound"), "bare": (404, "EntryNotFound"), "no": (403, "")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = ANSWERS.get(self.path.split("/")[2], (404, ""))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    do_GET = do_HEAD


def test_a_refusal_is_not_taken_for_a_lack_of_internet(monkeypatch):
    expected = {
        "a/gated": "is gated", "a/typo": "no such repository", "a/bare": "has no config.json", "a/no": "refuses access",
        "a/b/c.pth": "neither a folder nor",
    }  # fmt: skip
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": "hub", "token": False}
        monkeypatch.setattr(
            pretrained, "hf_hub_download", functools.partial(huggingface_hub.hf_hub_download, **options)
        )
        try:
            for name, cause in expected.items():
                with pytest.raises(UserError, match=cause) as refusal:
                    describe_weights(name)
                assert "internet" not in str(refusal.value)
        finally:
            server.shutdown()
