"""Where a node gets a pool's charter and rules. The hashes on chain make any source safe."""

from contextlib import suppress

from prime_common.errors import TooNew
from prime_common.p2p.client import Link, Refused, Unreachable
from prime_common.protocol.base import Hash
from prime_common.protocol.judging import check_rules
from prime_common.protocol.leases import Terms
from prime_common.protocol.messages import GetRules, RefusalCode, RulesReply
from prime_common.protocol.signing import Key, hash_bytes
from prime_common.runtime.files import write_atomically
from prime_common.shardcast import Unavailable, fetch_document
from prime_contracts.client import Chain
from prime_contracts.pool_terms import read_terms
from prime_contracts.records import Pool
from prime_node.state.folder import StateFolder


def fetch_terms(chain: Chain, pool: Pool, state: StateFolder, key: Key, rules_hash: Hash | None = None) -> Terms:
    """Of the newest run, or of the one named. Raises for rules that a node must not accept."""
    terms = read_terms(chain, pool, rules_hash, lambda name: _fetch(pool, state, key, name))
    check_rules(terms.rules)
    return terms


def save_terms(terms: Terms, state: StateFolder) -> None:
    """So that the node can judge its earlier work, whatever becomes of the relays."""
    if terms.charter is None:
        write_atomically(state.rules_path, terms.rules.encode())
        return
    for document in (terms.charter, terms.rules):
        write_atomically(state.document_path(document.hash()), document.encode())


def ask_pool(pool: Pool, key: Key) -> RulesReply:
    with Link(key, pool.orchestrator, lambda: pool.endpoints) as link:
        return link.call(GetRules())


def stated_document(reply: RulesReply, name: Hash) -> bytes:
    for document in (reply.rules, reply.charter):
        if document and document.hash() == name:
            return document.encode()
    raise Unavailable("The orchestrator serves other rules than the chain names.")


def needs_upgrade(error: BaseException) -> bool:
    return isinstance(error, TooNew) or (isinstance(error, Refused) and error.code is RefusalCode.UPGRADE)


def _fetch(pool: Pool, state: StateFolder, key: Key, name: Hash) -> bytes:
    """From the state folder, a relay or the orchestrator."""
    for path in (state.document_path(name), state.rules_path):
        with suppress(FileNotFoundError):
            if hash_bytes(data := path.read_bytes()) == name:
                return data
    try:
        return fetch_document(pool.relays, name)
    except Unavailable as error:
        cause = str(error)
    try:
        return stated_document(ask_pool(pool, key), name)
    except (Unreachable, Refused, Unavailable) as error:
        if needs_upgrade(error):
            raise
        cause += f" {error}"
    raise Unavailable(f"Neither a relay nor the orchestrator gave the rules of pool {pool.id}. {cause}")
