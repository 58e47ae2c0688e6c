"""Wallets that are somewhere else: they send what --unsigned printed, with none of the product's code."""

import re

from web3 import Web3

from prime_devnet.chain import give_gas
from tests.support.chain import new_key

# Calls the address in its calldata's first word with the rest, and reverts if that does. Like a Safe, it has no key.
_FORWARDER = "60203603" "8060205f37" "5f5f825f345f355af1" "601857" "5f5ffd" "5b00"  # fmt: skip
_CREATION = f"60{len(_FORWARDER) // 2:02x}8060095f395ff3{_FORWARDER}"


class HardwareWallet:
    def __init__(self, url):
        self._web3, self._key = Web3(Web3.HTTPProvider(url)), new_key()
        self.address = self._key.address
        give_gas(url, self.address)

    def _sign_and_send(self, **fields):
        eth, sender = self._web3.eth, self._key.address
        fields |= {"nonce": eth.get_transaction_count(sender), "chainId": eth.chain_id}
        signed = eth.account.sign_transaction(fields | {"gas": 8_000_000, "gasPrice": 10**10}, self._key.secret)
        receipt = eth.wait_for_transaction_receipt(eth.send_raw_transaction(signed.raw_transaction))
        assert receipt.status == 1
        return receipt

    def _call(self, to, value, data):
        self._sign_and_send(to=to, value=value, data=data)

    def send_batch(self, batch, count=None):
        """The file for a Safe's Transaction Builder, or only its first `count` transactions."""
        assert (batch["chainId"], batch["meta"]["createdFromSafeAddress"]) == (
            str(self._web3.eth.chain_id),
            self.address,
        )
        for one in batch["transactions"][:count]:
            self._call(one["to"], int(one["value"]), one["data"])

    def send_lines(self, text):
        """The `cast send` lines."""
        line = rf"^cast send (\w+)(?: (0x\w+))?(?: --value (\d+))? --chain \d+ --from {self.address} --ledger$"
        found = re.findall(line, text, re.MULTILINE)
        assert found
        for to, data, value in found:
            self._call(to, int(value or 0), data or "0x")


class ContractWallet(HardwareWallet):
    def __init__(self, url):
        super().__init__(url)
        self.address = self._sign_and_send(data=f"0x{_CREATION}").contractAddress

    def _call(self, to, value, data):
        self._sign_and_send(to=self.address, value=value, data=f"0x{to[2:]:0>64}{data[2:]}")
