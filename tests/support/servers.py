"""Small HTTP servers on the loopback address."""

import re
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if not path.is_file():
            return super().do_GET()
        data = path.read_bytes()
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if self.server.ranges else None
        if asked:
            data = data[int(asked[1]) : int(asked[2]) + 1]
        self.send_response(206 if asked else 200)
        if self.server.length:
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.server.sent.append(len(data))
            with suppress(ConnectionError):
                self.wfile.write(data)

    def do_HEAD(self):
        return self.do_GET() if Path(self.translate_path(self.path)).is_file() else super().do_HEAD()


class _NoBuckets(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, code = self.server.refusal
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_DELETE = answer


@contextmanager
def _serving(handler, **settings):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(settings, url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def web_server(folder, ranges=True, length=True):
    """Serve a folder. The server's `sent` lists the bytes of each answer."""
    return _serving(partial(_Files, directory=folder), ranges=ranges, length=length, sent=[])


def refusing_store(status, code):
    """Answer every S3 request with one error."""
    return _serving(_NoBuckets, refusal=(status, code))
