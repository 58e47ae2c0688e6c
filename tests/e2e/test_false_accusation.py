# ruff: noqa: F811
"""A dishonest quorum accuses an honest node whose owner is away."""

from contextlib import closing

import pytest

from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.verdict import Accusation, Verdict, sign_verdict
from prime_common.runtime.wallets import load_wallet
from prime_node.state.folder import StateFolder
from prime_node.state.ledger import Ledger
from tests.support.owner import shell  # noqa: F401


@pytest.mark.slow
def test_the_daemon_appeals_alone_its_stake_stays_whole_and_the_accusers_bonds_are_cut(shell):
    chain, wallets, state = shell.chain, shell.devnet / "wallets", StateFolder(shell.devnet / "worker-1")
    pool = chain.pool(shell.network["pool_id"])

    def status():
        return shell.run("prime-worker", "status", "--state-dir", state.path, "--json")

    shell.wait_for(state.ledger_path.exists)
    accepted = shell.wait_for(lambda: status()["recent_verdicts"])[0]
    assert accepted["outcome"] == "accept"
    with closing(Ledger(state.ledger_path)) as ledger:
        submission = ledger.submission(accepted["submission"])
    node = chain.node(submission.assignment.node)
    (wallets / "worker-1.key").unlink()
    assert chain.gas_balance(node.address) == 0

    liars = [load_wallet(wallets / f"validator-{number}.key") for number in (1, 2)]
    lie = Verdict(submission_hash=accepted["submission"], outcome=Outcome.FRAUD, reason=Reason.SAMPLING_MISMATCH)
    accusation = Accusation(submission=submission, verdicts=[sign_verdict(key, chain.domain, lie) for key in liars])
    (shell.folder / "accusation.json").write_bytes(accusation.encode())
    bonds, supply = [chain.validator(pool.id, key.address).bond for key in liars], chain.token_supply()
    shell.run("prime-contracts", "case", "accuse", "accusation.json", "--wallet", wallets / "validator-1.key")

    (case,) = chain.cases_of(node.address)
    shell.wait_for(lambda: chain.case(case.id).status != "open")
    shell.wait_for(lambda: status()["case"]["replay"] not in (None, "running"))
    report = status()
    assert (report["state"], report["case"]["status"], report["case"]["replay"]) == ("accused", "appealed", "disagrees")

    # On a devnet the operator's key is also the arbiter's.
    shell.run("prime-contracts", "case", "rule", case.id, "--overturn", "--wallet", wallets / "operator.key")
    assert shell.run("prime-contracts", "case", "show", case.id, "--json")["status"] == "overturned"
    assert chain.node(node.address).stake == node.stake == pool.min_stake
    cut = pool.min_stake * chain.parameters().validator_cut_bps // 10_000
    assert [chain.validator(pool.id, key.address).bond for key in liars] == [bond - cut for bond in bonds]
    assert chain.token_supply() == supply - 2 * cut < supply
    shell.wait_for(lambda: status()["state"] in ("idle", "working", "downloading"))
