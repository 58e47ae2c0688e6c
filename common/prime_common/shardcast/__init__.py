"""SHARDCAST: signed model versions, sent as sparse deltas through relays that nobody has to trust."""

from prime_common.errors import Cancelled
from prime_common.shardcast.errors import Unavailable
from prime_common.shardcast.fetching.client import Client, fetch_document
from prime_common.shardcast.fetching.follower import Follower
from prime_common.shardcast.folder import content_hash
from prime_common.shardcast.manifest import Manifest
from prime_common.shardcast.publishing.store import Store
from prime_common.shardcast.serving.relaying import relay
from prime_common.shardcast.serving.server import serve

__all__ = [
    "Cancelled",
    "Client",
    "Follower",
    "Manifest",
    "Store",
    "Unavailable",
    "content_hash",
    "fetch_document",
    "relay",
    "serve",
]
