"""An HTTP server on loopback that speaks as a Determined master does, and what plays on it."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from tests.support.commands import offline_environment
from tests.support.stub_experiment import Refusal

TOKEN = "token"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            signed_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
            in_a_task = "Grpc-Metadata-x-allocation-token" in self.headers
            if not (signed_in or in_a_task or self.path == "/info"):
                raise Refusal(401, "invalid credentials")
            status, reply = 200, self.server.answer(self.command, self.path, body)
        except Refusal as refusal:
            status, text = refusal.args
            code, reason = (3, "InvalidArgument") if status == 400 else (5, "NotFound")
            reply = {"error": {"code": code, "reason": reason, "error": text}}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if isinstance(reply, bytes):  # an archive
            self.wfile.write(reply)
            return
        for line in reply if isinstance(reply, list) else [reply]:  # a list is a stream
            self.wfile.write(json.dumps(line).encode() + b"\n")

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Loopback(ThreadingHTTPServer):
    """`environment` is for a `det` or `unite` that is logged in to it."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.home, self.url = home, f"http://127.0.0.1:{self.server_port}"
        self.login = {"DET_MASTER": self.url, "DET_USER": "user", "DET_USER_TOKEN": TOKEN}
        self.login["XDG_CONFIG_HOME"] = str(home / "config")
        self.environment = offline_environment(home) | self.login
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # a trial that ends drops its long poll

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def split(address):
    """Return a request's path, and its query as a dict."""
    parts = urlsplit(address)
    return parts.path, dict(parse_qsl(parts.query))


class RecordedMaster(Loopback):
    """Gives the replies that a real master gave, from a file with one request on each line."""

    def __init__(self, home, recording):
        super().__init__(home)
        self.exchanges = [json.loads(line) for line in recording.read_text().splitlines()]

    def answer(self, method, address, body):
        for exchange in self.exchanges:
            if (exchange["method"], split(exchange["path"])) == (method, split(address)):
                return exchange.get("reply", exchange.get("reply_lines"))
        number = re.search(r"experiments/(\d+)$", address)
        raise Refusal(404, f"experiment '{number[1]}' not found" if number else "Not Found")
