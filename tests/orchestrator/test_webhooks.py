import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import SecretStr
from sqlalchemy import func, select
from structlog.testing import capture_logs

from prime_common.errors import PrimeError
from prime_common.runtime.config import load_section
from prime_orchestrator.monitoring import webhooks
from prime_orchestrator.monitoring.webhooks import Notice, Webhooks
from prime_orchestrator.settings import OrchestratorSettings
from prime_orchestrator.store.database import Database
from prime_orchestrator.store.tables import NoticeRow
from tests.orchestrator.conftest import one_database


class Chat(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.on_post()
        self.server.calls.append((self.path, body))
        if status := self.server.statuses.get(self.path, 204):
            self.send_response(status)
            self.send_header("location", "/elsewhere")
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def chat():
    with ThreadingHTTPServer(("127.0.0.1", 0), Chat) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.calls, server.statuses, server.on_post = [], {}, lambda: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def announced(pool, chat):
    chat.calls.clear()
    for _ in range(2):
        pool.announce_cases()
        pool.duties.monitor.observe()
        pool.duties.announcer.announce_stalls()
        pool.duties.announcer.announce_troubles()
        pool.duties.webhooks.call_webhooks()
    return [body for _, body in chat.calls]


def events(pool, chat):
    return [body["event"] for body in announced(pool, chat)]


def test_each_stage_of_a_case_is_announced_once_over_restarts(make_pool, chat):
    pool = make_pool(webhook_urls=[chat.url])
    dev, chain = pool.dev, pool.dev.chain
    owner = dev.funded_key()
    first, second = pool.add_node(owner), pool.add_node(owner)

    def accuse(node):
        chain.accuse(pool.validators[0], dev.accusation(pool.on_chain, node, pool.validators))

    assert events(pool, chat) == []
    accuse(first)
    pool.announce_cases()
    pool.restart()
    (body,) = announced(pool, chat)
    assert (body["format"], body["event"], body["pool_id"]) == (1, "case.opened", pool.on_chain.id)
    assert (body["case"]["node"], body["case"]["penalty"]) == (first.address, str(50 * 10**18))
    assert first.address in body["text"] == body["content"]

    accuse(second)
    chain.appeal(owner, 2)
    chain.rule(dev.admin, 2, upheld=False)
    pool.restart()
    assert events(pool, chat) == ["case.opened", "case.appealed", "case.ended"]
    assert "overturned" in chat.calls[-1][1]["text"]
    chain.appeal(owner, 1)
    assert events(pool, chat) == ["case.appealed"]
    chain.dismiss(dev.admin, 1)
    assert events(pool, chat) == ["case.ended"]
    pool.restart()
    assert events(pool, chat) == []


@one_database
def test_a_stall_and_its_end_are_announced_and_a_pause_or_downtime_is_no_stall(make_pool, chat):
    pool = make_pool(validators=1, webhook_urls=[chat.url], stall_seconds=100, run={"groups_per_step": 1})
    pool.order("pause")
    for pool.ahead_seconds in (0, 1000):
        assert events(pool, chat) == []
    pool.order("resume")
    pool.ahead_seconds = 1050
    assert events(pool, chat) == []
    pool.ahead_seconds = 2000
    pool.restart()
    assert events(pool, chat) == []

    pool.submit(node := pool.add_node())
    pool.ahead_seconds = 2101
    (body,) = announced(pool, chat)
    assert (body["event"], body["stall"]["policy_version"]) == ("run.stalled", 0)
    assert "No validator is online. Submissions that wait for a verdict: 1." in body["text"]
    pool.restart()
    for pool.ahead_seconds in (2101, 2500):
        assert events(pool, chat) == []
    pool.judge()
    pool.batch(1)
    pool.announce(1)
    assert events(pool, chat) == ["run.recovered"]
    pool.results(node)  # a heartbeat
    pool.ahead_seconds = 2601
    assert "waiting for work" in announced(pool, chat)[0]["text"]


class Outbox:
    def __init__(self, store, *urls):
        self.store, self.now = store, 0
        self.hooks = Webhooks(store, [SecretStr(url) for url in urls], lambda: self.now)

    def add(self, *names):
        with self.store.transaction() as db:
            for name in names:
                notice = Notice(id=name, event="run.stalled", time=0, chain_id=1, pool_id=1, text="", content="")
                self.hooks.add(db, notice)

    def waiting(self):
        with self.store.transaction() as db:
            return db.scalar(select(func.count()).select_from(NoticeRow))


@pytest.fixture
def store(database_url):
    store = Database(database_url)
    yield store
    store.close()


def received(chat, path):
    return "".join(body["id"] for at, body in chat.calls if at == path)


@one_database
@pytest.mark.parametrize("status", [500, 307, None])
def test_a_failing_url_is_retried_in_order_and_never_logged(store, chat, status):
    outbox = Outbox(store, f"{chat.url}/hunter2", f"{chat.url}/up")
    chat.statuses["/hunter2"] = status
    chat.on_post = outbox.waiting  # it would wait for ever if a call held the store's lock
    outbox.add("a", "b")
    with capture_logs() as logs:
        for outbox.now in (0, 4, 5, 14):
            outbox.hooks.call_webhooks()
    assert (received(chat, "/hunter2"), received(chat, "/up"), len(chat.calls)) == ("aa", "ab", 4)
    assert [line["url_number"] for line in logs] == [1, 1]
    assert "hunter2" not in repr(logs)
    chat.statuses.clear()
    outbox.now = 15
    outbox.hooks.call_webhooks()
    assert (received(chat, "/hunter2"), outbox.waiting()) == ("aaab", 0)


def test_what_waits_is_bounded_in_number_attempts_and_age(store, chat, monkeypatch):
    monkeypatch.setattr(webhooks, "MAX_WAITING", 3)
    monkeypatch.setattr(webhooks, "MAX_ATTEMPTS", 2)
    chat.statuses["/"] = 500
    Outbox(store, f"{chat.url}/removed").add("z")
    outbox = Outbox(store, chat.url)
    outbox.add(*"abcde")
    for outbox.now in (0, 100, 200):
        outbox.hooks.call_webhooks()
    assert (received(chat, "/"), outbox.waiting()) == ("ccd", 2)
    outbox.now = webhooks.KEEP_SECONDS + 1
    outbox.hooks.call_webhooks()
    assert (len(chat.calls), outbox.waiting()) == (3, 0)


@pytest.mark.parametrize("text", ["http://a/hunter2 https://b/2", '["http://a/hunter2", "https://b/2"]'])
def test_the_urls_come_from_a_variable_and_stay_secret(monkeypatch, text):
    assert load_section(None, "orchestrator", OrchestratorSettings).webhook_urls == ()
    monkeypatch.setenv("PRIME_ORCHESTRATOR_WEBHOOK_URLS", text)
    settings = load_section(None, "orchestrator", OrchestratorSettings)
    assert [url.get_secret_value() for url in settings.webhook_urls] == ["http://a/hunter2", "https://b/2"]
    assert "hunter2" not in repr(settings)
    monkeypatch.setenv("PRIME_ORCHESTRATOR_WEBHOOK_URLS", text.replace("http:", "file:"))
    with pytest.raises(PrimeError, match="URL 1 must look like") as caught:
        load_section(None, "orchestrator", OrchestratorSettings)
    assert "hunter2" not in str(caught.value)
