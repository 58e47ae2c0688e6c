"""The contracts' calls, events and errors through web3, with values in the protocol's types.

Addresses are checksummed text, bytes are hex text, arrays are tuples, and structs are dicts with snake_case keys.
Importing web3 takes a second, so only `ChainState.contracts` imports this module.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from eth_abi.codec import ABICodec
from eth_abi.decoding import StringDecoder
from eth_abi.exceptions import DecodingError
from eth_abi.registry import registry
from web3 import BaseProvider, Web3, utils
from web3.exceptions import Web3Exception
from web3.types import RPCEndpoint, RPCResponse

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address
from prime_common.protocol.signing import unhex
from prime_contracts.build.artifacts import COMPILED, load_artifact
from prime_contracts.errors import Reverted, WrongChain
from prime_contracts.rpc.failover import Json, NodeRefusal, Rpc, Unusable, quantity
from prime_contracts.rpc.reverts import explain_revert

_ORACLE_ABI = [{"type": "function", "name": "getL1Fee", "inputs": [{"name": "data", "type": "bytes"}]}]  # Base's own

_checksummed = lru_cache(maxsize=2**14)(Web3.to_checksum_address)

# Anyone can store invalid UTF-8, and one such pool must not hide the others.
_TYPES = registry.copy()  # type: ignore[no-untyped-call]
_TYPES.unregister_decoder("string")
_TYPES.register_decoder("string", StringDecoder("replace"))  # type: ignore[no-untyped-call]


def _renamed(entry: Json) -> Json:
    """web3 keys structs and events by their parameters' names, so these become snake_case."""
    return entry | {
        part: [_renamed(one) | {"name": re.sub("([A-Z])", r"_\1", one["name"]).lower()} for one in entry[part]]
        for part in entry.keys() & {"inputs", "outputs", "components"}
    }


@cache
def entries(contract: str, kind: str) -> dict[str, Any]:
    """Events by topic, and the rest by name. The constructor is the function "deploy", which can take a dict."""
    abi = _ORACLE_ABI if contract == "Oracle" else load_artifact(contract).abi
    abi = [one | {"type": "function", "name": "deploy"} if one["type"] == "constructor" else one for one in abi]
    found: list[Any] = [_renamed(one) for one in abi if one["type"] == kind]
    return {Web3.to_hex(utils.event_abi_to_log_topic(one)) if kind == "event" else one["name"]: one for one in found}


def _convert(parameter: Json, value: Any, on_bytes: Callable[[Any], Any]) -> Any:
    if (kind := parameter["type"]).endswith("]"):
        return tuple(_convert(parameter | {"type": kind.rpartition("[")[0]}, item, on_bytes) for item in value)
    if kind == "tuple":
        return _named(parameter["components"], value, on_bytes)
    return _checksummed(value) if kind == "address" else on_bytes(value) if kind.startswith("bytes") else value


def _named(parameters: list[Json], values: Any, on_bytes: Callable[[Any], Any] = Web3.to_hex) -> Json:
    items = [values[one["name"]] for one in parameters] if isinstance(values, dict) else values
    return {one["name"]: _convert(one, item, on_bytes) for one, item in zip(parameters, items, strict=True)}


class _Provider(BaseProvider):
    """web3 gets only results from it: never a URL, a node's message, or a request for an offchain lookup."""

    global_ccip_read_enabled = False

    def __init__(self, rpc: Rpc) -> None:
        super().__init__()
        self._rpc = rpc

    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        def usable(result: str) -> str:
            if method == "eth_estimateGas":
                return hex(quantity(result))
            if not unhex(result) and "from" not in params[0]:  # every view returns data
                cause = f"the chain has no contract at {params[0]['to']}"
                if self._rpc.simulated:
                    raise WrongChain(f"The deployment does not fit: {cause}. If the chain was reset, deploy again.")
                raise Unusable(cause)
            return result

        return {"jsonrpc": "2.0", "id": 1, "result": self._rpc.request(method, *params, parse=usable)}


class Contracts:
    def __init__(self, rpc: Rpc) -> None:
        # No middleware: the default ones resolve ENS names, and ask for the chain id with each call.
        self._rpc, self._web3 = rpc, Web3(_Provider(rpc), middleware=[], ens=None)
        self._web3.codec = ABICodec(_TYPES)
        # web3 searches a contract's whole ABI at each use, so each entry gets a contract of its own.
        self._alone: Any = cache(lambda name, kind, key: self._web3.eth.contract(abi=[entries(name, kind)[key]]))

    def encode(self, contract: str, function: str, *arguments: Any) -> bytes:
        """For "deploy", the constructor's arguments alone."""
        alone = self._alone(contract, "function", function)
        try:
            values = [_convert(one, value, unhex) for one, value in zip(alone.abi[0]["inputs"], arguments, strict=True)]
            return unhex(alone.encode_abi(function, values))[4 if function == "deploy" else 0 :]
        except (Web3Exception, ValueError):
            raise PrimeError(f"A value is out of range for the contract's `{function}`.") from None

    def view(self, contract: str, address: Address, function: str, arguments: tuple[Any, ...], tag: str) -> Any:
        """One value as it is, and several as a dict. web3's own `call()` takes five times as long on a page."""
        entry = entries(contract, "function")[function]
        message = {"to": address, "data": self.encode(contract, function, *arguments)}
        types = utils.get_abi_output_types(entry)
        for _ in self._rpc.each_url(f"the reply to {function} does not fit the ABI"):
            with suppress(DecodingError, OverflowError):
                values = _named(entry["outputs"], self._web3.codec.decode(types, self.simulate("call", message, tag)))
                break
        return next(iter(values.values())) if len(values) == 1 else values

    def simulate(self, how: str, message: Json, tag: str) -> Any:
        """`how` is "call" or "estimate_gas"."""
        try:
            return getattr(self._web3.eth, how)(message, tag)
        except NodeRefusal as refusal:
            raise self._explain(refusal.revert_data or b"") from None

    def _explain(self, data: bytes) -> Reverted:
        for name, entry in (pair for contract in COMPILED for pair in entries(contract, "error").items()):
            if data.startswith(utils.function_abi_to_4byte_selector(entry)):
                with suppress(DecodingError, OverflowError, ValueError):
                    values = self._web3.codec.decode(utils.get_abi_input_types(entry), data[4:])
                    return explain_revert(name, _named(entry["inputs"], values))
        code = f"error 0x{data[:4].hex()}" if data else "no reason"
        return Reverted("Unknown", f"The contract refused, with {code}. Check the deployment: prime-contracts verify")

    def event(self, contract: str, log: Json) -> tuple[str, Json] | None:
        if not log["topics"] or (entry := entries(contract, "event").get(log["topics"][0])) is None:
            return None
        try:
            decoded = self._alone(contract, "event", log["topics"][0]).events[entry["name"]].process_log(log)
        except (Web3Exception, DecodingError, OverflowError):
            raise Unusable("it sent a log that does not fit the ABI") from None
        return entry["name"], _named(entry["inputs"], decoded["args"])
