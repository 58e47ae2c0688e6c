"""Pages whose requests fail or wait."""

import re

from tests.support.dashboard import short

# The network between the page and the API, for the routes that a test names.
FAULTY_NETWORK = """
    const fetchForReal = fetch;
    window.faults = {};
    window.fetch = async (url, options) => {
        const fault = faults[new URL(url, location.href).pathname.split("/")[2]];
        if (fault === "drop") throw new TypeError("Failed to fetch");
        if (fault === "proxy") return new Response("<h1>Bad gateway</h1>", {status: 502});
        if (fault === "hold") await new Promise((resolve) => (window.release = resolve));
        return fetchForReal(url, options);
    };
"""


def open_with_faults(page, scene, fragment, **faults):
    page.open(scene.api, "#/none")
    page.shows("#pool", "Pool 1", "Training")
    page.until("return performance.getEntriesByName(new URL('v1/status?', location).href).length")  # the round's last
    page.run(f"{FAULTY_NETWORK}; window.faults = arguments[0]; location.hash = arguments[1]", faults, fragment)


def test_a_part_that_fails_fails_alone_and_comes_back(page, scene):
    def only_these_fail(cause, *parts):
        page.shows(".status.failed", parts[-1], cause)
        page.loads()
        assert [re.match(r"Could not load (.*?)\.", it)[1] for it in page.texts(".status.failed")] == list(parts)
        assert "Training" in page.texts("#pool")[0] and page.texts(".offline, #notices .bad") == []

    others = ("status", "shares", "reasons", "validators", "cases")
    open_with_faults(page, scene, "#/", **dict.fromkeys(("terms", "curve", "pool", "nodes", "epochs"), "drop"))
    only_these_fail("No answer came", "the pool's terms", "the curves", "the pool's funds", "the nodes", "the epochs")
    page.shows(".cases tr", "Case 1")
    open_with_faults(page, scene, "#/", **dict.fromkeys(others, "proxy"))
    lists = ("the shares", "the verdicts", "the validators", "the cases")
    only_these_fail("HTTP 502", "the open cases", "the run's progress", *lists)
    page.run("window.faults = {health: 'drop', nodes: 'proxy'}")
    page.refresh_now()
    page.shows(".nodes", short(scene.gpu), "HTTP 502", "These figures are from")
    page.shows("#notices", "Could not load the run's state")
    page.until("return document.querySelectorAll('.status.failed').length === 1 && !document.querySelector('.offline')")
    page.run("window.faults = {}")
    page.refresh_now()
    page.until("return !document.querySelector('.status.failed, #notices .notice')")


def test_a_slow_part_holds_up_no_other_and_a_slow_page_says_what_it_waits_for(page, scene):
    open_with_faults(page, scene, "#/", curve="hold", addresses="hold")
    page.shows(".cases tr", "Case 1")
    page.shows(".status", "the curves")
    assert page.texts(".chart") == []
    page.run("release()")
    page.shows(".chart", "Reward")
    page.look_up(scene.owner.address)
    page.shows("main", "Still waiting for the address")
    page.run("window.faults = {}; release()")
    page.shows(".tile", "Settled", "0.018 SWARM")
