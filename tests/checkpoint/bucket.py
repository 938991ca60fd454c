"""As much of Google Cloud Storage's JSON API as gcsfs and TensorStore use, served on loopback from memory."""

import contextlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse

_OBJECT = re.compile(r".*?/b/[^/]+/o/(.+?)(?:/(?:rewriteTo/b/[^/]+|moveTo)/o/(.+))?")
_TIME = "2026-01-01T00:00:00.000Z"


@contextlib.contextmanager
def inference_model():
    """Yields the objects by name, as `(generation, bytes)`, and the variables that send every client here alone."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.uploads, server.numbers, server.lock = {}, {}, itertools.count(1), threading.Lock()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        variables = dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{host}")
        variables |= dict.fromkeys(("GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"), host)
        variables |= {"NO_GCE_CHECK": "true", "FSSPEC_GCS_TOKEN": "anon", "TENSORSTORE_GCS_BACKEND": "gcs"}
        variables |= {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none"}
        try:
            yield server.objects, variables
        finally:
            server.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, *headers = self._answer(url.path, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", len(content))):
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_any

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def _answer(self, path, body):
        if path.startswith("/upload"):
            return self._upload(body)
        if not (found := _OBJECT.fullmatch(path)):
            return 200, self._list() if path.rstrip("/").endswith("/o") else {
                "kind": "storage#bucket",
                "name": "bucket",
            }
        name, objects = urllib.parse.unquote(found[1]), self.server.objects
        if name not in objects:
            return 404, {"error": {"code": 404, "message": "No such object"}}
        if refusal := self._unmet(name):
            return refusal
        generation, content = objects[name]
        if self.command == "DELETE":
            del objects[name]
            return 204, b""
        if "/moveTo/" in path:
            return self._put(urllib.parse.unquote(found[2]), objects.pop(name)[1])
        if found[2]:
            return 200, {"done": True, "resource": self._put(urllib.parse.unquote(found[2]), content)[1]}
        if self.query.get("alt") != "media":
            return 200, self._facts(name)
        if not (asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, ("x-goog-generation", generation)
        span = (
            range(len(content))[int(asked[1]) : int(asked[2] or len(content)) + 1]
            if asked[1]
            else range(len(content))[-int(asked[2]) :]
        )
        whereabouts = "Content-Range", f"bytes {span.start}-{span.stop - 1}/{len(content)}"
        return 206, content[span.start : span.stop], ("x-goog-generation", generation), whereabouts

    def _upload(self, body):
        kind, uploads = self.query["uploadType"], self.server.uploads
        if kind == "media":
            return self._put(self.query["name"], body)
        if kind == "multipart":
            _, facts, content = body.removesuffix(b"\n--==0==--").split(b"--==0==", 2)
            return self._put(json.loads(facts.partition(b"\n\n")[2])["name"], content.partition(b"\n\n")[2])
        if not (number := self.query.get("upload_id")):
            uploads[number := str(next(self.server.numbers))] = json.loads(body)["name"], bytearray()
            return 200, {}, ("Location", f"http://{self.headers['Host']}{self.path}&upload_id={number}")
        name, content = uploads[number]
        content += body
        if self.headers["Content-Range"].endswith("*"):
            return 308, b"", ("Range", f"bytes=0-{len(content) - 1}")
        return self._put(name, bytes(content))

    def _put(self, name, content):
        if refusal := self._unmet(name):
            return refusal
        self.server.objects[name] = next(self.server.numbers), content
        return 200, self._facts(name)

    def _unmet(self, name):
        generation = str(self.server.objects.get(name, [0])[0])
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412, {}
        return (304, b"") if self.query.get("ifGenerationNotMatch") == generation else None

    def _facts(self, name):
        generation, content = self.server.objects[name]
        facts = {"name": name, "bucket": "bucket", "size": str(len(content)), "generation": str(generation)}
        return facts | {"kind": "storage#object", "updated": _TIME, "timeCreated": _TIME}

    def _list(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        first, end = self.query.get("startOffset", ""), self.query.get("endOffset", "\U0010ffff")
        names = [name for name in sorted(self.server.objects) if name.startswith(prefix) and first <= name < end]
        deeper = [name for name in names if delimiter and delimiter in name.removeprefix(prefix)]
        prefixes = sorted({name[: name.index(delimiter, len(prefix)) + 1] for name in deeper})
        items = [self._facts(name) for name in names if name not in deeper]
        return {"kind": "storage#objects", "items": items, "prefixes": prefixes}
