"""As test_opening.py, for what release 0.1.0 could not store: charters, episodes, mixtures and runs without a pool."""

from contextlib import closing
from dataclasses import replace

import pytest

from prime_common.environments.episodes.opening import EnvironmentCode
from prime_common.environments.rewards.code import RewardCode
from prime_common.environments.tools.code import ToolCode
from prime_common.protocol import messages
from prime_common.protocol.merkle import Shares
from prime_common.protocol.payload import decode_payload
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.signing import hash_bytes
from prime_common.replayer import Replayer
from prime_common.shardcast import Client, Store, content_hash, fetch_document, serve
from prime_contracts.claims import read_pay
from prime_contracts.pool_terms import read_terms
from prime_node.pool.rules import fetch_terms
from prime_node.state.folder import StateFolder
from prime_node.state.ledger import Ledger
from prime_trainer.records.rollouts import kept_steps, read_rollouts
from tests.formats.conftest import after_the_first, replay_chain
from tests.formats.miniature import (
    NEXT_TOKEN_RUNS,
    documents_path,
    key,
    open_pool,
    read_checkpoint,
    read_job,
    read_lines,
    run_trainer,
    run_worker,
)
from tests.formats.playing import Players
from tests.formats.test_opening import assert_frames_are_understood, assert_kept, read_json
from tests.support.training import train

pytestmark = after_the_first


@pytest.fixture(scope="module")
def episode_chain(release, tmp_path_factory):
    with replay_chain(release / "episodes", tmp_path_factory) as chain_and_url:
        yield chain_and_url


@pytest.fixture
def episodes(folder):
    return folder / "episodes"


def test_the_charter_matches_the_chain_and_a_worker_and_an_owner_need_no_relay(folder, old_chain):
    chain, _ = old_chain
    pool, job = chain.choose_pool(1), read_job(folder)
    assert job.run.read_charter().hash() == hash_bytes(job.run.charter_path.read_bytes()) == pool.run_hash
    terms = fetch_terms(chain, pool, StateFolder(folder / "worker"), key("node"))
    assert (terms.charter, terms.rules) == (job.run.read_charter(), job.rules)
    assert read_pay(chain, pool, key("owner").address).claimable > 0  # by the proof beside the journal


def test_the_origin_serves_each_runs_rules_code_and_weights(episodes, episode_chain):
    chain, _ = episode_chain
    with serve(documents_path(episodes)) as origin:
        pool = replace(chain.choose_pool(1), relays=(origin.url,))
        for run, config in zip(chain.runs(1), ("first.toml", "run.toml"), strict=True):
            terms, job = read_terms(chain, pool, run.rules_hash), read_job(episodes, config)
            assert terms.rules == job.rules
            relays, grading = terms.weight_relays([origin.url]), terms.rules.grading
            tools, rewards = (fetch_document(relays, name) for name in (grading.tools, grading.rewards))
            EnvironmentCode(ToolCode.decode(tools), RewardCode.decode(rewards)).check(grading)
            with Client(episodes / f"cache-{run.number}", relays, terms.rules.publisher) as client:
                assert content_hash(client.fetch(0, terms.rules.model.hash)) == terms.rules.model.hash


def test_a_finished_runs_shares_match_the_chain_and_name_its_model(episodes, episode_chain):
    first, _ = episode_chain[0].runs(1)
    shares = Shares.decode(Store(documents_path(episodes)).document(first.shares_hash))
    assert first.records(shares)
    assert shares.model_hash == content_hash(episodes / "first/final-model")
    assert shares.tokens[key("owner").address] > 0


def test_the_store_and_the_worker_of_a_pools_second_run_report_the_same(episodes, episode_chain):
    (chain, url), expected = episode_chain, read_json(episodes / "expected.json")
    with open_pool(episodes, chain, lambda: expected["time"]) as pool:
        assert_kept(expected["api"], pool.get(expected["api"]))
    assert_kept(expected["worker_status"], run_worker(episodes, url, "status"))
    assert_frames_are_understood(episodes)


def test_a_mixtures_later_turn_replays_with_its_stored_routes(episodes):
    job = read_job(episodes)
    with closing(Ledger(StateFolder(episodes / "worker").ledger_path)) as ledger:
        turn = ledger.next_unsent()
    assignment, replayer = turn.assignment, Replayer(job.rules, ["cpu"])
    completions = decode_payload(turn.payload, assignment.sampling, job.rules.model)
    assert all(assignment.sampling.prefixes)
    assert all(completion.routes for completion in completions)
    with serve(job.run.store_path) as origin, Client(episodes / "cache", [origin.url], job.rules.publisher) as client:
        replayer.load(client.fetch(assignment.policy_version, assignment.policy_hash), assignment.policy_hash)
    assert replayer.examine(assignment.sampling, completions).judgement.outcome is Outcome.ACCEPT


def test_a_group_that_was_stopped_in_mid_episode_ends_and_is_accepted(episodes, episode_chain, monkeypatch):
    monkeypatch.chdir(episodes)
    players, now = Players(episode_chain[0]), read_json(episodes / "expected.json")["time"]
    with players.serving(clock=lambda: now):
        players.send(turn := players.ledger.next_unsent())
        players.check()
        results = {each.submission_hash: each for each in players.pool.call("node", messages.Heartbeat()).results}
    result = results[turn.hash(players.chain.domain)]
    assert result.outcome is Outcome.ACCEPT
    assert len(result.verdicts[0].verdict.reward_parts["ones"]) == players.job.rules.group_size


def test_the_trainer_resumes_a_mixture_and_finishes_on_the_stored_episodes(episodes, episode_chain, monkeypatch):
    monkeypatch.setenv("PRIME_RUN_STEPS", "2")
    job, expected = read_job(episodes), read_json(episodes / "expected.json")
    assert read_checkpoint(job) == expected["checkpoint"]
    with open_pool(episodes, episode_chain[0], lambda: expected["time"]) as pool:
        assert train(job, pool.link("trainer"), key=key("trainer"))
    newest = Store(job.run.store_path).newest()
    assert (newest.version, newest.delta.base) == (2, expected["versions"][1])
    assert {row["submission"] for row in read_rollouts(job.run.dir, 2)} <= {
        each["hash"] for each in expected["api"]["/v1/submissions"]
    }


@pytest.mark.parametrize("run", ["run", "local", "episodes/run"])
def test_the_rollouts_hold_the_rewards_that_each_step_logged(release, run):
    lines = read_lines(release / run / "metrics.jsonl")
    assert kept_steps(release / run) == [line["step"] for line in lines] != []
    for line in lines:
        rewards = [row["reward"] for row in read_rollouts(release / run, line["step"]) if row["outcome"] == "accept"]
        assert sum(rewards) / len(rewards) == pytest.approx(line["task_reward"])


def test_a_local_run_resumes_and_is_not_taken_for_another(folder, monkeypatch):
    monkeypatch.chdir(folder)
    before = read_lines(folder / "local/metrics.jsonl")
    *earlier, last = run_trainer("local", steps=3)
    assert (earlier, last["step"]) == (before, 3)
    assert not (folder / "local/earlier").exists()


@pytest.mark.parametrize("name", NEXT_TOKEN_RUNS)
def test_next_token_training_resumes_with_its_momentum_and_at_its_place_in_the_data(folder, monkeypatch, name):
    """The fourth loss is the first that depends on the stored state of the optimisers."""
    monkeypatch.chdir(folder)
    before = read_lines(folder / name / "metrics.jsonl")
    *earlier, _, last = run_trainer(name, steps=4)
    assert (earlier, last["step"]) == (before, 4)
    assert last["loss"] == pytest.approx(read_json(folder / "fourth-losses.json")[name], rel=1e-4)
