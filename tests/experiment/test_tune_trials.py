import json

from helpers import make_config
from tasks import Echo

from rllib_graphmarl.experiment.reports.page import Report
from rllib_graphmarl.experiment.result_logger import ResultLogger


def test_unseeded_trials_of_an_environment_class_form_one_row(run, tmp_path, caplog):
    for index in range(3):
        (trial := tmp_path / f"trial-{index}").mkdir()
        (trial / "params.json").write_text("{}")
        algo = make_config("vdn", Echo, quick=True).debugging(seed=None).build_algo()
        (logger := ResultLogger(trial)).append_result(algo.train())
        logger.close()
        if index:
            algo.save_checkpoint(trial / "checkpoint_000000")
        algo.stop()
    page = Report([tmp_path]).render_page()
    assert ">trial-1, trial-2<" in page
    assert "pass --trust-code" in page
    assert "trial-0: it has no checkpoint" in caplog.text
    assert json.loads(run("evaluate trial-1 --episodes 2 --json")[1])["episodes"] == 2
    (tmp_path / "trial-1/checkpoint_000000/config.json").write_text("{")
    assert "Cannot read" in run("evaluate trial-1")[2]


def test_study_trial_that_ends_with_its_first_result_is_not_a_run(run, tmp_path, caplog):
    result = {"score": 8.0, "done": True, "evaluations": [{"team_return_mean": 8.0}]}
    (tmp_path / "result.json").write_text(json.dumps(result) + "\n")
    (tmp_path / "params.json").write_text("{}")
    assert "no run with results" in run("report . --out a.html")[2]
    assert "Skipping" not in caplog.text
