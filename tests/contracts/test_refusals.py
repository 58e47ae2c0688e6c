"""What a node refuses or garbles, and what web3 may ask of it."""

import logging
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from eth_abi import encode

from prime_common.errors import PrimeError
from prime_contracts.client import Chain
from prime_contracts.errors import ChainUnavailable, Reverted
from prime_contracts.rpc.failover import NodeRefusal, Rpc
from tests.support.fault_proxy import Reply


@contextmanager
def server(status):
    """Answers everything with that status and a web page. Yields its URL, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(status)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{http.server_port}", asked
        finally:
            http.shutdown()


def test_a_refused_method_is_no_bad_key(base, proxy, payer):
    with pytest.raises(NodeRefusal, match="not whitelisted"):
        Rpc([proxy.url]).request("web3_clientVersion", refusals=True)
    proxy.refused_methods = {"eth_getLogs"}
    with Chain(base.deployment, patience_seconds=0) as chain:
        assert chain.token_balance(payer.address) > 0
        with pytest.raises(ChainUnavailable, match=r"eth_getLogs .*not whitelisted") as failure:
            chain.events()
    assert "API key" not in str(failure.value)


def test_a_url_that_takes_no_transactions_gives_way_to_the_next(base, proxy, payer, payee):
    proxy.refused_methods = {"eth_sendRawTransaction"}
    with Chain(base.deployment, [proxy.url, proxy.upstream], pace=base.pace) as chain:
        assert not chain.state.rpc.simulated
        assert chain.transfer(payer, payee, 7).succeeded


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("revoked_later", [False, True])
def test_a_bad_key_is_named(base, proxy, payer, status, revoked_later):
    # A later 403 shows as a bad key only in a second round, when the chain id is asked again.
    patience_seconds = 2 if revoked_later and status == 403 else 0.05
    with Chain(base.deployment, [f"{proxy.url}/v2/SECRET"], patience_seconds=patience_seconds) as chain:
        if revoked_later:
            chain.node(payer.address)
        proxy.key_status = status
        with pytest.raises(ChainUnavailable, match=f"HTTP {status}: check the API key") as failure:
            chain.node(payer.address)
    assert "SECRET" not in str(failure.value)


def test_a_bad_key_is_named_without_a_json_body():
    with server(403) as (url, _), pytest.raises(ChainUnavailable, match="HTTP 403: check the API key"):
        Rpc([url], patience_seconds=0).request("eth_blockNumber")


def test_a_read_is_one_call_and_shows_web3_no_url(base, proxy, payer, caplog):
    with Chain(base.deployment, [f"{proxy.url}/v2/SECRET"]) as chain:
        caplog.set_level(logging.DEBUG, "web3")
        chain.node(payer.address)
        proxy.asked.clear()
        chain.node(payer.address)
    assert proxy.asked == Counter(["eth_getBlockByNumber", "eth_call"])
    assert "eth_call" in caplog.text
    assert "SECRET" not in caplog.text


def test_a_name_is_not_looked_up_and_any_case_is_an_address(base, proxy, payer):
    assert base.chain.token_balance(payer.address.lower()) == base.chain.token_balance(payer.address) > 0
    proxy.asked.clear()
    for arguments in (("operator.eth", 1), (payer.address, 2**256), (payer.address, -1)):
        with pytest.raises(PrimeError, match="out of range for the contract's `transfer`"):
            base.chain.encode("Token", "transfer", *arguments)
    with pytest.raises(PrimeError, match="out of range for the contract's `deploy`"):
        base.chain.state.contracts.encode("Registry", "deploy", payer.address, -1)
    with pytest.raises(PrimeError, match="out of range for the contract's `createPool`"):
        base.create_pool(payer, orchestrator="operator.eth")
    assert not proxy.asked


def test_a_contract_cannot_make_the_client_fetch_a_url(base, proxy, payer):
    with server(404) as (url, asked):
        fields = [base.deployment.staking, [url], b"", bytes(4), b""]
        lookup = "0x556f1830" + encode(["address", "string[]", "bytes", "bytes4", "bytes"], fields).hex()
        proxy.replies["eth_call"] = Reply(200, error={"code": 3, "message": "execution reverted", "data": lookup})
        with pytest.raises(Reverted, match="error 0x556f1830"):
            base.chain.node(payer.address)
    assert asked == []


@pytest.mark.parametrize("result", [None, 7, "0x", "0xzz", "0x" + "ff" * 64])
def test_a_garbled_result_is_never_an_answer_and_the_next_url_is_asked(base, proxy, payer, result):
    proxy.replies["eth_call"] = Reply(200, result=result)
    with Chain(base.deployment, patience_seconds=0) as chain, pytest.raises(ChainUnavailable):
        chain.node(payer.address)
    with Chain(base.deployment, [proxy.url, proxy.upstream]) as chain:
        assert chain.node(payer.address) is None
