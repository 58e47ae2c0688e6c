"""Checkpoints that drift as they do in training, and servers that misbehave."""

import json
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from blake3 import blake3

from prime_common.protocol.signing import Key
from prime_common.shardcast import Store
from tests.support.waiting import eventually

PUBLISHER = Key(b"\x07" * 32)
COMMAND = [str(Path(sys.executable).with_name("prime-shardcast"))]
_DTYPES = {"uint16": "BF16", "float32": "F32", "int64": "I64", "uint8": "U8"}


def safetensors_header(shapes, metadata=None):
    """`shapes` gives each tensor's numpy dtype and length. uint16 stands for bf16."""
    entries, offset = {"__metadata__": metadata or {"format": "pt"}}, 0
    for name, (dtype, length) in shapes.items():
        end = offset + np.dtype(dtype).itemsize * length
        entries[name] = {"dtype": _DTYPES[np.dtype(dtype).name], "shape": [length], "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def save_tensors(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(safetensors_header({name: (each.dtype, len(each)) for name, each in tensors.items()}, metadata))
        for tensor in tensors.values():
            file.write(tensor)


def nudge(words, random, share=0.01):
    """Moves that share of the words by one ulp, or a tenth of them by more."""
    positions = np.cumsum(random.geometric(share, int(len(words) * share * 1.1) + 10)) - 1
    positions = positions[positions < len(words)]
    sizes = np.where(random.random(len(positions)) < 0.9, 1, random.integers(2, 20, len(positions)))
    words[positions] += (sizes * random.choice([-1, 1], len(positions))).astype(words.dtype)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


class Run:
    """A publisher that remembers the bytes of every version."""

    def __init__(self, folder, words=100_000, seed=0):
        self.model = folder / "model"
        self.store = Store(folder / "origin")
        self.random = np.random.default_rng(seed)
        self.weights = self.random.integers(0, 2**16, words, dtype=np.uint16)
        self.manifests, self.files = [], []
        self.save()
        (self.model / "config.json").write_text('{"model_type": "test"}')

    def save(self, metadata=None):
        save_tensors(self.model / "model.safetensors", {"weight": self.weights}, metadata)

    def publish(self, **options):
        self.manifests.append(self.store.publish(self.model, PUBLISHER, **options))
        self.files.append(files_of(self.model))
        return self.manifests[-1]

    def step(self, count=1, **options):
        for _ in range(count):
            nudge(self.weights, self.random)
            self.save()
            self.publish(**options)
        return self.manifests[-1]

    def cost(self, client, version, wait_seconds=5):
        """Fetches the version, checks its bytes, and returns how many were downloaded."""
        before = client.bytes_downloaded
        path = client.fetch(version, self.manifests[version].content_hash, wait_seconds)
        assert files_of(path) == self.files[version]
        return client.bytes_downloaded - before


class Folders:
    """Stands in for a Follower where there is no store. `find` gives a version's folder, by its number and hash."""

    def __init__(self, find):
        self._find = find

    def prefetch(self, *_):
        pass

    def patch(self, *_):
        return False

    def using(self, version, policy_hash):
        return nullcontext(self._find(version, policy_hash))


def is_shard(path):
    return path.startswith("/versions/") and not path.endswith(".json")


def flip(body):
    return body[:-1] + bytes([body[-1] ^ 1])


@contextmanager
def scripted_relay(root, alter=lambda request, body: body, tls=None):
    """Serves `alter(request, the file's bytes)`. It returns None once it has written a reply of its own."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            with suppress(ConnectionError):
                try:
                    body = alter(self, (root / self.path[1:]).read_bytes())
                except FileNotFoundError:
                    self.send_error(404)
                    return
                if body is not None:
                    self.begin(len(body))
                    self.wfile.write(body)

        def begin(self, size=None):
            self.send_response(200)
            if size is not None:
                self.send_header("Content-Length", str(size))
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.ended, server.url = [], threading.Event(), f"http://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def listening(command, port):
    """Runs a server process, and yields it once its port is open. Its `url` is set."""

    def is_open():
        assert process.poll() is None, f"{command[0]} ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([str(word) for word in command], stderr=subprocess.DEVNULL) as process:
        process.url = f"http://127.0.0.1:{port}"
        try:
            eventually(is_open)
            yield process
        finally:
            process.terminate()


def relay_process(store, upstream, *options):
    port = free_port()
    arguments = ["--upstream", upstream, "--store", store, "--port", port, "--publisher", PUBLISHER.address]
    return listening([*COMMAND, "relay", *arguments, *options], port)


def find_nginx():
    return shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


def nginx(root, scratch):
    port = free_port()
    scratch.mkdir(parents=True, exist_ok=True)
    folders = "".join(f"{kind}_temp_path {scratch};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (scratch / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {scratch}/pid; events {{}} http {{ access_log off; {folders}"
        f"server {{ listen 127.0.0.1:{port}; root {root}; sendfile on; location ~ /\\. {{ return 404; }} }} }}"
    )
    return listening([find_nginx(), "-e", "stderr", "-c", scratch / "nginx.conf"], port)


def write_checkpoint(folder, size):
    """A model of one bf16 tensor, written in pieces. Returns the path of its weights."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(safetensors_header({"weight": (np.uint16, size // 2)}))
        for start in range(0, size // 2, 2**23):
            file.write(random.integers(0, 2**16, min(2**23, size // 2 - start), dtype=np.uint16))
    return folder / "model.safetensors"


def nudge_checkpoint(path, seed, share=0.01):
    """The same changes repeat every 16 MiB. Patches are coded block by block, so they gain nothing from that."""
    pattern = np.zeros(2**23, np.uint16)
    nudge(pattern, np.random.default_rng(seed), share)
    positions = np.flatnonzero(pattern)
    with path.open("rb") as file:
        words = np.memmap(path, np.uint16, "r+", offset=8 + int.from_bytes(file.read(8), "little"))
    for start in range(0, len(words), len(pattern)):
        inside = positions[positions < len(words) - start]
        words[start + inside] += pattern[inside]


def file_hash(path):
    """Plain BLAKE3, on one thread."""
    hasher, buffer = blake3(), memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            hasher.update(buffer[:size])
    return hasher.hexdigest()
