"""The dashboard, the alerts and the autoscaler ask for what a real Prometheus has scraped."""

import json
import queue
import re
import urllib.parse
import urllib.request

import grpc
import numpy as np
import pytest
import yaml

import lossd
from lossd.v1 import teacher_pb2
from tests.deploy.one_call import check_a_call
from tests.deploy.programs import CHART, DEPLOY, EXAMPLE, Daemon, free_ports, render, run
from tests.e2e.harness import Server
from tests.stock_client import channel_of

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
RULES = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
ALERT_TESTS = DEPLOY.parent / "tests/deploy/alerts.yaml"
SELECTOR = re.compile(r"(\w+)\{(.*?)\}")


def register_a_worker(client, name):
    """Until None is put in the queue that it returns."""
    head = client.put_head(name, np.ones((50, 8), np.float32))
    spec = teacher_pb2.TeacherSpec(name=name, version=bytes(16), head=head.info.ref())
    requests = queue.SimpleQueue()
    for message in ({"spec": spec}, {"pull": teacher_pb2.Pull(max_tokens=64)}):
        requests.put(teacher_pb2.TeachRequest(**message).SerializeToString())
    teach = channel_of(client).stream_stream("/lossd.v1.LossService/Teach")
    responses = teach(iter(requests.get, None))
    next(responses)
    return requests, responses


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """ask(endpoint, **parameters) of a Prometheus that scrapes a server, with the chart's rules."""
    folder = tmp_path_factory.mktemp("prometheus")
    chart = render(EXAMPLE, {"monitoring": {"prometheusRule": True}})
    (folder / "rules.yaml").write_text(json.dumps(chart["PrometheusRule", "lossd"]["spec"]))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(endpoint, **parameters):
        url = f"http://{address}/api/v1/{endpoint}?{urllib.parse.urlencode(parameters)}"
        with opener.open(url, timeout=30) as answer:
            return json.load(answer)["data"]

    def scraped_twice():
        try:
            return ask("query", query="rate(lossd_calls_total[1m])")["result"]
        except OSError:
            return False

    (folder / "tenants.yaml").write_text("tenants: {team: {tokens: [the-token-of-the-team]}}")
    flags = {"metrics_listen": "127.0.0.1:0", "tenants_file": folder / "tenants.yaml"}
    credentials = lossd.Credentials(token="the-token-of-the-team")
    with (
        Server(folder / "server.log", device="cpu", **flags) as server,
        lossd.Client(server.address, credentials=credentials) as client,
    ):
        requests, _responses = register_a_worker(client, "qwen3-8b")
        check_a_call(client)
        target = urllib.parse.urlsplit(server.metrics_url()).netloc
        job = {"targets": [target], "labels": {"namespace": "ml"}}
        config = {
            "global": {"scrape_interval": "200ms"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "lossd", "static_configs": [job]}],
        }
        (folder / "config.yaml").write_text(json.dumps(config))
        with Daemon(
            folder / "prometheus.log",
            "prometheus",
            f"--config.file={folder}/config.yaml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={address}",
        ) as prometheus:
            prometheus.wait_until(scraped_twice, "Prometheus has scraped the server twice")
            yield ask
        requests.put(None)


def series(ask, query):
    for variable, value in {"$job": "lossd", "$instance": ".+", "$__rate_interval": "1m"}.items():
        query = query.replace(variable, value)
    return [found["metric"] for found in ask("query", query=query)["result"]]


def check_names(ask, query, shown=()):
    """Every metric, label and label value in the query exists, or is a status of gRPC's."""
    series(ask, query)
    selectors = SELECTOR.findall(query)
    assert len(selectors) >= max(1, query.count("lossd_")), "a metric has no selector"
    grouped = re.findall(r"\w+", " ".join(re.findall(r"(?:by|without) \((.*?)\)", query)))
    for metric, matchers in selectors:
        held = series(ask, metric)
        assert held, f"no metric {metric}"
        assert {*grouped, *shown} <= held[0].keys(), query
        for label, values in re.findall(r'(\w+)(?:=~|!=|=)"(.*?)"', matchers):
            known = {one[label] for one in held}
            if label == "status":
                assert known <= grpc.StatusCode.__members__.keys()
                known = grpc.StatusCode.__members__.keys()
            assert values.startswith("$") or set(values.split("|")) <= known, query


def test_every_query_of_the_dashboard_finds_series_with_the_labels_that_it_shows(ask):
    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert targets
    for target in targets:
        check_names(ask, target["expr"])
        found = series(ask, target["expr"])
        assert found, target["expr"]
        assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= found[0].keys()
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert label in series(ask, selector)[0]


def test_the_charts_alerts_load_name_what_exists_and_are_quiet(ask):
    (group,) = ask("rules")["groups"]
    assert [rule["name"] for rule in group["rules"]] == [rule["alert"] for rule in RULES]
    for rule in group["rules"]:
        assert all('namespace="ml"' in inside for _, inside in SELECTOR.findall(rule["query"]))
        shown = re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
        check_names(ask, rule["query"], shown)
        assert not series(ask, rule["query"]), rule["name"]


def test_the_autoscalers_metric_exists(ask):
    chart = render(EXAMPLE, {"worker": {"maxReplicas": 2}})
    (wanted,) = chart["HorizontalPodAutoscaler", "lossd-teacher-qwen3-8b"]["spec"]["metrics"]
    metric = wanted["external"]["metric"]
    (held,) = series(ask, metric["name"])
    assert metric["selector"]["matchLabels"].items() <= held.items()


@pytest.mark.parametrize(
    "query",
    [
        'lossd_call_total{job="lossd"}',
        'sum by (tenant) (lossd_heads{job="lossd"})',
        'lossd_memory_bytes{use="residents"}',
        'lossd_calls_total{status="Internal"}',
    ],
)
def test_a_misspelt_query_would_be_noticed(ask, query):
    with pytest.raises(AssertionError):
        check_names(ask, query)


def test_every_alert_fires_on_its_fault_and_is_explained():
    assert "SUCCESS" in run("promtool", "test", "rules", ALERT_TESTS)
    for rule in RULES:
        assert f'alertname="{rule["alert"]}"' in ALERT_TESTS.read_text()
        assert rule["annotations"]["description"]
