"""SHARDCAST: signed model versions, sent as sparse deltas through relays that nobody has to trust."""

from prime_common.errors import Cancelled
from prime_common.shardcast.client import Client, fetch_document
from prime_common.shardcast.errors import Unavailable
from prime_common.shardcast.folder import content_hash
from prime_common.shardcast.follower import Follower
from prime_common.shardcast.manifest import Manifest
from prime_common.shardcast.relaying import relay
from prime_common.shardcast.server import serve
from prime_common.shardcast.store import Store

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
