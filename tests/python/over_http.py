"""A participant with no NATS code. It serves the URLs in gateway.toml, and a GET returns its state.

Usage: over_http.py PORT
"""

import json
import os
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from standardwebhooks import Webhook, WebhookVerificationError

# The body of a call from the gateway, and the status and body of the answer to it.
Call = dict[str, Any]
Answer = tuple[HTTPStatus, object]

WEBHOOK = Webhook(os.environ["PAVANE_GATEWAY_SECRET"])

# The name of each account, by the key of the call that created it, so that a repeated call adds nothing.
# None records a compensation, which may arrive before the call that it undoes.
accounts: dict[str, str | None] = {}
# For each name, whether its welcome mail is still a draft.
drafts: dict[str, bool] = {}
welcomed: set[str] = set()


def put(url: str, body: object) -> int:
    """Returns the status of a PUT. While the gateway is down, it retries for up to a minute."""
    request = urllib.request.Request(url, json.dumps(body).encode(), method="PUT")
    for _ in range(300):
        try:
            with urllib.request.urlopen(request) as response:
                return int(response.status)
        except urllib.error.HTTPError as refusal:
            if refusal.code < HTTPStatus.INTERNAL_SERVER_ERROR:
                return refusal.code
        except OSError:
            pass
        time.sleep(0.2)
    raise TimeoutError(url)


def create_account(call: Call) -> Answer:
    request = call["events"]["signup.requested"]
    accounts.setdefault(call["forward_key"], request["name"])
    draft_welcome(call["saga"], request["name"])
    return HTTPStatus.OK, request


def delete_account(call: Call) -> Answer:
    accounts[call["forward_key"]] = None
    return HTTPStatus.OK, {}


def bill(call: Call) -> Answer:
    """A test chooses the answer by the plan that it signs up with."""
    plan = call["events"]["names.reserved"]["plan"]
    if plan == "unpaid":
        return HTTPStatus.UNPROCESSABLE_ENTITY, {}
    if plan == "later":
        threading.Timer(0.2, put, [call["callback"], {"succeeded": {}}]).start()
        return HTTPStatus.ACCEPTED, {}
    return HTTPStatus.OK, {}


def draft_welcome(saga_uri: str, name: str) -> None:
    """Joins the saga as the guest `mailer`, as any service can that is given the saga's URI."""
    saga, run_query = saga_uri.split("?")
    drafts.setdefault(name, True)
    status = put(f"{saga}/guests/mailer?{run_query}", {"to": name})
    if status != HTTPStatus.OK:
        drafts[name] = False


def send_draft(call: Call) -> Answer:
    name = call["events"]["guests.signup.mailer"]["to"]
    drafts[name] = False
    welcomed.add(name)
    return HTTPStatus.OK, {}


def drop_draft(call: Call) -> Answer:
    name = call["events"]["guests.signup.mailer"]["to"]
    drafts[name] = False
    return HTTPStatus.OK, {}


ROUTES: dict[str, Callable[[Call], Answer]] = {
    "/create": create_account,
    "/delete": delete_account,
    "/bill": bill,
    "/send-draft": send_draft,
    "/drop-draft": drop_draft,
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        signed_body = self.rfile.read(int(self.headers["content-length"]))
        try:
            call = WEBHOOK.verify(signed_body, dict(self.headers))
        except WebhookVerificationError:
            self.answer(HTTPStatus.UNAUTHORIZED, {})
            return

        status, body = ROUTES[self.path](call)
        self.answer(status, body)

    def do_GET(self) -> None:
        state = {
            "accounts": sorted(name for name in accounts.values() if name),
            "welcomed": sorted(welcomed),
            "drafts": [name for name, is_draft in drafts.items() if is_draft],
        }
        self.answer(HTTPStatus.OK, state)

    def answer(self, status: HTTPStatus, body: object) -> None:
        self.send_response(status)
        if status == HTTPStatus.UNPROCESSABLE_ENTITY:
            self.send_header("Pavane-Outcome", "rejected")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
