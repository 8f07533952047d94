"""A real S3 server on loopback (SeaweedFS), and a proxy that injects faults in front of it.

    server = s3.shared()                       # one for the whole process, ended at exit
    os.environ.update(server.environment())    # or hand it to a rank or a subprocess
    anyshard.save(server.url(), state)         # s3://bucket/<a fresh prefix>

    with s3.Proxy(server.port) as proxy:            # proxy.environment() leads through it
        proxy.inject(503, "PUT .*safetensors", times=2)

Nothing here imports torch.
"""

import atexit
import functools
import hashlib
import hmac
import http.client
import json
import re
import secrets
import shutil
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode

from support.needs import REPOSITORY, online
from support.ports import reserved

HOST = "127.0.0.1"
BUCKET = "checkpoints"
KEY, SECRET = "test-key", "test-secret"


def _weed():
    script = REPOSITORY / "scripts" / "install-seaweedfs.sh"
    done = subprocess.run([script], env=online(), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def _environment(port):
    endpoint = f"http://{HOST}:{port}"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": endpoint,
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }


def _signed(method, path, query, host):
    """The target and headers of a request, by AWS Signature Version 4."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    scope = f"{now[:8]}/us-east-1/s3/aws4_request"
    headers = {"host": host, "x-amz-content-sha256": "UNSIGNED-PAYLOAD", "x-amz-date": now}
    text, names = urlencode(sorted(query.items()), quote_via=quote), ";".join(headers)
    lines = [method, path, text, *map(":".join, headers.items()), "", names, "UNSIGNED-PAYLOAD"]
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    key = f"AWS4{SECRET}".encode()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"):
        key = hmac.digest(key, part.encode(), "sha256")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={KEY}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    )
    return f"{path}?{text}" if text else path, headers


class Server:
    """SeaweedFS with one bucket, with its data under `folder`. Use it in a `with` block."""

    def __init__(self, folder=None):
        weed = _weed()
        self._folder = Path(tempfile.mkdtemp(prefix="weed-", dir=folder))
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (self._folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("s3", "master", "volume", "filer")
        names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        self._held = ExitStack()
        ports = dict(zip(names, self._held.enter_context(reserved(len(names))), strict=True))
        self.port = ports["s3.port"]
        options = {
            "dir": self._folder,
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 4096,
            "volume.max": 64,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
            "s3.config": "keys.json",
        }
        flags = [f"-{name}={value}" for name, value in (options | ports).items()]
        command = [weed, f"-logdir={self._folder}", "server", *flags]
        with open(self._folder / "log", "wb") as log:
            self.process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        self._ports, self._ready, self._log = list(ports.values()), False, None

    def ready(self):
        """Wait until it takes writes. After the first, it holds them until it is 15 s old."""
        deadline, written = time.monotonic() + 120, 0
        while not self._ready:
            if time.monotonic() > deadline or self.process.poll() is not None:
                if self._log is None:  # kept for later callers, without the dump of its threads
                    log = (self._folder / "log").read_text(errors="replace")
                    self._log = log.partition("\ngoroutine ")[0][-3000:]
                self.close()
                raise RuntimeError(f"SeaweedFS did not start:\n{self._log}")
            with suppress(OSError):
                self.request("PUT", "")
                written += self.request("PUT", "/ready", body=b"ready")[0] == 200
            self._ready = written == 2
            time.sleep(0.05)
        return self

    def __enter__(self):
        return self.ready()

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        for port in self._ports:  # it puts sockets there, whatever it is told
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink(missing_ok=True)
        self._held.close()

    def environment(self):
        return _environment(self.port)

    def url(self):
        """A prefix that nothing has been written to."""
        return f"s3://{BUCKET}/{secrets.token_hex(4)}"

    def request(self, method, path, query=None, body=None):
        """The status and body of a request to the bucket, made without the code under test."""
        host = f"{HOST}:{self.port}"
        target, headers = _signed(method, quote(f"/{BUCKET}{path}"), query or {}, host)
        with closing(http.client.HTTPConnection(host, timeout=60)) as connection:
            connection.request(method, target, body, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def keys(self, url):
        """The objects under a URL, relative to it."""
        return self._listed(url, {"list-type": "2"})

    def uploads(self, url):
        """Multipart uploads under a URL that were neither completed nor aborted."""
        return self._listed(url, {"uploads": ""})

    def _listed(self, url, query):
        prefix = url.removeprefix(f"s3://{BUCKET}/") + "/"
        status, body = self.request("GET", "", query | {"prefix": prefix})
        assert status == 200, body
        keys = re.findall("<Key>(.*?)</Key>", body.decode())
        return sorted(key.removeprefix(prefix) for key in keys if not key.endswith("/"))


@functools.cache
def start():
    """Start the shared server without waiting for it, so that it warms up beside other work."""
    server = Server()
    atexit.register(server.close)
    return server


def shared():
    return start().ready()


@dataclass
class Fault:
    action: int | str
    pattern: str
    times: float
    after: int
    hits: int = 0


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def _answer(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        action = proxy.choose(f"{self.command} {self.path}")
        if action == "stall":
            proxy.healed.wait()
        if isinstance(action, int):
            text = f"<Error><Code>Injected{action}</Code></Error>".encode()
            self._send(action, [("Content-Length", len(text))], text)
        elif action not in ("drop", "stall"):
            status, headers, data = self._forward(proxy, body)
            if action != "forget":
                self._send(status, headers, data[: len(data) // 2] if action == "cut" else data)
        self.close_connection = isinstance(action, str)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer

    def _forward(self, proxy, body):
        target, headers = self.path, dict(self.headers)
        if proxy.page_size and "list-type=" in target:
            path, _, text = target.partition("?")
            query = dict(parse_qsl(text)) | {"max-keys": str(proxy.page_size)}
            target, headers = _signed("GET", path, query, self.headers["Host"])
        with closing(http.client.HTTPConnection(HOST, proxy.target, timeout=60)) as connection:
            connection.request(self.command, target, body or None, headers)
            response = connection.getresponse()
            data, kept = response.read(), dict(response.getheaders())
        if kept.pop("Transfer-Encoding", None):
            kept["Content-Length"] = len(data)
        return response.status, kept.items(), data

    def _send(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)


class Proxy:
    """Passes requests on to the server at `port`, except those that a fault matches."""

    def __init__(self, port):
        self.target = port
        self.page_size = None  # if set, listings come in pages of this many keys
        self.requests = []  # "METHOD /path?query", in order
        self.healed = threading.Event()
        self._faults, self._lock = [], threading.Lock()
        self._http = ThreadingHTTPServer((HOST, 0), _Handler)
        self._http.socket.listen(128)
        self._http.proxy, self.port = self, self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.heal()
        self._http.shutdown()
        self._http.server_close()

    def environment(self):
        return _environment(self.port)

    def inject(self, action, pattern="", times=float("inf"), after=0):
        """Spoil the requests whose "METHOD /path?query" matches, past the first `after`.

        `action` is an HTTP status, "drop" (the connection), "stall" (until `heal`), "cut" (the
        answer's body in half) or "forget" (carry the request out, then drop the connection).
        """
        self.healed.clear()
        self._faults.append(Fault(action, pattern, times, after))
        return self._faults[-1]

    def heal(self):
        self._faults = []
        self.healed.set()

    def count(self, pattern):
        return sum(re.search(pattern, request) is not None for request in self.requests)

    def choose(self, request):
        with self._lock:
            self.requests.append(request)
            for fault in self._faults:
                if re.search(fault.pattern, request) and fault.hits < fault.times:
                    fault.after -= 1
                    if fault.after < 0:
                        fault.hits += 1
                        return fault.action
        return None
