"""Sends each kind of transaction to the shipped bytecode on py-evm, and records the gas in its receipt.

`python -m tests.solidity.gas` rewrites the snapshot. Keys and times are fixed, so the figures repeat exactly.
"""

import json
from pathlib import Path

import eth_abi
from eth_tester import EthereumTester, PyEVMBackend
from eth_utils.abi import function_abi_to_4byte_selector, get_abi_input_types

from prime_common.protocol.group import Sampling
from prime_common.protocol.merkle import Leaves
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.signing import Domain, Key, hash_bytes, unhex
from prime_common.protocol.verdict import Verdict, sign_verdict
from prime_common.protocol.work import Assignment, sign_assignment, sign_submission
from prime_contracts.build.artifacts import load_artifact

SNAPSHOT = Path(__file__).with_name("gas-snapshot.json")

# eth-tester holds the keys 1 to 10.
OPERATOR, OWNER, ALICE, BOB, ARBITER = (Key(number.to_bytes(32)) for number in range(1, 6))
DAY = 86_400
START = 4_000_000_000  # in the future, so that blocks never follow the wall clock
STAKE = 100 * 10**18
RUN = hash_bytes(b"run")
NUMBERS = (8, 81_920, 192, 2_000_000, 30_000)
PERMIT_TYPE = "Permit(address owner,address spender,uint256 value,uint256 nonce,uint256 deadline)"
JOIN_TYPE = (
    "Join(address owner,uint256 poolId,uint16 gpuCount,uint32 gpuMemoryMib,uint16 cpuCores,uint32 memoryMib,"
    "uint32 diskGib,string gpuModel)"
)


class Network:
    def __init__(self):
        genesis = PyEVMBackend.generate_genesis_params(overrides={"timestamp": START})
        self.tester = EthereumTester(PyEVMBackend(genesis_parameters=genesis))
        self.addresses = {}
        self.permits = {}
        self.gas = {}
        token = self.deploy("Token", OPERATOR.address, 10**27, 0)
        registry = self.deploy("Registry", OPERATOR.address, 1)
        staking = self.deploy(
            "Staking", token, registry, (ARBITER.address, 3 * DAY, 7 * DAY, DAY, 120, 2 * DAY, 2000, 2500)
        )
        self.deploy("Rewards", token, registry, 7 * DAY)
        chain_id = self.tester.backend.chain.chain_id
        self.domain, self.token_domain = Domain(chain_id, staking), Domain(chain_id, token, "Swarm")
        for key in (OWNER, ALICE, BOB):
            self.send(None, OPERATOR, "Token.transfer", key.address, 10 * STAKE)

    def transact(self, key, data, **fields):
        sent = self.tester.send_transaction({"from": key.address, "data": "0x" + data.hex(), "gas": 8_000_000} | fields)
        receipt = self.tester.get_transaction_receipt(sent)
        assert receipt["status"] == 1
        return receipt

    def deploy(self, name, *arguments):
        artifact = load_artifact(name)
        constructor = next(entry for entry in artifact.abi if entry["type"] == "constructor")
        data = artifact.bytecode + eth_abi.encode(get_abi_input_types(constructor), arguments)
        self.addresses[name] = self.transact(OPERATOR, data)["contract_address"]
        return self.addresses[name]

    def send(self, label, key, target, *arguments):
        name, function = target.split(".")
        entry = next(entry for entry in load_artifact(name).abi if entry.get("name") == function)
        data = function_abi_to_4byte_selector(entry) + eth_abi.encode(get_abi_input_types(entry), arguments)
        used = self.transact(key, data, to=self.addresses[name])["gas_used"]
        if label:
            self.gas[label] = {"total": used, "calldata": sum(16 if byte else 4 for byte in data)}

    def time(self):
        return self.tester.get_block_by_number("latest")["timestamp"]

    def wait(self, seconds):
        self.tester.time_travel(self.time() + seconds)

    def permit(self, key, spender, amount):
        nonce = self.permits[key] = self.permits.get(key, -1) + 1
        deadline = self.time() + DAY
        digest = self.token_domain.digest(PERMIT_TYPE, key.address, self.addresses[spender], amount, nonce, deadline)
        signature = unhex(key.sign(digest))
        return deadline, signature[64], signature[:32], signature[32:64]

    def join(self, label, node, gpu_model):
        digest = self.domain.digest(JOIN_TYPE, OWNER.address, 1, *NUMBERS, hash_bytes(gpu_model.encode()))
        consent, permit = unhex(node.sign(digest)), self.permit(OWNER, "Staking", STAKE)
        self.send(label, OWNER, "Staking.join", 1, node.address, STAKE, (*NUMBERS, gpu_model), consent, permit)

    def accuse(self, label, node):
        """Signs with the protocol's own functions, so it also shows that the contract agrees with them."""
        sampling = Sampling(prompt_tokens=(1,), group_size=2, temperature=1, max_tokens=4, stop_tokens=(0,), seed=RUN)
        assignment = Assignment(
            pool_id=1,
            run_hash=RUN,
            policy_version=0,
            policy_hash=RUN,
            node=node.address,
            sampling=sampling,
            issued_at=self.time(),
            deadline=self.time() + 60,
        )
        submission = sign_submission(node, self.domain, sign_assignment(OPERATOR, self.domain, assignment), b"work")
        verdict = Verdict(submission_hash=submission.hash(self.domain), outcome=Outcome.FRAUD)
        signed = [sign_verdict(key, self.domain, verdict) for key in (ALICE, BOB)]
        votes = [(unhex(verdict.details_hash()), unhex(vote.signature)) for vote in signed]
        hashes = map(unhex, (RUN, assignment.hash(), hash_bytes(submission.payload)))
        self.send(
            label, ALICE, "Staking.accuse", (1, *hashes, assignment.issued_at, unhex(submission.signature)), votes
        )
        return verdict.submission_hash


def measure_pay(network, pool_id, owners):
    """The dearest case of each: a pool's first epoch, and its first claim, by an owner who holds no token."""
    terms = (OPERATOR.address, 10**12, unhex(RUN), STAKE, 5000, 2, NUMBERS)
    locations = ["/dns4/orchestrator.example/tcp/4001"], ["https://relay.example"]
    network.send("createPool", OPERATOR, "Registry.createPool", terms, *locations)
    network.send("fund", OPERATOR, "Rewards.fund", pool_id, 10**24, network.permit(OPERATOR, "Rewards", 10**24))

    roll = {hash_bytes(f"{pool_id} {number}".encode())[:42]: 10**18 + number for number in range(owners)}
    leaves = Leaves.of(pool_id, 1, roll)
    tree, first = leaves.tree(), leaves.leaves[0]
    posted = unhex(tree.root), leaves.total(), unhex(leaves.hash())
    network.send(f"settle, {owners} owners", OPERATOR, "Rewards.settle", pool_id, 1, *posted)
    proof = [unhex(sibling) for sibling in tree.proof(first.owner)]
    network.send(f"claim, {owners} owners", OPERATOR, "Rewards.claim", pool_id, 1, first.owner, first.cumulative, proof)


def measure_stake(network):
    cheater, honest = Key(b"c" * 32), Key(b"h" * 32)
    network.join("join, first of pool and owner, longest GPU name", cheater, "G" * 64)
    network.join("join, later", honest, "NVIDIA H100 80GB HBM3")
    for key in (ALICE, BOB):
        network.send("admitValidator", OPERATOR, "Staking.admitValidator", 1, key.address)
        network.send("bond", key, "Staking.bond", 1, STAKE, network.permit(key, "Staking", STAKE))

    network.accuse("accuse, 2 votes", cheater)
    digest = network.domain.digest("Appeal(uint256 caseId,bytes32 submissionHash)", 2, network.accuse(None, honest))
    network.send("appealBySignature", OPERATOR, "Staking.appealBySignature", 2, unhex(honest.sign(digest)))
    network.send("rule, overturned", ARBITER, "Staking.rule", 2, False)
    network.send("leavePool", OWNER, "Staking.leavePool", honest.address)
    network.wait(3 * DAY)
    network.send("execute", OPERATOR, "Staking.execute", 1)
    network.send("withdraw", OWNER, "Staking.withdraw", honest.address)


def measure_steward(network, pool_id):
    """Pay rolls grow from epoch to epoch, as a pool's do. 256 leaves are the most that one transaction is given."""
    steward = network.deploy("Steward", network.addresses["Registry"], network.addresses["Rewards"])
    network.send(None, OPERATOR, "Registry.createPool", (steward, 10**12, unhex(RUN), STAKE, 5000, 2, NUMBERS), [], [])
    network.send(None, OPERATOR, "Rewards.fund", pool_id, 10**24, network.permit(OPERATOR, "Rewards", 10**24))
    network.send(None, OPERATOR, "Steward.setOrchestrator", pool_id, BOB.address)
    network.send("steward: setOrchestrator", OPERATOR, "Steward.setOrchestrator", pool_id, ALICE.address)
    network.send("steward: setCap", OPERATOR, "Steward.setCap", pool_id, 10**22, 3600)
    network.send("steward: openRun", OPERATOR, "Steward.openRun", pool_id, unhex(RUN))
    rolls = (
        ("10 new owners", range(10), 1),
        ("10 owners who all earned", range(10), 2),
        ("256 new owners", range(10, 266), 1),
        ("256 owners who all earned", range(10, 266), 2),
        ("256 owners who earned nothing", range(10, 266), 2),
    )
    for epoch, (label, owners, swarm) in enumerate(rolls, 1):
        leaves = [(hash_bytes(b"%d" % number)[:42], swarm * 10**18 + number) for number in owners]
        network.send(f"steward: settle, {label}", ALICE, "Steward.settle", pool_id, epoch, [], leaves, unhex(RUN))
    network.send("steward: finishRun", ALICE, "Steward.finishRun", pool_id, 1, (*[unhex(RUN)] * 3, 10**9))


def measure():
    network = Network()
    measure_pay(network, 1, 10)
    measure_pay(network, 2, 10_000)
    measure_stake(network)
    measure_steward(network, 3)
    return dict(sorted(network.gas.items()))


if __name__ == "__main__":
    lines = [f"  {json.dumps(label)}: {json.dumps(gas)}" for label, gas in measure().items()]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(SNAPSHOT.read_text(), end="")
