"""A job on a head and two worker nodes, all real and all on loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import psutil
import pytest
import requests
import yaml
from helpers import (
    BIN,
    find_free_port,
    format_overrides,
    kill_tree,
    make_quick_settings,
    run_cli_process,
    wait_until,
)

from rllib_graphmarl.core.prometheus import GAUGES
from rllib_graphmarl.experiment.result_logger import STEPS, read_results

DOCKER = Path(__file__).parents[2] / "docker"
# `ray start` refuses to join a cluster under the setting that keeps nodes on loopback.
WORKER = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main

ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_: "127.0.0.1"
main()
"""
ENV_FILE = """
import time
from tasks import OneRewardedAction

class UserEnv(OneRewardedAction):
    def step(self, actions):
        time.sleep(0.002)
        return super().step(actions)

    def get_info(self, agent):
        return {"time": self.time}
"""


def get_json(url, **arguments):
    with suppress(requests.RequestException):
        return requests.get(url, timeout=20, **arguments).json()
    return {}


@pytest.fixture(scope="module")
def nodes():
    with ExitStack() as stack:
        directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        )
        (directory / "token").write_text(token := secrets.token_hex(32))
        port, dashboard, *metrics = (find_free_port() for _ in range(5))
        environment = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(directory / "token"),
            "RAY_ADDRESS": f"127.0.0.1:{port}",
            "RAY_JOB_STOP_WAIT_TIME_S": "120",
            "RAY_metrics_report_interval_ms": "1000",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }

        def start(*command):
            with (directory / "log").open("a") as log:
                process = psutil.Popen(
                    command, env=os.environ | environment, stdout=log, stderr=log
                )
            stack.callback(kill_tree, process)
            return process

        def start_node(index, *flags):
            common = ["--block", "--object-store-memory=100000000", "--min-worker-port=0"]
            common += ["--max-worker-port=0", f"--dashboard-agent-listen-port={find_free_port()}"]
            common += [f"--temp-dir={directory}/{index}"]
            program = [sys.executable, "-c", WORKER] if index else [BIN / "ray"]
            return start(
                *program, "start", *common, f"--metrics-export-port={metrics[index]}", *flags
            )

        def query_api(path):
            response = get_json(
                f"http://127.0.0.1:{dashboard}/api/{path}",
                headers={"Authorization": f"Bearer {token}"},
            )
            return response["data"]["result"]["result"] if "data" in response else response

        head = [f"--port={port}", f"--dashboard-port={dashboard}"]
        start_node(
            0, "--head", "--num-cpus=0", f"--ray-client-server-port={find_free_port()}", *head
        )
        wait_until(lambda: query_api("v0/nodes"), interval=1)
        workers = []
        for index in (1, 2):  # Sequentially, or they would choose the same socket.
            workers.append(start_node(index, f"--address=127.0.0.1:{port}", "--num-cpus=1"))
            wait_until(lambda: len(query_api("v0/nodes")) > len(workers), interval=1)
        yield SimpleNamespace(**locals())


def run_job_command(nodes, *command, cwd):
    address = f"--address=http://127.0.0.1:{nodes.dashboard}"
    completed = subprocess.run(
        [BIN / "ray", "job", command[0], address, *command[1:]],
        cwd=cwd,
        env=os.environ | nodes.environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert completed.returncode == 0, completed.stdout + completed.stderr


@pytest.fixture(scope="module")
def job(nodes, tmp_path_factory):
    """Submit a job. Ray deletes its working directory, so a relative --out resolves to home."""
    project = tmp_path_factory.mktemp("project")
    (project / "user_env.py").write_text(ENV_FILE)
    settings = make_quick_settings(
        "qmix", "user_env.py:UserEnv", repeatable=False, evaluation_interval=10
    )
    train = [
        "graphmarl",
        "train",
        *format_overrides(settings),
        "--runners=2",
        "--steps=1e9",
        "--out=runs/job",
    ]
    flags = ["--working-dir=.", "--submission-id=first", "--no-wait"]
    run_job_command(nodes, "submit", *flags, "--", *train, cwd=project)
    directory = Path.home() / "runs" / "job"
    wait_until(
        lambda: read_results(directory) or nodes.query_api("jobs/first")["status"] == "FAILED",
        interval=1,
    )
    assert read_results(directory), nodes.query_api("jobs/first/logs")["logs"]
    return SimpleNamespace(directory=directory, project=project)


def list_runners(nodes):
    actors = nodes.query_api("v0/actors")
    return [a for a in actors if a["name"].startswith("job: runner") and a["state"] == "ALIVE"]


def get_latest_metric(job, *keys):
    value = read_results(job.directory)[-1]
    for key in keys:
        value = value[key]
    return value


@pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed.")
@pytest.mark.cluster
@pytest.mark.extended
def test_grafana_dashboard_queries_all_return_data(nodes, job):
    config, port = yaml.safe_load((DOCKER / "prometheus.yaml").read_text()), find_free_port()
    config["global"]["scrape_interval"] = "1s"
    (scrape,) = config["scrape_configs"]
    del scrape["dns_sd_configs"]
    scrape["authorization"]["credentials_file"] = str(nodes.directory / "token")
    scrape["static_configs"] = [{"targets": [f"127.0.0.1:{port}" for port in nodes.metrics]}]
    (nodes.directory / "prometheus.yaml").write_text(yaml.safe_dump(config))
    prometheus = nodes.start(
        "prometheus",
        f"--config.file={nodes.directory}/prometheus.yaml",
        f"--storage.tsdb.path={nodes.directory}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    )

    def query_series(query):
        response = get_json(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': query})}")
        return response.get("data", {}).get("result")

    panels = json.loads((DOCKER / "grafana" / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert all(any(f"ray_graphmarl_{name}{{" in query for query in queries) for name in GAUGES)
    (win_rate_query,) = (query for query in queries if "win_rate" in query)
    queries.remove(win_rate_query)
    for query in queries:
        samples = wait_until(lambda q=query: query_series(q.replace("$run", ".+")), interval=1)
        assert {sample["metric"]["run"] for sample in samples} == {"job"}
    assert query_series(win_rate_query.replace("$run", ".+")) == []  # The job is cooperative.
    kill_tree(prometheus)


@pytest.mark.cluster
@pytest.mark.extended
def test_job_survives_runner_and_node_failures_and_resumes(nodes, job):
    first, second = list_runners(nodes)
    assert first["node_id"] != second["node_id"]
    os.kill(first["pid"], 9)
    wait_until(
        lambda: get_latest_metric(job, "fault_tolerance", "num_remote_worker_restarts"), interval=1
    )
    kill_tree(nodes.workers[0])
    wait_until(
        lambda: get_latest_metric(job, "fault_tolerance", "num_healthy_workers") == 1, interval=1
    )
    steps_before = get_latest_metric(job, STEPS)
    wait_until(lambda: get_latest_metric(job, STEPS) > steps_before + 500, interval=1)
    run_job_command(nodes, "stop", "first", cwd=job.project)

    steps = get_latest_metric(job, STEPS)
    assert (job.directory / "checkpoints" / f"step_{steps:012d}").is_dir()
    resume = ["resume", job.directory, "--runners=1", f"--steps={steps + 200}"]
    completed = run_cli_process(*resume, cwd=job.project, **nodes.environment)
    assert (completed.returncode, f"from step {steps:,}" in completed.stdout) == (0, True), (
        completed.stderr
    )
    assert get_latest_metric(job, "done")
    num_updates = get_latest_metric(job, "learners", "default_policy", "num_updates_lifetime")
    assert num_updates == get_latest_metric(job, STEPS) // 16
