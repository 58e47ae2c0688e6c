"""A dataset on the Hugging Face Hub, read in place at one commit. Nothing is downloaded ahead or kept on disk."""

import threading
from collections.abc import Callable
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

import huggingface_hub
import structlog
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from prime_common.environments.data.hub import list_split
from prime_common.environments.data.source import Source
from prime_common.errors import PrimeError
from prime_common.runtime.files import write_atomically
from prime_common.runtime.retrying import wait_for
from prime_trainer.supervised.text.files import TextFile, TextFiles, TextUnavailable
from prime_trainer.supervised.text.settings import TextSource

log = structlog.get_logger()
T = TypeVar("T")

_MORE_FORMATS = tuple(f".{kind}{packed}" for kind in ("fasta", "fa", "fastq", "fq", "txt") for packed in ("", ".gz"))
_TIMEOUT_SECONDS = 30


class _HubDown(TextUnavailable):
    """A failure that may pass."""


def open_dataset(source: TextSource, pins: Path, stop: threading.Event) -> TextFiles:
    """The first call notes the dataset's commit in the folder `pins`, and later ones read that commit."""
    name = source.name
    pin = pins / f"{sha256(f'{name}@{source.revision}'.encode()).hexdigest()[:32]}.txt"

    def patiently(request: Callable[[], T]) -> T:
        return wait_for("the Hugging Face Hub", partial(_ask, name, request), _HubDown, stop, limit_seconds=30)

    def open_file(path: str) -> TextFile:
        url = huggingface_hub.hf_hub_url(name, path, repo_type="dataset", revision=commit)
        measure = cache(lambda: patiently(partial(_measure, url)))
        return TextFile(f"{name}/{path}", measure, lambda start, end: patiently(partial(_fetch, url, start, end)))

    pinned = pin.read_text(encoding="utf-8") if pin.is_file() else None
    split = Source(dataset=name, subset=source.subset, split=source.split, revision=pinned or source.revision)
    listing = partial(list_split, split, _MORE_FORMATS)
    # A run that has never reached the Hub more likely has a wrong setting than a passing fault.
    commit, paths = patiently(listing) if pinned else _ask(name, listing)
    if not pinned:
        write_atomically(pin, commit.encode())
    log.info("reading a dataset from the Hub", dataset=name, revision=commit, files=len(paths))
    return TextFiles([open_file(path) for path in paths], sha256("\n".join([commit, *paths]).encode()).hexdigest())


def _ask(name: str, request: Callable[[], T]) -> T:
    try:
        return request()
    except PrimeError:
        raise
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        status = getattr(getattr(error, "response", None), "status_code", None)
        lasting = status in (400, 401, 403, 404, 410, 416) or isinstance(
            error, HFValidationError | OfflineModeIsEnabled
        )
        cause = f"HTTP {status}" if status else type(error).__name__
        raise (TextUnavailable if lasting else _HubDown)(
            f"Cannot read the dataset {name} on the Hugging Face Hub ({cause}). "
            "Check the name, the revision and the network, and set HF_TOKEN if it is private or gated."
        ) from None


def _measure(url: str) -> int:
    if (size := huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS).size) is None:
        raise TextUnavailable(f"The Hub does not give the size of {url}. Download the files, and give their `path`.")
    return int(size)


def _fetch(url: str, start: int, end: int) -> bytes:
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    session = huggingface_hub.get_session()
    with session.stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as response:
        response.raise_for_status()
        if response.status_code != 206 and (start or response.headers.get("Content-Length") != str(end)):
            raise TextUnavailable(f"{url} is not served in parts. Download the files, and give their `path`.")
        data: bytes = response.read()
    if len(data) != end - start:
        raise _HubDown(f"The Hub sent {len(data):,} bytes of {url}, and not {end - start:,}.")
    return data
