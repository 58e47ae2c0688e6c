"""Stands in for the Hugging Face Hub, on loopback, with one dataset."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        fault = hub.faults.pop(0) if hub.faults else hub.status
        if isinstance(fault, int):
            self.send_error(fault)
            return
        pages = {}
        for commit, files in hub.commits.items():
            listing = {"id": hub.dataset, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            for suffix in ("", f"/revision/{commit}"):
                pages[f"/api/datasets/{hub.dataset}{suffix}"] = json.dumps(listing).encode()
            pages |= {f"/datasets/{hub.dataset}/resolve/{commit}/{name}": content for name, content in files.items()}
        body = pages.get(self.path.partition("?")[0], b"")
        status, tag = 200 if body else 404, abs(hash(body))
        if body and hub.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            status, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{tag}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            hub.sent_bytes += len(body)
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET


@contextmanager
def serve_dataset(name, files, cache, monkeypatch):
    """The last of the server's `commits` is the newest. Each of its `faults`, a status or "cut", spoils one reply."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        vars(server).update(dataset=name, commits={COMMIT: files}, status=None, faults=[], ranges=True, sent_bytes=0)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # The client builds its download template from the endpoint at import, so both must point here.
        template = huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE
        template = endpoint + template.removeprefix(huggingface_hub.constants.ENDPOINT)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        try:
            yield server
        finally:
            server.shutdown()
