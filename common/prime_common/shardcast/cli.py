"""prime-shardcast."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import structlog
import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, TextColumn, TimeRemainingColumn, TransferSpeedColumn
from rich.progress import Progress as Bars

from prime_common import shardcast
from prime_common.errors import PrimeError
from prime_common.protocol.base import Address
from prime_common.protocol.signing import checksum_address
from prime_common.runtime.cli import (
    JsonFlag,
    MetricsPort,
    PasswordFile,
    make_app,
    print_result,
    run_app,
    stop_on_signal,
)
from prime_common.runtime.metrics import serve_metrics, watch_disk
from prime_common.runtime.tls import make_certificate, server_tls
from prime_common.runtime.wallets import load_wallet
from prime_common.shardcast.fetching.transfer import parse_url
from prime_common.shardcast.publishing.store import FULL_EVERY
from prime_common.shardcast.publishing.writer import Progress

app = make_app("Send model weights as signed, sparse deltas, through relays that nobody has to trust.")
log = structlog.get_logger()

StoreOption = Annotated[Path, typer.Option("--store", envvar="PRIME_STORE", help="The store's folder.")]
Port = Annotated[int, typer.Option(envvar="PRIME_PORT", min=1, max=65535, help="The port to listen on.")]
Host = Annotated[str, typer.Option(envvar="PRIME_HOST", help="The address to listen on; 0.0.0.0 for every one.")]
Publisher = Annotated[str, typer.Option(envvar="PRIME_PUBLISHER", help="The address that signs the manifests.")]
ClientMbps = Annotated[
    float | None,
    typer.Option(
        envvar="PRIME_CLIENT_MBPS",
        min=1,
        help="Mbit/s for each client address. Without it: 1000, and no limit on loopback.",
    ),
]
TlsCert = Annotated[Path | None, typer.Option(envvar="PRIME_TLS_CERT", help="Serve HTTPS with this PEM chain.")]
TlsKey = Annotated[Path | None, typer.Option(envvar="PRIME_TLS_KEY", help="The certificate's PEM key.")]


@app.command()
def publish(
    model_dir: Annotated[Path, typer.Argument(help="A folder with safetensors weights.")],
    store: StoreOption,
    wallet: Annotated[Path, typer.Option(envvar="PRIME_WALLET", help="The key that signs the manifest.")],
    password_file: PasswordFile = None,
    full_every: Annotated[
        int, typer.Option(envvar="PRIME_FULL_EVERY", min=1, help="Versions between full checkpoints.")
    ] = FULL_EVERY,
    keep_last: Annotated[
        int | None,
        typer.Option(envvar="PRIME_KEEP_LAST", min=1, help="Then remove all but this many versions and their bases."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Add the next version to a store."""
    key = load_wallet(wallet, password_file)
    origin = shardcast.Store(store)
    with _bar("Publishing") as progress:
        manifest = origin.publish(model_dir, key, full_every, progress)
    sent = {file.name for file in manifest.files}
    if others := sorted(path.name for path in model_dir.glob("[!.]*") if path.name not in sent):
        log.warning("left out: only safetensors, JSON and tokenizer text are published", files=others[:20])
    if keep_last:
        origin.prune(keep_last)
    fields = ("version", "content_hash", "full_bytes", "update_bytes")
    result = {"publisher": key.address} | {field: getattr(manifest, field) for field in fields}
    sizes = f"The update is {manifest.update_bytes:,} bytes, and the checkpoint {manifest.full_bytes:,}."
    print_result(as_json, result, [f"Published version {manifest.version} as {key.address}.", sizes])


@app.command()
def serve(
    store: StoreOption,
    port: Port,
    host: Host = "127.0.0.1",
    client_mbps: ClientMbps = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    metrics_port: MetricsPort = None,
) -> None:
    """Serve a store as the origin."""
    tls = server_tls(tls_cert, tls_key)
    stop = stop_on_signal()
    serve_metrics(metrics_port)
    with shardcast.serve(store, host, port, client_mbps, tls=tls) as server:
        log.info("serving", url=server.url, store=str(store), versions=len(shardcast.Store(store).versions()))
        stop.wait()


@app.command()
def relay(
    upstream: Annotated[
        list[str], typer.Option(envvar="PRIME_UPSTREAM", help="The origin or another relay. May be repeated.")
    ],
    store: StoreOption,
    port: Port,
    publisher: Annotated[
        str | None,
        typer.Option(
            envvar="PRIME_PUBLISHER",
            help="Mirror only what this address signs. Without it: every run that a pool's origin lists.",
        ),
    ] = None,
    host: Host = "127.0.0.1",
    client_mbps: ClientMbps = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    metrics_port: MetricsPort = None,
) -> None:
    """Mirror a store, check it, and serve it on."""
    tls = server_tls(tls_cert, tls_key)
    stop = stop_on_signal()
    watch_disk(store)
    serve_metrics(metrics_port)
    with shardcast.relay(
        store, upstream, _address(publisher) if publisher else None, host, port, client_mbps, tls
    ) as server:
        log.info("relaying", url=server.url, upstream=upstream)
        stop.wait()


@app.command()
def fetch(
    sources: Annotated[
        list[str], typer.Option("--from", envvar="PRIME_FROM", help="A relay or the origin. May be repeated.")
    ],
    into: Annotated[Path, typer.Option(envvar="PRIME_INTO", help="The folder that keeps the downloads.")],
    publisher: Publisher,
    wait_seconds: Annotated[
        float, typer.Option(envvar="PRIME_WAIT_SECONDS", min=0, help="Give up after this long without progress.")
    ] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Bring a folder to the newest version, by deltas where it can."""
    for url in sources:
        parse_url(url)
    address = _address(publisher)
    stop = stop_on_signal()
    with _bar("Downloading") as progress, shardcast.Client(into, sources, address, 2, stop, progress) as client:
        manifest, path = client.fetch_newest(wait_seconds)
    result = {"version": manifest.version, "path": str(path), "bytes_downloaded": client.bytes_downloaded}
    text = f"Version {manifest.version} is in {path} ({client.bytes_downloaded:,} bytes downloaded)."
    print_result(as_json, result, [text])


@app.command()
def make_cert(
    hosts: Annotated[list[str], typer.Argument(help="Each name or IP address that clients will use.")],
    tls_cert: Annotated[Path, typer.Option(envvar="PRIME_TLS_CERT", help="The new certificate's file.")],
    tls_key: Annotated[Path, typer.Option(envvar="PRIME_TLS_KEY", help="The new key's file.")],
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long it is valid.")] = 365,
) -> None:
    """Make a self-signed certificate for a relay or the orchestrator's API."""
    make_certificate(hosts, tls_cert, tls_key, days)
    print(f"Wrote {tls_cert}, and its key to {tls_key}. Give clients the certificate, to name in PRIME_TLS_CA.")


def _address(text: str) -> Address:
    # The text is not echoed: it may be a private key, pasted by mistake.
    if not re.fullmatch(r"(0[xX])?[0-9a-fA-F]{40}", text.strip()):
        raise PrimeError("--publisher takes an address: 0x and 40 hex digits. `prime-shardcast publish` prints it.")
    return checksum_address(text.strip())


@contextmanager
def _bar(label: str) -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = TextColumn(label), BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Bars(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        task = bars.add_task(label, total=None)
        yield lambda done, total: bars.update(task, completed=done, total=total)


def main() -> None:
    run_app(app)
