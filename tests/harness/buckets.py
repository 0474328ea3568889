"""Places for an archive: a folder, and MinIO behind a gate that can count, refuse and hold up requests."""

import contextlib
import http.client
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from obstore.store import LocalStore, S3Store

from tests.harness.processes import Process, free_port
from tests.harness.tools import need

ACCESS_KEY, SECRET_KEY = "made-up-key", "made-up-secret"


class Place:
    """`url` and `env` are for the relay, and the methods look behind its back."""

    def paths(self):
        return {each["path"] for page in self.store.list() for each in page}

    def owner(self):
        return json.loads(bytes(self.store.get("owner.json").bytes())) if "owner.json" in self.paths() else {}

    def tombstones(self):
        return sorted(path for path in self.paths() if path.startswith("deleted/") and "." not in path)

    def objects(self):
        """Without the two kinds above."""
        found = {}
        for path in sorted(self.paths() - {"probe", "owner.json"}):
            if path.startswith("deleted/"):
                continue
            with contextlib.suppress(FileNotFoundError):
                found[path] = bytes(self.store.get(path).bytes())
        return found

    def segments(self):
        return [path for path in self.objects() if path.endswith(".jsonl.gz")]


class Folder(Place):
    def __init__(self, stack):
        self.path = stack.folder() / "an archive"
        self.url, self.env, self.store = self.path.as_uri(), {}, LocalStore(self.path, mkdir=True)


def minio_is_ready(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=1)
    with contextlib.closing(connection), contextlib.suppress(OSError):
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200


class Minio(Process):
    def __init__(self, folder):
        self.port = free_port()
        (folder / "data/chats").mkdir(parents=True)
        env = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY, "HOME": str(folder)}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        super().__init__(
            [need("minio"), "server", "--address", f"127.0.0.1:{self.port}", "data"], folder, env
        )

    def start(self):
        super().start()
        self.wait_for(lambda: minio_is_ready(self.port), "MinIO to start")
        return self


class S3(Place):
    """A folder of its own in MinIO's bucket."""

    def __init__(self, minio, gate=None):
        self.minio, self.gate, self.url = minio, gate, f"s3://chats/{uuid.uuid4().hex[:8]}"
        options = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY, "region": "us-east-1"}
        self.store = S3Store.from_url(
            self.url,
            endpoint=f"http://127.0.0.1:{minio.port}",
            client_options={"allow_http": True},
            **options,
        )
        options["endpoint"] = f"http://127.0.0.1:{(gate or minio).port}"
        self.env = {f"RELAY_ARCHIVE_{name.upper()}": value for name, value in options.items()}


class Gate(ThreadingHTTPServer):
    """`before(method, path)` may block, or give a status to refuse with. `after` runs before the answer."""

    request_queue_size = 128

    def __init__(self, stack, minio):
        self.port, self.target, self.requests = free_port(), minio.port, []
        self.client = threading.local()
        """Its `port` is that of the request which this thread serves."""
        self.before = self.after = lambda method, path: None
        super().__init__(("127.0.0.1", self.port), _Passing)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        stack.callback(self.server_close)
        stack.callback(self.shutdown)

    def handle_error(self, request, address):
        """Either side may have been killed."""


class _Passing(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def _pass(self):
        gate, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        gate.client.port = self.client_address[1]
        gate.requests.append((self.command, self.path))
        if status := gate.before(self.command, self.path):
            return self.send_error(status)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", gate.target)) as onward:
            onward.request(self.command, self.path, body, dict(self.headers))
            answer = onward.getresponse()
            data = answer.read()
        gate.after(self.command, self.path)
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("transfer-encoding", "content-length", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_POST = do_DELETE = _pass

    def log_message(self, *arguments):
        pass
