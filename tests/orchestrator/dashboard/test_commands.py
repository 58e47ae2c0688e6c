"""The commands that a visitor copies: to join, and to appeal."""

import json
import subprocess
from dataclasses import replace
from datetime import datetime

from prime_common.runtime.wallets import load_wallet
from prime_contracts.records import PoolStatus, Requirements
from prime_contracts.units import TOKEN
from prime_devnet.chain import give_gas
from tests.support.api import MARKUP
from tests.support.browser import PHONE
from tests.support.chain import new_key
from tests.support.dashboard import run_copied, short


def test_a_newcomer_on_a_phone_gets_from_an_unstaked_address_to_commands_that_work(page, scene, tmp_path, monkeypatch):
    with page.on_a_phone():
        page.open(scene.api)
        page.shows(".offer", "1,000 SWARM", "million", "100 SWARM", "burns 50%")
        assert page.run("return document.querySelector('.offer .primary').getBoundingClientRect().bottom") < PHONE[1]
        page.look_up(new_key().address)
        page.shows("main", "No stake in this pool", "Join this pool")
        page.click(".offer .primary")
        page.shows(".terms", "0.001 SWARM for each accepted token")
        page.shows(".terms", "What you need", "CPU", "PyTorch")
        page.shows(".terms", "100 SWARM for each node", "50 SWARM is burned if 2 validators", "burns 10 SWARM more")
        page.browser.execute_cdp_cmd("Browser.grantPermissions", {"permissions": ["clipboardReadWrite"]})
        page.browser.find_elements("css selector", ".command button")[-1].click()
        page.shows(".command button", "Copied")
        copied = page.browser.execute_async_script("navigator.clipboard.readText().then(arguments[0])")
    new, faucet, check, start = page.texts(".command code")
    file_url = page.run("return document.querySelector('a[download]').href")
    assert copied == start == f"prime-worker start --pool 1 --wallet wallet.json --deployment {file_url}"
    assert check == start.replace("start", "check")
    assert scene.api.get(file_url).json() == json.loads(scene.pool.dev.deployment_path.read_text())

    assert run_copied(new, tmp_path, monkeypatch).exit_code == 0
    owner = load_wallet(tmp_path / "wallet.json").address
    give_gas(scene.pool.dev.url, owner)
    assert run_copied(faucet, tmp_path, monkeypatch).exit_code == 0
    page.shows(".steps", f"faucet gives {scene.pool.dev.chain.token_balance(owner) // TOKEN:,} SWARM")


def test_a_gpu_pool_says_what_it_needs_and_a_paused_one_warns_a_newcomer(page, scene, monkeypatch):
    pool, members = scene.pool, scene.pool.context.members
    needs = Requirements(gpu_count=2, gpu_memory_mib=24576, disk_gib=500)
    on_chain = replace(members.view.pool, requirements=needs, status=PoolStatus.PAUSED)
    model = pool.rules.model.model_copy(update={"name": f"$(id) {MARKUP}"})
    rules = pool.rules.model_copy(update={"model": model, "device_classes": ("cpu", "cuda"), "engines": ("vllm",)})
    terms = {"rules": rules, "memory_bytes": {"cuda": 70 * 2**30}, "arbiter": pool.operator.address}
    monkeypatch.setattr(members, "view", replace(members.view, pool=on_chain))
    monkeypatch.setattr(pool.feed, "terms", replace(pool.feed.terms, **terms))
    page.open(scene.api, "#/join")
    page.shows(
        ".terms", "NVIDIA GPU", "About 70 GiB of GPU memory", "2 GPUs, 24 GiB on each GPU, 500 GiB of disk", "vLLM"
    )
    page.shows(".terms", model.name)
    page.shows(".terms", "It is the operator")
    page.shows("main .notice", "would earn nothing", "It is paused", "stays locked")
    assert page.texts("main img") == [] and "$" not in "".join(page.texts(".command"))


def test_a_link_cannot_put_a_command_of_its_own_into_one_to_copy(page, scene):
    page.open(scene.api)
    page.loads()
    script = """
        history.replaceState(null, "", arguments[0]);
        import("/dashboard/commands.js").then((it) => arguments[1](it.command(it.ownerFlags()).firstChild.textContent))
    """
    path = "/a'$(echo)';echo&b/"  # a proxy may serve the page under any path
    words = page.browser.execute_async_script(script, path)
    origin = page.run("return location.origin")
    printed = subprocess.run(["sh", "-c", f"printf '%s\\n' {words}"], capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines()[2:] == ["--deployment", f"{origin}{path}deployment.json"]


def test_an_open_case_has_a_banner_whose_command_appeals(page, scene, tmp_path, monkeypatch):
    """The last to use the scene, which it changes."""
    with page.on_a_phone():
        page.open(scene.api)
        page.shows(".notice.case", "Case 1 is open", short(scene.cheater), "Appeal by")
        page.click(".notice.case > a:last-child")
        page.shows(".notice.case", "50 SWARM is burned", "A lost appeal burns 60 SWARM", " left")
        box = page.run("return document.querySelector('.deadline').getBoundingClientRect().toJSON()")
        assert box["top"] > 0 and box["right"] <= PHONE[0] and box["bottom"] <= PHONE[1]
    deadline = datetime.fromtimestamp(scene.pool.dev.chain.case(1).deadline).astimezone()
    page.shows(".deadline", f"{deadline:%b} {deadline.day}, {deadline:%Y, %H:%M:%S}")
    (tmp_path / "wallet.json").write_text(scene.rival.secret.hex())
    result = run_copied(*page.texts(".command code"), tmp_path, monkeypatch)
    assert result.exit_code == 0, result.output
    scene.pool.duties.watcher.read_cases()
    page.refresh_now()
    page.shows(".notice.case", "Case 1 is appealed", "Ruling by", "60 SWARM is burned")
    assert page.texts(".command") == []
