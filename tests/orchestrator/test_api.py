import jsonschema
import pytest
from sqlalchemy import Pool, delete, event, select
from sqlalchemy.exc import DBAPIError

from prime_common.protocol.merkle import Leaves
from prime_contracts.client import Chain
from prime_contracts.deployment import load_deployment
from prime_orchestrator.api.reader import open_read_only
from prime_orchestrator.api.terms import public_deployment
from prime_orchestrator.store.tables import Fact, LeaseRow, NodeRow
from tests.support.api import (
    GROUP_PAY,
    MARKUP,
    add_history,
    api_of,
    api_process_of,
    every_route,
    new_pool,
    numbered,
    play,
)
from tests.support.chain import new_key


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def scene(request, tmp_path_factory, tiny_model):
    url = request.getfixturevalue("new_postgres_url")() if request.param == "postgresql" else None
    with new_pool(tmp_path_factory.mktemp("pool"), tiny_model, url) as pool:
        scene = play(pool)
        with api_process_of(pool) as scene.api:
            scene.get = lambda route, **query: scene.api.get(f"/v1/{route}", params=query).raise_for_status().json()
            yield scene


def column(items, name):
    return [item[name] for item in items]


def test_the_run_is_reported(scene):
    assert scene.api.get("/healthz").text == scene.api.get("/readyz").text == "ok"
    assert scene.api.head("/healthz").status_code == 200
    status, steps, curve = scene.get("status"), scene.get("steps"), scene.get("curve")
    assert (status["policy_version"], status["mode"], status["queue"], status["unsettled"]) == (3, "running", 1, 1)
    assert column(steps, "groups") == [[group] for group in scene.first_epoch]
    assert (steps[0]["seconds"], steps[0]["max_lag"]) == (2.5, 0)
    assert scene.get("steps", offset=1, limit=1) == [steps[1]]
    assert [(point["step"], point["task_reward"], point["mean_tokens"]) for point in curve] == [
        (step, 0.5, 3) for step in (1, 2, 3)
    ]
    assert column(curve, "tokens_per_second")[:2] == [None, 6 / (curve[1]["time"] - curve[0]["time"])]
    assert [tuple(count.values()) for count in scene.get("reasons")] == [
        ("accept", None, 5),
        ("fraud", "sampling-mismatch", 1),
        ("reject", "sampling-mismatch", 1),
    ]


def test_nodes_are_filtered_sorted_and_joined_with_the_chain(scene):
    gpu, cpu, cheater = scene.get("nodes")
    assert column((gpu, cpu, cheater), "address") == [scene.gpu.address, scene.cpu.address, scene.cheater.address]
    assert (gpu["earned"], gpu["acceptance"], gpu["last_reason"]) == (str(3 * GROUP_PAY), 1, None)
    assert (gpu["self_reported_hardware"]["gpu_model"], gpu["stake"]) == (MARKUP, str(scene.pool.on_chain.min_stake))
    assert (cpu["acceptance"], cpu["last_reason"], cheater["open_case"]) == (0.5, "sampling-mismatch", 1)
    assert column(scene.get("nodes", owner=scene.rival.address.lower()), "address") == [scene.cheater.address]
    assert column(scene.get("nodes", sort="earned", offset=2), "address") == [scene.gpu.address]
    assert column(scene.get("nodes", sort="-first_seen", limit=1), "address") == [scene.cheater.address]
    assert column(scene.get("nodes", sort="acceptance"), "address") == column((cpu, cheater, gpu), "address")
    for sort in ("uptime", "-uptime", "tokens_per_second", "-tokens_per_second"):
        figures = column(scene.get("nodes", sort=sort), sort.lstrip("-"))
        assert len(figures) == 3 and figures == sorted(figures, reverse=sort.startswith("-"))


def test_every_payment_on_chain_is_explained_by_its_submissions(scene):
    chain, owed = scene.pool.dev.chain, {}
    epochs = scene.get("epochs")[::-1]
    for epoch, posted in zip(epochs, chain.epochs(scene.pool.on_chain.id), strict=True):
        payments = scene.get("payments", epoch=epoch["epoch"])
        for payment in payments:
            groups = scene.get("submissions", owner=payment["owner"], epoch=payment["epoch"])
            assert (sum(map(int, column(groups, "pay"))), len(groups)) == (int(payment["amount"]), payment["groups"])
            assert all(group["verdicts"][0]["outcome"] == "accept" for group in groups)
            owed[payment["owner"]] = owed.get(payment["owner"], 0) + int(payment["amount"])
        assert Leaves.of(scene.pool.on_chain.id, posted.index, owed).tree().root == posted.root
        assert int(epoch["amount"]) == sum(map(int, column(payments, "amount")))
        assert (epoch["leaves_hash"], epoch["posted"]) == (posted.leaves_hash, True)
        assert posted.root in chain.receipt(epoch["tx_hash"]).event("Settled").args.values()
    assert owed == {scene.owner.address: 3 * GROUP_PAY, scene.rival.address: GROUP_PAY}
    pool = scene.get("pool")
    assert (int(pool["earned"]), int(pool["settled"])) == (5 * GROUP_PAY, chain.escrow(pool["id"]).settled)
    assert pool["root_total"] == pool["settled"] and scene.get("epochs/1") == epochs[0]
    assert {owner: int(scene.get(f"addresses/{owner}")["leaf"]) for owner in owed} == owed
    assert (pool["explorer_url"], pool["open_cases"], pool["nodes_seen"]) == (None, 1, 3)


def test_an_owner_and_a_node_are_looked_up(scene):
    owner, node = (scene.get(f"addresses/{key.address.lower()}") for key in (scene.owner, scene.cpu))
    assert owner["nodes"] == [scene.gpu.address, scene.cpu.address, scene.absent.address]
    assert (owner["role"], owner["nodes_seen"], int(owner["stake"])) == ("owner", 2, 3 * scene.pool.on_chain.min_stake)
    assert (int(owner["earned"]), int(owner["settled"])) == (4 * GROUP_PAY, 3 * GROUP_PAY)
    assert (node["role"], node["owner"], node["settled"]) == ("node", scene.owner.address, None)
    assert column(node["recent"], "hash") == [scene.in_doubt, scene.rejected, scene.first_epoch[1]]
    assert column(node["recent"], "pay") == ["0", "0", str(GROUP_PAY)]
    assert scene.get(f"addresses/{scene.absent.address}")["recent"] == []
    assert scene.api.get(f"/v1/addresses/{new_key().address}").status_code == 404


def test_nodes_that_never_connected_follow_the_others_when_asked_for(scene):
    everyone = column((*scene.get("nodes"), {"address": scene.absent.address}), "address")
    for limit in (1, 2, 3, 5):
        pages = [scene.get("nodes", unconnected=True, offset=at, limit=limit) for at in range(0, 6, limit)]
        assert [node["address"] for page in pages for node in page] == everyone
    (absent,) = scene.get("nodes", node=scene.absent.address, unconnected=True)
    assert (absent["first_seen"], absent["uptime"], absent["leases_returned"]) == (None, 0, None)
    assert (absent["status"], int(absent["stake"])) == ("active", scene.pool.on_chain.min_stake)
    assert len(scene.get("nodes", owner=scene.rival.address, unconnected=True)) == 1


def test_a_validator_is_looked_up(scene):
    chain, pool_id = scene.pool.dev.chain, scene.pool.on_chain.id
    listed = scene.get("validators")
    assert [(it["address"], int(it["bond"]), it["open_cases"]) for it in listed] == [
        (it.address, it.bond, 1) for it in chain.validators(pool_id)
    ]
    found = scene.get(f"addresses/{listed[1]['address']}")
    assert (found["role"], found["validator"], found["nodes"]) == ("validator", listed[1], [])
    assert column(scene.get("cases", accuser=found["address"], closed=False), "id") == [1]
    assert scene.get("cases", accuser=scene.owner.address) == scene.get("cases", closed=True) == []


def test_the_served_deployment_file_leads_to_the_pool(scene):
    deployment = load_deployment(str(scene.api.base_url.join("/deployment.json")))
    with Chain(deployment) as chain:
        pool, terms = chain.choose_pool(None), scene.get("terms")
        assert (terms["pool_id"], int(terms["min_stake"]), terms["arbiter"]) == (
            pool.id,
            pool.min_stake,
            chain.arbiter(),
        )
        (case,) = chain.cases()
    assert (int(terms["penalty"]), int(terms["appeal_bond"])) == (case.penalty, case.appeal_bond)


@pytest.mark.parametrize(
    ("chain_id", "kept"), [(1337, ("http://127.0.0.1:8545",)), (84532, ("https://sepolia.base.org",)), (10, ())]
)
def test_the_served_deployment_file_has_no_url_that_could_hold_a_key(scene, chain_id, kept):
    keyed = ("https://KEY.rpc.invalid", "https://rpc.invalid/KEY", "http://KEY@127.0.0.1:1", "http://localhost/KEY")
    urls = (*keyed, "http://127.0.0.1:1?KEY", "http://127.0.0.1:1#KEY", "KEY", "http://127.0.0.1:8545")
    deployment = scene.pool.dev.deployment.model_copy(update={"chain_id": chain_id, "rpc_urls": urls})
    assert public_deployment(deployment) == deployment.model_copy(update={"rpc_urls": kept})


def test_nothing_is_given_that_helps_a_cheat(scene):
    assert scene.get(f"submissions/{scene.in_doubt}")["verdicts"] == []
    assert column(scene.get(f"submissions/{scene.fraud}")["verdicts"], "outcome") == ["fraud", "fraud"]
    routes = ["status", "pool", "steps", "nodes", "cases", "epochs", "submissions", f"addresses/{scene.rival.address}"]
    everything = "".join(scene.api.get(f"/v1/{route}").text for route in (*routes, "terms", "validators"))
    with scene.pool.database.snapshot() as db:
        problem = db.scalars(select(LeaseRow.problem)).first().decode()
    assert "ground_truth" in problem
    for secret in ("ground_truth", scene.accusation.verdicts[0].signature[2:], scene.pool.dev.url, scene.pool.url):
        assert secret not in everything


def test_the_openapi_document_describes_every_answer(scene):
    document, owner = scene.api.get("/openapi.json").json(), scene.owner.address
    assert scene.api.get("/docs").status_code == scene.api.get("/redoc").status_code == 404
    for path, methods in document["paths"].items():
        assert list(methods) == ["get"]
        if path.startswith("/v1/"):
            answer = scene.get(
                path[4:].format(hash=scene.rejected, address=owner, epoch=1, run=1),
                owner=owner if "pay" in path else [],
            )
            schema = methods["get"]["responses"]["200"]["content"]["application/json"]["schema"]
            assert answer and schema
            jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(answer)


def test_a_bad_question_is_refused_by_name_and_not_echoed(scene):
    secret = new_key().secret.hex()
    for question, name in {
        "nodes?owner=' OR 1=1": "owner",
        "nodes?sort=window": "sort",
        "steps?offset=-1": "offset",
        f"steps?offset={2**64}": "offset",
        "epochs?limit=501": "limit",
        "payments": "owner",
        "submissions?epoch=1": "owner",
        f"addresses/0x{secret}": "address",
    }.items():
        reply = scene.api.get(f"/v1/{question}")
        assert reply.status_code == 400 and name in reply.json()["detail"] and secret not in reply.text
    assert scene.api.get(f"/v1/submissions?before=0x{secret}").status_code == 404
    assert scene.api.get("/dashboard/..%2Froutes.py").status_code == 404
    assert scene.api.post("/v1/status").status_code == 405


def test_a_reader_neither_waits_for_a_writer_nor_sees_half_its_work(scene):
    with scene.pool.database.transaction() as db:
        db.get_one(NodeRow, scene.gpu.address).accepted_tokens = 0
        db.flush()
        assert scene.get("pool")["earned"] == str(5 * GROUP_PAY)
        db.rollback()


def test_the_connection_of_the_api_cannot_write(scene):
    engine = open_read_only(scene.pool.url)
    with pytest.raises(DBAPIError, match=r"read-?only"), engine.begin() as connection:
        connection.execute(delete(Fact))
    engine.dispose()


def test_a_case_is_followed_to_its_end(scene):
    (case,) = scene.get("cases", owner=scene.rival.address)
    assert (case["node"], case["status"], case["submission"]) == (scene.cheater.address, "open", scene.fraud)
    assert scene.get("cases", owner=scene.owner.address) == scene.get("cases", node=scene.cpu.address) == []
    scene.pool.dev.advance(scene.pool.dev.chain.parameters().appeal_window + 1)
    scene.pool.follow_cases()
    for _ in range(2):
        scene.pool.duties.watcher.read_cases()
        assert column(scene.get("cases"), "status") == ["executed"]


def test_a_run_that_is_open_on_chain_and_not_yet_served_is_listed_as_the_next(tmp_path, tiny_model):
    with new_pool(tmp_path, tiny_model, stewarded=True) as pool, api_of(pool) as api:
        pool.accepted(pool.add_node())
        rules = pool.open_next_run(price_per_token=3 * pool.rules.price_per_token)
        pool.duties.read_chain()
        waiting, current = api.get("/v1/runs").json()
        assert (waiting["state"], waiting["rules_hash"], waiting["price_per_token"]) == ("next", rules.hash(), None)
        assert (current["state"], current["tokens"], int(current["earned"])) == ("current", 6, GROUP_PAY)
        assert column(api.get("/v1/shares").json(), "share") == [1] and api.get("/v1/shares?run=2").json() == []


def test_a_long_history_is_paged_whole_and_costs_no_more(tmp_path, tiny_model, request):
    instructions = []

    def count_on(connection, *_):
        connection.set_progress_handler(lambda: instructions.append(1), 20)

    def cost(route):
        instructions.clear()
        api.get(f"/v1/{route}").raise_for_status()
        return len(instructions)

    with new_pool(tmp_path, tiny_model) as pool, api_of(pool) as api:
        event.listen(Pool, "checkout", count_on)
        request.addfinalizer(lambda: event.remove(Pool, "checkout", count_on))
        add_history(pool, 8, range(1, 3), 100, steps_per_epoch=2)
        early = {route: cost(route) for route in every_route()}
        assert early["status"] and early["pool"]
        add_history(pool, 4, range(3, 5), 2000, steps_per_epoch=2)  # buries the work of nodes 4 to 7
        # SQLite's instructions, for 20 times the submissions.
        assert [route for route in early if cost(route) > 2 * early[route] + 10] == []

        hashes, page = [], {}
        query = {"owner": numbered("owner", 0), "epoch": 1, "limit": 30}
        while items := api.get("/v1/submissions", params=query | page).json():
            hashes += column(items, "hash")
            page = {"before": hashes[-1]}
        assert sorted(hashes) == sorted(numbered("submission", n) for n in range(200) if n % 8 < 4)

        add_history(pool, 8, range(9001, 9003), 1, steps_per_epoch=9999)
        curve = api.get("/v1/curve").json()
        assert [(point["step"], point["task_reward"]) for point in curve] == [(4, 0.5), (9002, 0.5)]
