"""Our stand-in for S3 and for Google's XML API: an in-memory server on loopback.

It is for `gs://`, which has no usable emulator, and for behaviours of real servers that SeaweedFS
does not have. It checks no signature, and all bucket names lead to the same objects.

    with StandIn("gs") as server:
        os.environ.update(server.environment())
        server.hook = once(lambda r: r.kind == "PART", lambda r: r.fail(503, "SlowDown"))
        anyshard.save(server.url(), state)

`python standin.py s3|gs [PORT]` prints its port, and serves until it is killed. Point a client at
it with `environment(scheme, port)`. This file needs only the standard library.
"""

import hashlib
import itertools
import json
import os
import secrets
import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

HOST = "127.0.0.1"
BUCKET = "checkpoints"
_SMALLEST_PART = 5 << 20
_WRITES = ("PUT", "COPY", "COMPLETE", "DELETE")


def environment(scheme, port, tls=False):
    """The variables that lead a client to a stand-in, and keep it from any metadata address."""
    endpoint = f"{'https' if tls else 'http'}://{HOST}:{port}"
    common = {"NO_PROXY": HOST, "no_proxy": HOST}
    if scheme == "gs":
        account = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
        account |= {"gcs_base_url": endpoint, "disable_oauth": True}
        return common | {
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account),
            "GOOGLE_BASE_URL": endpoint,
            "GCE_METADATA_HOST": f"{HOST}:{port}",
            "GCE_METADATA_IP": f"{HOST}:{port}",
        }
    return common | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test-key",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": endpoint,
    }


def once(matches, act):
    """A hook that calls `act` on the first request that `matches`. Its `hits` becomes 1."""
    first = threading.Lock()

    def hook(request):
        if matches(request) and first.acquire(blocking=False):
            hook.hits = 1
            act(request)

    hook.hits = 0
    return hook


class Stored(NamedTuple):
    data: bytes
    etag: str
    generation: str
    modified: float

    def headers(self):
        date = formatdate(self.modified, usegmt=True)
        return {"ETag": self.etag, "x-goog-generation": self.generation, "Last-Modified": date}


def _xml(tag, *children, **fields):
    texts = [f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items()]
    return f"<{tag}>{''.join([*children, *texts])}</{tag}>"


class Request(NamedTuple):
    """A line of the log. `received` and `sent` count the bytes of the bodies."""

    kind: str
    key: str
    status: int | None  # None if the connection was reset
    received: int
    sent: int


class Exchange(BaseHTTPRequestHandler):
    """One request, as a hook sees it. The server answers it unless the hook has.

    `kind` is LIST, HEAD, GET, PUT, COPY or DELETE; or BEGIN, PART, COMPLETE or ABORT for a
    multipart upload. There are also `bucket`, `key` (a listing's prefix), `query`, `headers`,
    `body` and, for a copy, `source`.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def reply(self, status, body="", headers=None, length=None):
        """Answer. `length` is the size to announce, if it is not that of `body`."""
        body = body.encode() if isinstance(body, str) else body
        sent = b"" if self.command == "HEAD" else body
        self._note(status, len(sent))
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        self.end_headers()
        self.wfile.write(sent)

    def fail(self, status, code, headers=None):
        self.reply(status, _xml("Error", Code=code), headers)

    def reset(self):
        """End the connection with a TCP reset."""
        self._note(None, 0)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.rfile.close()
        self.connection.close()

    def carry_out(self):
        """Do what the request asks without answering. Returns the arguments of `reply`."""
        return self.server.standin.carry_out(self)

    def _note(self, status, sent):
        if not self._answered:
            self._answered = True
            line = Request(self.kind, self.key, status, len(self.body), sent)
            self.server.standin.log.append(line)

    def _serve(self):
        url = urlsplit(self.path)
        path = unquote(url.path)[1:]
        host = self.headers["Host"]
        if host.startswith(HOST):
            self.bucket, _, self.key = path.partition("/")
        else:  # a virtual host, which reaches us as its proxy
            self.bucket, self.key = host.partition(".")[0], path
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        size = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(size)
        if len(self.body) < size:
            raise ConnectionAbortedError
        source = self.headers["x-amz-copy-source"] or self.headers["x-goog-copy-source"] or ""
        self.source = unquote(source).lstrip("/").partition("/")[2]
        self.kind, self._answered = self._kind(), False
        if self.kind == "LIST":
            self.key = self.query.get("prefix", "")
        self.server.standin.hook(self)
        if not self._answered:
            self.reply(*self.carry_out())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _kind(self):
        if "list-type" in self.query:
            return "LIST"
        if "uploads" in self.query:
            return "BEGIN"
        if "uploadId" in self.query:
            return {"PUT": "PART", "POST": "COMPLETE", "DELETE": "ABORT"}[self.command]
        return "COPY" if self.source else self.command

    def handle(self):
        with suppress(OSError):  # the client has gone, or a hook has reset the connection
            super().handle()

    def log_message(self, *_):
        pass


def _error(status, code):
    return status, _xml("Error", Code=code)


class StandIn:
    """The server for `scheme`, "s3" or "gs", in threads of this process. `tls` is an SSLContext."""

    def __init__(self, scheme="s3", port=0, tls=None):
        self.scheme = scheme
        self.objects = {}  # key -> Stored
        self.uploads = {}  # the parts of each upload that was neither completed nor aborted
        self.log = []  # a Request for each answer
        self.hook = lambda request: None
        self.page_size = 1000
        self.write_interval = 1.0 if scheme == "gs" else 0.0  # the least between writes to a name
        self._written = {}
        self._numbers, self._lock = itertools.count(1), threading.Lock()
        self._http = ThreadingHTTPServer((HOST, port), Exchange)
        self._http.socket.listen(128)
        self._tls = tls is not None
        if self._tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self._http.standin, self.port = self, self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def environment(self):
        return environment(self.scheme, self.port, self._tls)

    def confine(self, monkeypatch):
        """Make ours the only cloud variables, and be the proxy for all other hosts."""
        for name in list(os.environ):
            if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        proxies = dict.fromkeys(("http_proxy", "https_proxy"), f"http://{HOST}:{self.port}")
        for name, value in (proxies | self.environment()).items():
            monkeypatch.setenv(name, value)
        return self

    def url(self):
        """A prefix that nothing has been written to."""
        return f"{self.scheme}://{BUCKET}/{secrets.token_hex(4)}"

    def count(self, kind, part_of_key=""):
        return sum(line.kind == kind and part_of_key in line.key for line in self.log)

    def store(self, key, data):
        """Write an object without a request."""
        etag = f'"{hashlib.md5(data).hexdigest()}"'
        self.objects[key] = Stored(data, etag, str(next(self._numbers)), time.time())
        return self.objects[key]

    def carry_out(self, request):
        with self._lock:
            if not self._conditions_hold(request):
                return _error(412, "PreconditionFailed")
            if request.kind in _WRITES:
                last = self._written.get(request.key, float("-inf"))
                if time.monotonic() - last < self.write_interval:
                    return _error(429, "SlowDown")
                self._written[request.key] = time.monotonic()
            if "uploadId" in request.query and request.query["uploadId"] not in self.uploads:
                return _error(404, "NoSuchUpload")
            return getattr(self, f"_{request.kind.lower()}")(request)

    def _conditions_hold(self, request):
        old, headers = self.objects.get(request.key), request.headers
        if old is None and request.kind in ("GET", "HEAD"):
            return True  # "not found" comes first
        if (generation := headers["x-goog-if-generation-match"]) is not None:
            return generation == (old.generation if old else "0")
        if (etag := headers["If-Match"]) is not None:
            return old is not None and etag.strip('"') == old.etag.strip('"')
        return not (headers["If-None-Match"] == "*" and old)

    def _list(self, request):
        prefix, delimiter = request.key, request.query.get("delimiter")
        entries = {}
        for key in sorted(key for key in self.objects if key.startswith(prefix)):
            if delimiter and delimiter in key[len(prefix) :]:
                folder = key[: key.index(delimiter, len(prefix)) + 1]
                entries[folder] = _xml("CommonPrefixes", Prefix=folder)
            else:
                data, etag, _, modified = self.objects[key]
                date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(modified))
                fields = {"Key": key, "Size": len(data), "ETag": etag, "LastModified": date}
                entries[key] = _xml("Contents", **fields)
        names = [name for name in entries if name > request.query.get("continuation-token", "")]
        page = names[: self.page_size]
        more = {"NextContinuationToken": page[-1]} if len(page) < len(names) else {}
        return 200, _xml("ListBucketResult", *(entries[name] for name in page), **more)

    def _get(self, request):
        if (found := self.objects.get(request.key)) is None:
            return _error(404, "NoSuchKey")
        if request.headers["Range"] is None:
            return 200, found.data, found.headers()
        first, _, last = request.headers["Range"].removeprefix("bytes=").partition("-")
        size = len(found.data)
        start, end = int(first), min(int(last) + 1, size) if last else size
        if start >= size:
            return _error(416, "InvalidRange")
        headers = found.headers() | {"Content-Range": f"bytes {start}-{end - 1}/{size}"}
        return 206, found.data[start:end], headers

    _head = _get

    def _put(self, request):
        return 200, "", self.store(request.key, request.body).headers()

    def _copy(self, request):
        if request.source not in self.objects:
            return _error(404, "NoSuchKey")
        stored = self.store(request.key, self.objects[request.source].data)
        return 200, _xml("CopyObjectResult", ETag=stored.etag), stored.headers()

    def _delete(self, request):
        if self.objects.pop(request.key, None) is None and self.scheme == "gs":
            return _error(404, "NoSuchKey")
        return 204, ""

    def _begin(self, _):
        upload = str(next(self._numbers))
        self.uploads[upload] = {}
        return 200, _xml("InitiateMultipartUploadResult", UploadId=upload)

    def _part(self, request):
        self.uploads[request.query["uploadId"]][int(request.query["partNumber"])] = request.body
        return 200, "", {"ETag": f'"{hashlib.md5(request.body).hexdigest()}"'}

    def _complete(self, request):
        parts = [part for _, part in sorted(self.uploads[request.query["uploadId"]].items())]
        sizes = {len(part) for part in parts[:-1]}
        if len(sizes) > 1 or any(size < _SMALLEST_PART for size in sizes):  # R2 wants them equal
            return _error(400, "InvalidPart")
        del self.uploads[request.query["uploadId"]]
        stored = self.store(request.key, b"".join(parts))
        return 200, _xml("CompleteMultipartUploadResult", ETag=stored.etag), stored.headers()

    def _abort(self, request):
        del self.uploads[request.query["uploadId"]]
        return 204, ""


if __name__ == "__main__":
    print(StandIn(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 0).port, flush=True)
    threading.Event().wait()
