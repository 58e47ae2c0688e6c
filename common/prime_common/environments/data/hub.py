"""Fetches one split of a Hugging Face dataset as plain files. No code from the dataset is ever run."""

import json
import re
from fnmatch import fnmatch
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import structlog
from huggingface_hub.file_download import repo_folder_name

from prime_common.environments.data.source import Source
from prime_common.errors import PrimeError
from prime_common.runtime.files import write_atomically

log = structlog.get_logger()

_FORMATS = (".parquet", ".jsonl", ".jsonl.gz", ".json", ".json.gz", ".csv", ".csv.gz", ".tsv", ".tsv.gz")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json")


def download_split(source: Source) -> list[tuple[str, Path]]:
    """Each file's name and its place in the Hub's cache. All come from one commit."""
    repository = str(source.dataset)
    try:
        hub, (commit, names) = huggingface_hub.HfApi(), list_split(source)
        paths = [Path(hub.hf_hub_download(repository, name, repo_type="dataset", revision=commit)) for name in names]
        _remember(source, commit, names)
        return [(f"{repository}/{name}", path) for name, path in zip(names, paths, strict=True)]
    except PrimeError:
        raise
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else type(error).__name__
    # A Hub that says no, as it does for a dataset that was removed, is not down.
    if status not in (401, 403, 404) and (cached := _recall(source)):
        log.warning("the Hub cannot be reached, so the cached copy is read", dataset=repository, cause=cause)
        return cached
    raise PrimeError(
        f"Cannot fetch the dataset {repository} from the Hugging Face Hub ({cause}). "
        "Check the name and the network, set HF_TOKEN if it is private or gated, or give the path of a file."
    )


def list_split(source: Source, more_formats: tuple[str, ...] = ()) -> tuple[str, list[str]]:
    """The commit that the revision names now, and the split's files in it. The client's errors pass through."""
    info = huggingface_hub.HfApi().dataset_info(str(source.dataset), revision=source.revision, timeout=30)
    configs = (info.card_data.get("configs") if info.card_data else None) or []
    return str(info.sha), choose_files([file.rfilename for file in info.siblings or ()], configs, source, more_formats)


def _listing_path(source: Source) -> Path:
    """Lists the files of a split that was fetched whole. The cache alone cannot show that a shard is missing."""
    folder = Path(huggingface_hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=source.name, repo_type="dataset"))
    key = sha256(json.dumps([source.revision or "main", source.subset, source.split]).encode()).hexdigest()[:32]
    return folder / f"prime-swarm-{key}.json"


def _remember(source: Source, commit: str, names: list[str]) -> None:
    try:
        for revision in {source.revision, commit}:
            path = _listing_path(source.model_copy(update={"revision": revision}))
            write_atomically(path, json.dumps({"commit": commit, "files": names}).encode())
    except OSError as error:
        log.warning("the dataset will not load while the Hub is down", dataset=source.name, cause=str(error))


def _recall(source: Source) -> list[tuple[str, Path]] | None:
    """None unless the cache holds every file of the split."""
    try:
        listing = json.loads(_listing_path(source).read_bytes())
        found = {
            name: huggingface_hub.try_to_load_from_cache(source.name, name, None, listing["commit"], "dataset")
            for name in listing["files"]
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        log.debug("the dataset is not in the cache", dataset=source.name, cause=repr(error))
        return None
    files = [(f"{source.name}/{name}", Path(path)) for name, path in found.items() if isinstance(path, str)]
    return files if len(files) == len(found) else None


def choose_files(
    names: list[str], configs: list[dict[str, Any]], source: Source, more_formats: tuple[str, ...] = ()
) -> list[str]:
    """Follows the `configs` of the dataset's card if it has them, and otherwise looks for the split in file names."""
    formats = _FORMATS + more_formats
    data = sorted(name for name in names if name.endswith(formats) and PurePosixPath(name).name not in _NOT_DATA)
    config = _choose_config(configs, source) if configs else {}
    if "data_files" in config:
        patterns = _find_patterns(config["data_files"], source.split)
        chosen = [name for name in data if any(fnmatch(name, pattern.replace("**/", "*")) for pattern in patterns)]
    else:
        folder = config.get("data_dir") or (None if configs else source.subset)
        data = [name for name in data if not folder or name.startswith(f"{folder.rstrip('/')}/")]
        chosen = [name for name in data if _names_split(name, re.escape(source.split))]
        if not chosen and source.split == "train":
            chosen = [name for name in data if not _names_split(name, "test|validation|valid|val|dev|eval")]
        # Some datasets hold the same rows in several formats.
        best = next((suffix for suffix in formats if any(name.endswith(suffix) for name in chosen)), "")
        chosen = [name for name in chosen if name.endswith(best)]
    if not chosen:
        raise PrimeError(f"{source.dataset} has no data files for the split {source.split!r}. Set `split` or `subset`.")
    return chosen


def _choose_config(configs: list[dict[str, Any]], source: Source) -> dict[str, Any]:
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    marked = [name for name, config in by_name.items() if config.get("default") or len(by_name) == 1]
    name = source.subset or next(iter(marked), "default")
    if name not in by_name:
        raise PrimeError(f"{source.dataset} has the subsets {sorted(by_name)[:20]}. Set `subset` to one of them.")
    return by_name[name]


def _find_patterns(data_files: Any, split: str) -> list[str]:
    patterns = []
    for entry in data_files if isinstance(data_files, list) else [data_files]:
        entry = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
        if entry.get("split") == split:
            patterns += entry["path"] if isinstance(entry["path"], list) else [entry["path"]]
    return patterns


def _names_split(name: str, split_pattern: str) -> bool:
    return bool(re.search(rf"(?<![a-zA-Z])(?:{split_pattern})(?![a-zA-Z])", name))
