"""A real Prometheus with the shipped configuration, and the queries of the shipped dashboards and alerts."""

import json
import math
import re
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import yaml
from prometheus_client import CollectorRegistry, start_http_server

from prime_node.metrics import GpuCollector
from tests.support.nvml import fake_three_cards
from tests.support.shardcast import free_port

DEPLOY = Path(__file__).parents[2] / "deploy"
DASHBOARDS = sorted((DEPLOY / "grafana/dashboards").glob("*.json"))
_SCRAPE_SECONDS = 3
# Each takes its values from a fixed list in the code, or from the machine.
_BOUNDED_LABELS = {"__name__", "job", "instance", "le", "gpu", "model", "space", "state", "stage", "status", "role"}
_BOUNDED_LABELS |= {"outcome", "reason", "use", "event", "kind", "code", "duty", "method"}
# These count faults, or last too briefly for a scrape to be sure of seeing them. Any other query must rise above zero.
_MAY_STAY_ZERO = re.compile(
    r'_(refusals|duty_failures|out_of_memory|leases_refused|returned_checks|accusations|shortfall|queue|outbox|broken_meetings)|!="accept"'
)


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def alert_rules():
    return [rule for group in read_yaml(DEPLOY / "prometheus/alerts.yml")["groups"] for rule in group["rules"]]


def selectors(expression):
    return set(re.findall(r"\b(?:prime_\w+|up)\b(?:\{[^}]*\})?", expression))


class Prometheus:
    def __init__(self, folder, api):
        self._folder, self._api, self._started_at = folder, api, time.time()
        self.instances = {}

    def watch(self, processes):
        """Takes the `processes` of devnet.json."""
        for process in processes:
            self.instances[process["name"]] = instance = urlsplit(process["metrics_url"]).netloc
            draft = self._folder / "targets/draft"
            draft.write_text(yaml.safe_dump([{"targets": [instance], "labels": {"job": process["role"]}}]))
            draft.replace(draft.with_name(f"{process['name']}.yml"))

    def get(self, route, **parameters):
        reply = self._api.get(f"/api/v1/{route}", params=parameters)
        assert reply.is_success, (parameters, reply.text)
        return reply.json()["data"]

    def history(self, query):
        """The labels and the finite values of each series that had any since the start."""
        found = self.get("query_range", query=query, start=self._started_at, end=time.time(), step=_SCRAPE_SECONDS)
        series = [(each["metric"], [float(value) for _, value in each["values"]]) for each in found["result"]]
        return [(labels, finite) for labels, values in series if (finite := list(filter(math.isfinite, values)))]

    def fired(self, alert):
        """The names of the processes for which it has fired."""
        series = self.history(f'ALERTS{{alertname="{alert}", alertstate="firing"}}')
        return [name for name, at in self.instances.items() if any(labels["instance"] == at for labels, _ in series)]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """None if Prometheus is not installed."""
    if not shutil.which("prometheus"):
        yield None
        return
    folder = tmp_path_factory.mktemp("monitoring") / "prometheus"
    shutil.copytree(DEPLOY / "prometheus", folder, ignore=lambda path, names: names * path.endswith("targets"))
    config, address = read_yaml(folder / "prometheus.yml"), f"127.0.0.1:{free_port()}"
    config["global"] |= dict.fromkeys(("scrape_interval", "evaluation_interval"), f"{_SCRAPE_SECONDS}s")
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("wb"))
        process = stack.enter_context(
            subprocess.Popen(["prometheus", *flags, f"--web.listen-address={address}"], stdout=log, stderr=log)
        )
        stack.callback(process.kill)
        api = stack.enter_context(httpx.Client(base_url=f"http://{address}", timeout=30, trust_env=False))
        prometheus = Prometheus(folder, api)
        port = stack.enter_context(_fake_gpu_worker())
        prometheus.watch([{"role": "worker", "name": "fake-gpus", "metrics_url": f"http://127.0.0.1:{port}"}])
        yield prometheus


@contextmanager
def _fake_gpu_worker():
    """A CPU has no GPU readings. This target has only those: the worker's own collector on a fake NVML."""
    with pytest.MonkeyPatch.context() as patch:
        fake_three_cards(patch)
        registry = CollectorRegistry()
        registry.register(GpuCollector((0, 1)))
        server, _ = start_http_server(0, "127.0.0.1", registry)
        with server:
            try:
                yield server.server_port
            finally:
                server.shutdown()


def monitoring_faults(prometheus):
    inputs = sorted(selector for rule in alert_rules() for selector in selectors(rule["expr"]))
    faults = [f"no data for the alert input {selector}" for selector in inputs if not prometheus.history(selector)]
    faults += [f"{path.stem}, {fault}" for path in DASHBOARDS for fault in _panel_faults(prometheus, path)]
    for labels in prometheus.get("series", **{"match[]": '{__name__=~"prime_.*"}'}):
        if not set(labels) <= _BOUNDED_LABELS or any("0x" in value for value in labels.values()):
            faults.append(f"labels that could grow with the pool: {labels}")
    return faults


def island_faults(prometheus):
    return _panel_faults(prometheus, DEPLOY / "grafana/dashboards/pool.json", of_islands=True)


def _panel_faults(prometheus, path, of_islands=False):
    """What is wrong with a dashboard's queries, with every process that its variable offers chosen."""
    dashboard, values, faults = json.loads(path.read_text()), {"$__rate_interval": "30s"}, []
    for variable in dashboard.get("templating", {}).get("list", ()):
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        values[f"${variable['name']}"] = "|".join(prometheus.get(f"label/{label}/values", **{"match[]": selector}))
    row = None
    for panel in dashboard["panels"]:
        row = panel["title"] if panel["type"] == "row" else row
        for target in panel["targets"] if panel["type"] != "row" and (row == "Islands") == of_islands else ():
            series = prometheus.history(re.sub(r"\$\w+", lambda name: values[name[0]], target["expr"]))
            in_legend = set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")))
            if not series:
                faults.append(f"{panel['title']}: no data for {target['expr']}")
            elif not _MAY_STAY_ZERO.search(target["expr"]) and not any(max(found) > 0 for _, found in series):
                faults.append(f"{panel['title']}: only zeros for {target['expr']}")
            elif not any(in_legend <= set(labels) for labels, _ in series):
                faults.append(f"{panel['title']}: no series has the labels of {target['legendFormat']}")
    return faults
