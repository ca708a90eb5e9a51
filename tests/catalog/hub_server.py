"""A model hub on loopback, which serves each `owner/repo` from a folder and can be told to misbehave."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.catalog.ggufs import contents


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = 0
        self.downloads = []  # (file, first byte)
        self.refusal = None  # (status, error code), for a request without `token`
        self.token = None
        self.extra_files = []
        self.cut_at = None  # Files break off at this byte,
        self.go_on = threading.Event()  # but only once this is set.
        self.go_on.set()
        self.cut_once = False
        self.honours_ranges = True
        self.corrupts = False
        self.is_portal = False


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        if hub.is_portal:
            return self._reply(200, b"<html>Sign in to this network</html>")
        if hub.refusal and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._reply(hub.refusal[0], headers={"X-Error-Code": hub.refusal[1]})
        listing = re.fullmatch("/api/models/([^/]+/[^/]+)", path)
        file = re.fullmatch("/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        if not (listing or file):
            return self._reply(404)
        repository = (listing or file)[1]
        files = {name.as_posix(): data for name, data in sorted(contents(hub.root / repository).items())}
        if not files:
            return self._reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if file:
            return self._send_file(file[2], files[file[2]])
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        siblings = [{"rfilename": name} for name in [*files, *hub.extra_files]]
        return self._reply(200, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def _send_file(self, name, data):
        hub = self.server
        asked = re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        start = int(asked[1]) if asked and hub.honours_ranges else 0
        self._start(206 if start else 200, len(data) - start, {"ETag": hashlib.sha256(data).hexdigest()})
        if self.command == "HEAD":
            return
        hub.downloads.append((name, start))
        end, hub.cut_at = hub.cut_at, None if hub.cut_once else hub.cut_at
        with contextlib.suppress(ConnectionError):
            self.wfile.write((data[:-1] + bytes([data[-1] ^ 1]) if hub.corrupts else data)[start:end])
        hub.go_on.wait(30)

    def _reply(self, status, body=b"", headers=None):
        self._start(status, len(body), headers or {})
        if self.command == "GET":
            self.wfile.write(body)

    def _start(self, status, length, headers):
        self.send_response(status)
        for key, value in {"Content-Length": length, **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
