"""Serve the labelling page on this machine alone, to whoever has the token in its address."""

import json
import secrets
import threading
import webbrowser
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from unite.labelling.answers import Change, Place
from unite.labelling.session import Session
from unite.utils.errors import RunError, UserError
from unite.utils.logs import log

_LOOPBACK = "127.0.0.1"
_JSON = "application/json"
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; connect-src 'self'; img-src 'self' data:; "
    "style-src 'unsafe-inline'; script-src 'unsafe-inline'; frame-ancestors 'none'",
}


class Server(ThreadingHTTPServer):
    """Takes its port when it is constructed, so that a taken one is refused at once."""

    daemon_threads = False  # closing waits for an answer that is being written
    session: Session

    def __init__(self, port: int) -> None:
        try:
            super().__init__((_LOOPBACK, port), _Handler)
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot serve on port {port}: {error}. Give another --port.") from None
        self.token = secrets.token_urlsafe(24)
        # Other users of a machine can read a browser's command line, so that gets a token which
        # leads to the real one only once.
        self.launch_tokens = [secrets.token_urlsafe(24)]

    def serve(self, session: Session) -> None:
        """Open the page in a browser, and serve it until Ctrl-C."""
        self.session, origin = session, f"http://{_LOOPBACK}:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()
        try:
            launch = f"{origin}/{self.launch_tokens[0]}/"
            log.info(
                "Answer at %s/%s/\nEach answer is saved at once. Ctrl-C ends this.",
                origin,
                self.token,
            )
            threading.Thread(target=webbrowser.open, args=[launch], daemon=True).start()
            with suppress(KeyboardInterrupt):
                session.keep_suggesting()
        finally:
            self.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 2  # seconds. A browser opens connections that it may never use

    def do_GET(self) -> None:
        address = urlsplit(self.path)
        token, _, route = address.path[1:].partition("/")
        if token in self.server.launch_tokens:
            self.server.launch_tokens.clear()
            return self._send(HTTPStatus.SEE_OTHER, Location=f"/{self.server.token}/")
        if not secrets.compare_digest(token.encode(), self.server.token.encode()):
            advice = b"Open the address that `unite label` printed. It is new at each start."
            return self._send(HTTPStatus.FORBIDDEN, "text/plain", advice)
        try:
            if self.command == "POST":
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                reply = _JSON, json.dumps(self._write(route, body)).encode()
            else:
                query = parse_qs(address.query).get("place")
                reply = self._read(route, _place(json.loads(query[0])) if query else None)
        except (UserError, RunError) as error:
            return self._send(
                HTTPStatus.CONFLICT, "text/plain", str(error).encode(errors="replace")
            )
        except (LookupError, TypeError, ValueError):
            log.debug("Refused a request for %r.", route, exc_info=True)
            return self._send(HTTPStatus.BAD_REQUEST, "text/plain", b"Reload the page.")
        self._send(HTTPStatus.OK, *reply)

    do_POST = do_GET

    def _read(self, route: str, place: Place | None) -> tuple[str, bytes]:
        session = self.server.session
        match route, place:
            case "", _:
                return "text/html", Path(__file__).with_name("page.html").read_bytes()
            case "state", _:
                return _JSON, json.dumps(session.state(place)).encode()
            case "photo", Place(image):
                return "image/jpeg", session.photo(image)
            case "guess", Place(image):
                return "image/png", session.guess(image)
            case "close", Place():
                return "image/jpeg", session.close_up(place)
        raise LookupError(route)

    def _write(self, route: str, body: Any) -> list[Change]:
        if route == "change":
            changes = [Change(_place(place), before, after) for place, before, after in body]
            return self.server.session.change(changes)
        if route == "lost":
            return self.server.session.settle_lost(int(body[0]), bool(body[1]))
        if route == "rename":
            return self.server.session.rename(*map(str, body))
        raise LookupError(route)

    def _send(self, status: HTTPStatus, kind: str = "", body: bytes = b"", **more: str) -> None:
        described = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        with suppress(ConnectionError):  # the page may have moved on
            self.send_response(status)
            for name, value in (_HEADERS | described | more).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since each request's line holds the token."""


def _place(values: Any) -> Place:
    image, x, y = values
    return Place(str(image), int(x), int(y))
