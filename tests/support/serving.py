"""A web server on loopback, which also answers as much of the hub's interface as huggingface_hub asks."""

import contextlib
import hashlib
import http.server
import json
import threading
import time
from typing import NamedTuple
from urllib.parse import unquote


class Answer(NamedTuple):
    body: bytes = b""
    status: int = 200
    # Beside Content-Length, which None leaves out.
    headers: tuple = ()
    # The wait after each 64 KiB.
    pause: float = 0


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer = self.server.answers.get(unquote(self.path), Answer(b"<html>Not found</html>", 404))
        if callable(self.answer):
            self.answer = self.answer(self.headers)
        self.send_response(self.answer.status)
        for name, value in {"Content-Length": len(self.answer.body), **dict(self.answer.headers)}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.server.asked.append(unquote(self.path))
        self.do_HEAD()
        with contextlib.suppress(ConnectionError):
            for start in range(0, len(self.answer.body), 1 << 16):
                self.wfile.write(self.answer.body[start : start + (1 << 16)])
                time.sleep(self.answer.pause)

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.asked, self.address = {}, [], f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def offer(self, path, body=b"", **details):
        """Return the link."""
        self.answers[path] = body if callable(body) else Answer(body, **details)
        return self.address + path

    def offer_repository(self, name, files, revision=None):
        commit = hashlib.sha1(repr((files, revision)).encode()).hexdigest()
        listing = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        self.offer(f"/api/models/{name}" + (f"/revision/{revision}" if revision else ""), json.dumps(listing).encode())
        for file, body in files.items():
            headers = (("X-Repo-Commit", commit), ("ETag", f'"{hashlib.sha256(body).hexdigest()}"'))
            self.offer(f"/{name}/resolve/{commit}/{file}", body, headers=headers)

    def stop(self):
        self.shutdown()
        self.server_close()
