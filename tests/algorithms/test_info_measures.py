import json
from math import isnan

import numpy as np
import pytest
from helpers import build_algorithm, make_collector, make_config
from tasks import Task

from rllib_graphmarl import UserError
from rllib_graphmarl.core import prometheus
from rllib_graphmarl.data.episode_statistics import MAX_INFO_KEYS
from rllib_graphmarl.env_runners.multi_agent_spec import MultiAgentSpec
from rllib_graphmarl.experiment.result_logger import read_results
from rllib_graphmarl.tuning.search_file import _check_metric
from rllib_graphmarl.tuning.trial import _require_metric, get_score


class InfoTask(Task):
    length = 4

    def get_info(self, agent):
        info = {"time": np.int8(self.time), "name": agent, "gap": np.nan, "path": np.ones(2)}
        info["cost"] = {"fuel": 1.0 if agent == "a" else 3.0}
        return info | ({"success": True} if (agent, self.time) == ("a", self.length) else {})


class UnboundedKeys(Task):
    length = 50

    def get_info(self, agent):
        return {f"event_{self.time}": 1}


def test_info_measures_reduce_over_steps_then_agents():
    for episode in make_collector(InfoTask, 2).run_episodes(range(3)):
        assert episode.info_measures == {
            **{"time_mean": 2.5, "time_sum": 10, "time_last": 4},
            **{"cost/fuel_mean": 2, "cost/fuel_sum": 8, "cost/fuel_last": 2},
            **{"success_mean": 1, "success_sum": 1, "success_last": 1},
        }


def test_info_keys_are_bounded(caplog):
    (episode,) = make_collector(UnboundedKeys).run_episodes([0])
    assert len(episode.info_measures) == 3 * MAX_INFO_KEYS
    assert caplog.text.count("info_keys") == 1


@pytest.mark.parametrize(
    ("info_keys", "first_keys", "final_keys"),
    [
        (None, {"time", "cost/fuel"}, {"time", "cost/fuel", "success"}),
        (["success"], {"success"}, {"success"}),
        ([], set(), set()),
    ],
)
def test_info_measures_have_columns_before_an_episode_ends(info_keys, first_keys, final_keys):
    def get_keys(summary):
        return {name.rpartition("_")[0] for name in summary["measures"]}

    options = {"num_envs_per_env_runner": 1, "rollout_fragment_length": 2, "num_evaluations": 1}
    options |= {"min_sample_timesteps_per_iteration": 2, "info_keys": info_keys}
    with build_algorithm("idqn", InfoTask, quick=True, **options) as algo:
        first, second = algo.train(), algo.train()
    assert get_keys(first["env_runners"]) == get_keys(first["evaluation"]["env_runners"])
    assert get_keys(first["env_runners"]) == first_keys
    assert all(map(isnan, first["env_runners"]["measures"].values()))
    assert get_keys(second["env_runners"]) == final_keys


def test_info_measures_reach_results_gauges_evaluation_and_report(run, tmp_path, monkeypatch):
    assert run(f"train idqn {__name__}:InfoTask num_evaluations=1 --steps 64 --out a")[0] == 0
    result = read_results(tmp_path / "a")[-1]
    score = json.loads(run("evaluate a --episodes 2 --json")[1])
    for summary in (result["env_runners"], result["evaluation"]["env_runners"], score):
        assert get_score(summary, "measures/cost/fuel_sum") == 8
    assert b"measures/success_last" in next(tmp_path.glob("a/events*")).read_bytes()
    assert run("report a --out a.html")[0] == 0
    assert "success_last" in (tmp_path / "a.html").read_text()

    exporter, gauges = prometheus.PrometheusExporter(), []
    monkeypatch.setattr(prometheus.ray, "is_initialized", lambda: True)
    monkeypatch.setattr(exporter, "_set_gauge", lambda *args, **tags: gauges.append((*args, tags)))
    exporter.publish_metrics(result, 1)
    assert ("measure", 10, {"name": "time_sum", "phase": "evaluation"}) in gauges


def test_search_metric_may_be_an_info_measure():
    spec = MultiAgentSpec(make_config("idqn", InfoTask), 0)
    _check_metric("measures/success_last", spec)
    with pytest.raises(UserError, match="Did you mean 'measures/success_"):
        _check_metric("measures/success", spec)
    with pytest.raises(UserError, match="Did you mean 'measures/success_last'"):
        _require_metric([{"measures": {"success_last": 1}}], "measures/sucess_last")
