"""Peers of different releases, played by changing the range of protocol versions on each side."""

import json
import threading

import pytest

from prime_common.errors import PrimeError, TooNew
from prime_common.p2p import client, server
from prime_common.p2p.frames import Refused, pack, unpack_reply, unpack_request, version_of
from prime_common.protocol.messages import Batch, Heartbeat, RefusalCode, RequestBatch, Result
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.signing import Domain, hash_bytes
from tests.common.p2p.test_link import ANY_PORT, CLIENT, SERVER, echo, link_to

DOMAIN, HASH = Domain(1, SERVER.address), "0x" + "1" * 64


@pytest.fixture
def speak(monkeypatch):
    """Sets both ranges, and gives a list of the versions of the requests that are sent."""
    sent = []
    monkeypatch.setattr(client, "pack", lambda request, version: sent.append(version) or pack(request, version))

    def speak(peer, pool):
        monkeypatch.setattr(client, "PROTOCOLS", peer)
        monkeypatch.setattr(server, "PROTOCOLS", pool)
        return sent

    return speak


@pytest.mark.parametrize(
    ("peer", "pool", "versions"),
    [((1, 1), (1, 3), [1, 1]), ((1, 3), (1, 1), [3, 1, 1]), ((2, 5), (1, 3), [5, 3, 3]), ((1, 2), (2, 4), [2, 2])],
)
def test_peers_agree_once_on_the_newest_version_that_both_speak(speak, peer, pool, versions):
    sent = speak(peer, pool)
    with server.Server(SERVER, ANY_PORT, echo) as listening, link_to(listening) as link:
        assert [link.call(RequestBatch(step=step)).task_reward for step in (1, 2)] == [1, 2]
        reply = server._packed(CLIENT.address, pack(RequestBatch(step=1), versions[-1]), Batch)
    assert (sent, version_of(reply)) == (versions, versions[-1])


@pytest.mark.parametrize(
    ("peer", "pool", "advice"),
    [
        ((1, 1), (2, 3), "This pool speaks protocol 2 to 3. Upgrade prime-swarm on this machine."),
        ((2, 3), (1, 1), "This pool speaks protocol 1. Upgrade prime-swarm on the orchestrator."),
    ],
)
def test_peers_that_share_no_version_are_told_which_side_must_upgrade(speak, peer, pool, advice):
    speak(peer, pool)
    with (
        server.Server(SERVER, ANY_PORT, echo) as listening,
        link_to(listening) as link,
        pytest.raises(Refused) as caught,
    ):
        link.call(RequestBatch(step=1))
    assert (caught.value.code, caught.value.detail) == (RefusalCode.UPGRADE, advice)


def test_a_peer_steps_up_again_when_the_orchestrator_is_upgraded(speak):
    sent = speak((1, 2), (1, 1))
    with client.Link(CLIENT, SERVER.address, lambda: listening.endpoints) as link:
        with server.Server(SERVER, ANY_PORT, echo) as listening:
            link.call(RequestBatch(step=1))
        speak((1, 2), (1, 2))
        with server.Server(SERVER, ANY_PORT, echo) as listening:
            link.call_until(RequestBatch(step=2), threading.Event())
    assert (sent[:2], sent[-1]) == ([2, 1], 2)


@pytest.mark.parametrize(("may_pass", "code"), [(True, RefusalCode.UNAVAILABLE), (False, RefusalCode.INVALID)])
def test_an_unknown_refusal_code_is_repeated_or_given_up_as_the_refusal_says(may_pass, code):
    body = json.dumps({"code": "run-over", "detail": "It ended.", "may_pass_later": may_pass})
    with pytest.raises(Refused, match="run-over: It ended") as caught:
        unpack_reply(Heartbeat(), b"1 Refusal\n" + body.encode())
    assert (caught.value.code, caught.value.may_pass_later) == (code, may_pass)


def later_verdict(**fields):
    """Signed as a later release would, without this one's classes."""
    verdict = {"format": 1, "submission_hash": HASH, "outcome": "reject", "detail": "", "tokens": 0}
    verdict |= {"task_rewards": [], "rewards": [], **fields}
    details = hash_bytes(json.dumps(verdict, sort_keys=True, separators=(",", ":")).encode())
    digest = DOMAIN.digest("Verdict(bytes32 submissionHash,uint8 outcome,bytes32 detailsHash)", HASH, 1, details)
    return {"verdict": verdict, "signature": CLIENT.sign(digest)}


def read_result(**fields):
    result = {"sequence": 1, "submission_hash": HASH, "outcome": "reject", **fields}
    report = {"policy": None, "finished": False, "results": [result], "earned": "0", "epoch_seconds": 1}
    return unpack_reply(Heartbeat(), b"1 NodeReport\n" + json.dumps(report).encode()).results[0]


@pytest.mark.filterwarnings("error")
def test_an_unknown_reason_is_kept_and_its_verdicts_signature_holds_after_storing():
    result = Result.decode(read_result(reason="bad-route", verdicts=[later_verdict(reason="bad-route")]).encode())
    assert (result.outcome, f"{result.reason}", result.reason.is_known) == (Outcome.REJECT, "bad-route", False)
    assert result.verdicts[0].signer(DOMAIN) == CLIENT.address
    assert "bad-route" not in list(Reason) and Reason("late").is_known


@pytest.mark.parametrize("reason", ["\x1b[2J", "a" * 41, "", 7])
def test_a_reason_that_is_no_short_word_is_refused(reason):
    with pytest.raises(PrimeError, match="reason"):
        read_result(reason=reason)


@pytest.mark.parametrize("fields", [{"outcome": "deferred"}, {"verdicts": [later_verdict(**{"turns\x1b": 2})]}])
def test_a_reply_that_only_a_later_release_can_read_says_to_upgrade(fields):
    with pytest.raises(TooNew, match="Upgrade prime-swarm") as caught:
        read_result(**fields)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    ("kind", "fields"), [("ReportVerdict", {"turns": 2}), ("ReportVerdict", {"reason": "bad-route"}), ("Later", {})]
)
def test_a_request_that_is_too_new_says_that_the_orchestrator_must_upgrade(kind, fields):
    with pytest.raises(Refused, match="Upgrade prime-swarm on the orchestrator") as caught:
        unpack_request(f"1 {kind}\n{json.dumps({'verdict': later_verdict(**fields)})}".encode())
    assert caught.value.code is RefusalCode.INVALID
