"""A model hub on loopback, which serves each `owner/repo` from a folder and can be told to misbehave."""

import contextlib
import hashlib
import json
import re
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import get_args
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub.hf_api import ExpandModelProperty_T

from tests.catalog.ggufs import contents

XET_CHUNK_BYTES = 1 << 16


class Hub(ThreadingHTTPServer):
    request_queue_size = 64  # Xet opens many connections at once.

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = 0
        self.downloads = []  # (file, first byte)
        self.refusal = None  # (status, error code), for a request without `token`
        self.token = None
        self.extra_files = []
        self.cards = {}  # What the hub says of each repository that its search finds. See `add`.
        self.sizes = {}  # The sizes that a listing claims, by (repository, file).
        self.splits_words = (
            True  # Otherwise a search is one piece of text, which is all that the hub's docs promise.
        )
        self.cut_at = None  # Files break off at this byte,
        self.go_on = threading.Event()  # but only once this is set.
        self.go_on.set()
        self.cut_once = False
        self.honours_ranges = True
        self.corrupts = False
        self.is_portal = False
        self.failures = {}  # The statuses that come first, for a request for the "list", a file's "HEAD" or its "GET".
        # A status of 0 lets that request pass.
        self.awake = threading.Event()  # No request is answered until this is set.
        self.awake.set()
        self.max_response_bytes = None  # A request for more is refused, as the real hub refuses over 50 GB.
        self.has_git_ids = False  # Whether an ETag is the file's id in a Git repository that uses SHA-256.
        self.has_xet = False
        self.xet_files = {}  # By their hashes.
        self.xet_starts = []  # The first byte of each reconstruction that was asked for.
        self.xet_sent_bytes = 0
        self.xet_breaks_at = None  # Xet refuses a file from this byte on.

    def add(self, repository, sizes, content=b"GGUF", *, tags=("conversational",), **card):
        """Publish a repository whose files all hold `content`, but are listed with the given sizes in GB.

        `card` has the fields of huggingface_hub's `ModelInfo`, such as `downloads`, `gguf` and `pipeline_tag`.
        """
        for name, gigabytes in sizes.items():
            (path := self.root / repository / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            self.sizes[repository, name] = round(gigabytes * 1e9)
        self.cards[repository] = {"downloads": 0, "gated": False, "tags": ["gguf", *tags], **card}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        hub.awake.wait(30)
        if hub.is_portal:
            return self._reply(200, b"<html>Sign in to this network</html>")
        if path.startswith("/xet/"):
            return self._serve_xet(path)
        if hub.refusal and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._reply(hub.refusal[0], headers={"X-Error-Code": hub.refusal[1]})
        query = parse_qs(urlsplit(self.path).query)
        if path == "/api/models":
            return self._search(query)
        listing = re.fullmatch("/api/models/([^/]+/[^/]+)", path)
        file = re.fullmatch("/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        if not (listing or file):
            return self._reply(404)
        failures = hub.failures.get("list" if listing else self.command)
        if failures and (status := failures.pop(0)):
            return self._reply(status, headers={"Retry-After": 7} if status == 429 else {})
        repository = (listing or file)[1]
        files = {name.as_posix(): data for name, data in sorted(contents(hub.root / repository).items())}
        if not files:
            return self._reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if file:
            return self._send_file(file[2], files[file[2]])
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        siblings = [{"rfilename": name} for name in [*files, *hub.extra_files]]
        for sibling in siblings if "blobs" in query else ():
            name = sibling["rfilename"]
            sibling["size"] = hub.sizes.get((repository, name), len(files.get(name, b"")))
        info = {"id": repository, "sha": commit, "siblings": siblings} | hub.cards.get(repository, {})
        return self._reply(200, json.dumps(info).encode())

    do_HEAD = do_GET

    def _search(self, query):
        """Answer `HfApi.list_models`. Only the fields that `expand` names are sent, and an unknown one is refused."""
        hub, text, fields = self.server, query["search"][0].lower(), query.get("expand", [])
        if not set(fields) <= set(get_args(ExpandModelProperty_T)):
            return self._reply(400)
        found = [
            (name, card)
            for name, card in hub.cards.items()
            if all(word in name.lower() for word in (text.split() if hub.splits_words else [text]))
            and set(query.get("filter", [])) <= set(card["tags"])
        ]
        if query.get("sort") == ["downloads"]:
            found.sort(key=lambda pair: -pair[1]["downloads"])
        hits = [{"id": name} | {key: card[key] for key in fields if key in card} for name, card in found]
        return self._reply(200, json.dumps(hits[: int(query["limit"][0])]).encode())

    def _send_file(self, name, data):
        hub = self.server
        git_prefix = b"blob %d\0" % len(data) if hub.has_git_ids else b""
        headers = {"ETag": hashlib.sha256(git_prefix + data).hexdigest()}
        if hub.has_xet:
            hub.xet_files[headers["ETag"]] = data
            headers |= {"X-Xet-Hash": headers["ETag"], "X-Xet-Refresh-Route": f"{hub.url}/xet/token"}
        if self.command == "HEAD":
            return self._start(200, len(data), headers)
        is_ranged = hub.honours_ranges and "Range" in self.headers
        start, stop = self._range(len(data)) if is_ranged else (0, len(data))
        if stop - start > (hub.max_response_bytes or len(data)):
            return self._reply(400)
        self._start(206 if is_ranged else 200, stop - start, headers)
        hub.downloads.append((name, start))
        end, hub.cut_at = hub.cut_at, None if hub.cut_once else hub.cut_at
        with contextlib.suppress(ConnectionError):
            self.wfile.write((data[:-1] + bytes([data[-1] ^ 1]) if hub.corrupts else data)[:stop][start:end])
        return hub.go_on.wait(30)

    def _serve_xet(self, path):
        """Answer as Xet storage does. Each file is one xorb of uncompressed chunks, with the file's own hash."""
        hub = self.server
        if path == "/xet/token":
            token = {"accessToken": "xet", "exp": int(time.time()) + 3600, "casUrl": f"{hub.url}/xet"}
            return self._reply(200, json.dumps(token).encode())
        route, _, digest = path.rpartition("/")
        if route not in ("/xet/v1/reconstructions", "/xet/xorbs"):
            return self._reply(404)
        data = hub.xet_files[digest]
        if route == "/xet/xorbs":
            start, stop = self._range(len(xorb := _xorb(data)))
            if hub.xet_breaks_at is not None and stop > hub.xet_breaks_at:
                return self._reply(404)
            hub.go_on.wait(30)
            hub.xet_sent_bytes += stop - start
            return self._reply(206, xorb[start:stop])
        start, stop = self._range(len(data))
        if start >= len(data):
            return self._reply(416)
        hub.xet_starts.append(start)
        terms, sources = [], []
        for index in range(start // XET_CHUNK_BYTES, -(-stop // XET_CHUNK_BYTES)):
            size = min(XET_CHUNK_BYTES, len(data) - index * XET_CHUNK_BYTES)
            chunks, offset = {"start": index, "end": index + 1}, index * (XET_CHUNK_BYTES + 8)
            terms.append({"hash": digest, "unpacked_length": size, "range": chunks})
            place = {"start": offset, "end": offset + size + 7}
            sources.append({"range": chunks, "url": f"{hub.url}/xet/xorbs/{digest}", "url_range": place})
        plan = {
            "offset_into_first_range": start % XET_CHUNK_BYTES,
            "terms": terms,
            "fetch_info": {digest: sources},
        }
        return self._reply(200, json.dumps(plan).encode())

    def _range(self, size):
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-").groups()
        return int(first), min(int(last or size) + 1, size)

    def _reply(self, status, body=b"", headers=None):
        with contextlib.suppress(ConnectionError):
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


def _xorb(data):
    """Cut data into chunks, each after a header with its stored size and its unpacked size."""
    chunks = (data[start : start + XET_CHUNK_BYTES] for start in range(0, len(data), XET_CHUNK_BYTES))
    return b"".join(struct.pack("<II", len(chunk) << 8, len(chunk) << 8) + chunk for chunk in chunks)
