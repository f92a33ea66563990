"""--sync-to oss://, through the real ossfs, against a small imitation of the service on the loopback interface."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pytest
from helpers import read_json, signal_at
from oss2.utils import Crc64

pytestmark = pytest.mark.any_network
DATE = "2024-01-01T00:00:00.000Z"


def listing(objects, prefix, delimiter):
    names = {key: key[len(prefix) :] for key in objects if key.startswith(prefix)}
    folders = {name.partition("/")[0] for name in names.values() if delimiter and "/" in name}
    rows = [f"<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>" for folder in folders]
    rows += [
        f"<Contents><Key>{key}</Key><LastModified>{DATE}</LastModified><ETag>x</ETag><Type>Normal</Type>"
        f"<Size>{len(objects[key])}</Size><StorageClass>Standard</StorageClass></Contents>"
        for key, name in names.items()
        if name.partition("/")[0] not in folders
    ]
    return f"<ListBucketResult><IsTruncated>false</IsTruncated>{''.join(rows)}</ListBucketResult>".encode()


class Bucket(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    @property
    def key(self):
        return unquote(urlsplit(self.path).path).removeprefix("/bucket/")

    def answer(self, status, body=b"", stored=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", "x")
        if stored is not None:
            checksum = Crc64()
            checksum.update(stored)
            self.send_header("x-oss-hash-crc64ecma", str(checksum.crc))
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def do_GET(self):
        query, objects = parse_qs(urlsplit(self.path).query), self.server.objects
        if not self.key:
            self.answer(200, listing(objects, query.get("prefix", [""])[0], "delimiter" in query))
        elif self.key in objects:
            self.answer(200, objects[self.key], objects[self.key])
        else:
            self.answer(404, b"<Error><Code>NoSuchKey</Code></Error>")

    do_HEAD = do_GET

    def do_PUT(self):
        assert self.headers["Authorization"].startswith("OSS dummy-key:")
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if "partNumber" in self.path:
            self.server.parts.append(content)
        else:
            self.server.objects[self.key] = content
        self.answer(200, stored=content)

    def do_POST(self):
        """Begin or complete an upload in parts."""
        self.rfile.read(int(self.headers["Content-Length"]))
        content, self.server.parts = b"".join(self.server.parts), []
        if "uploadId" in self.path:
            self.server.objects[self.key] = content
        self.answer(200, b"<Result><UploadId>1</UploadId></Result>", stored=content)

    def do_DELETE(self):
        self.server.objects.pop(self.key, None)
        self.answer(204)


@pytest.fixture
def objects(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.objects, server.parts = {}, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setitem(fsspec.config.conf, "oss", {"endpoint": f"http://127.0.0.1:{server.server_port}"})
        monkeypatch.setenv("OSS_ACCESS_KEY_ID", "dummy-key")
        monkeypatch.setenv("OSS_ACCESS_KEY_SECRET", "dummy-secret")
        yield server.objects
        server.shutdown()


def test_a_run_continues_on_a_new_machine(train, objects):
    flags = "--epochs", 2, "--keep-last", 1, "--sync-to", "oss://bucket/run", "--resume"
    train(*flags, *signal_at(3), status=143)
    shutil.rmtree("run")
    train(*flags)
    assert read_json("run/summary.json")["resumed_at"] == 4
    copies = {key.removeprefix("run/"): content for key, content in objects.items() if "/." not in key}
    assert copies == {path.name: path.read_bytes() for path in Path("run").glob("[!.]*") if path.is_file()}
