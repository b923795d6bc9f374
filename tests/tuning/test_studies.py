import json
import re
from pathlib import Path

import pytest

from rllib_graphmarl.experiment.configs import build_config
from rllib_graphmarl.experiment.listing import load_studies
from rllib_graphmarl.tuning import comparison
from rllib_graphmarl.tuning.studies import Study, evaluate_claim
from rllib_graphmarl.utils.errors import UserError
from rllib_graphmarl.utils.registry import ENVIRONMENTS

CLAIM = {"text": "", "metric": "team_return_mean"}


@pytest.mark.parametrize("name", load_studies())
def test_study_variants_are_valid_and_claims_name_them(name):
    for study in (Study(name), Study(name, quick=True)):
        for settings in study.variants.values():
            has_recipe = name not in ("benchmarks", "dilation", "resco")
            assert settings.get("recipe") == ("paper" if has_recipe else None)
            build_config(settings).validate()
            is_built_in = settings["env"] in ENVIRONMENTS.built_in
            for key, value in settings.get("env_config", {}).items() if is_built_in else ():
                ENVIRONMENTS.get(settings["env"]).validate_option(key, value)
    for claim in load_studies()[name]["claims"]:
        operands = {
            operand
            for variant, baselines in claim["above"].items()
            for operand in (variant, *baselines)
        }
        assert {
            operand for operand in operands if isinstance(operand, str)
        } <= study.variants.keys()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resco", {"measures/delay"}),
        ("dilation", {"agent_return_mean"}),
        ("sra-qmix", {"team_return_mean", "measures/completion_rate"}),
    ],
)
def test_claim_defaults_to_the_metric_of_its_task(name, expected):
    assert {claim["metric"] for claim in Study(name).list_claims()} == expected


@pytest.mark.parametrize(
    ("claim", "verdict"),
    [
        ({"above": {"high": ["low"]}}, "holds"),
        ({"above": {"high": ["low", "near"]}}, "cannot be told apart"),
        ({"above": {"high": ["near"], "low": ["high"]}}, "does not hold"),
        ({"above": {"high": ["low"]}, "factor": 20}, "does not hold"),
        ({"above": {"high": [5]}}, "holds"),
        ({"above": {5.5: ["low"]}}, "holds"),
        ({"above": {5.5: ["high"]}}, "does not hold"),
    ],
)
def test_claim_verdict_follows_significance(claim, verdict):
    returns = {"high": [9, 10, 11], "near": [8, 10, 11], "low": [1, 1.1, 1.2]}
    scores = {
        variant: [{"team_return_mean": r} for r in values] for variant, values in returns.items()
    }
    assert evaluate_claim(CLAIM | claim, scores)["verdict"] == verdict
    assert evaluate_claim(CLAIM | {"above": {"high": ["untrained"]}}, scores) is None


@pytest.mark.parametrize(
    ("baselines", "seeds_needed", "note"),
    [
        (["d=1", "d=0.5", "d=9"], 64, "About 64 seeds would settle it."),
        (["d=0.5", "d=-0.5", "d=-1"], 17, "About 17 seeds would settle it."),
        (["d=1", "d=0"], None, "1,000 seeds would not settle it."),
        (["d=9"], None, ""),
    ],
)
def test_open_claim_reports_the_seeds_that_settle_it(baselines, seeds_needed, note):
    scores = {
        f"d={effect}": [{"team_return_mean": value - effect} for value in (-1, 0, 1)]
        for effect in (-1, -0.5, 0, 0.5, 1, 9)
    }
    result = evaluate_claim(CLAIM | {"above": {"d=0": baselines}}, scores)
    assert (result["seeds_needed"], result["note"]) == (seeds_needed, note)


@pytest.mark.parametrize(("device", "expected_trials"), [("cpu", [[9], [10]]), ("cuda", [[9, 10]])])
def test_seeds_on_a_gpu_form_one_trial(tmp_path, monkeypatch, device, expected_trials):
    def run_trials(plan, _name, space, _on_progress, **_options):
        for trial in space["run"]["grid_search"]:
            seeds = [run["seed"] for run in plan.get_run_settings({"run": trial}, "").values()]
            trials.append(seeds)
            yield {"point": {"run": trial}, "scores": seeds, "evaluations": [-s for s in seeds]}

    trials = []
    monkeypatch.setattr(comparison, "run_tune_experiment", run_trials)
    plan = comparison.Comparison(tmp_path, "", {"a": {"device": device}}, [9, 10], {})
    results = plan.train_variants("tune", print)["a"]
    assert trials == expected_trials
    assert [(r["score"], r["evaluations"]) for r in results] == [(9, [-9]), (10, [-10])]


def test_only_selects_tasks_and_variants_by_pattern():
    study = Study("benchmarks", task_names=["spread", "lbf-15x15-4p-*/qmix"])
    assert list(study.variants) == [
        *("lbf-15x15-4p-3f/qmix", "lbf-15x15-4p-5f/qmix"),
        *("spread/mappo", "spread/qmix", "spread/pqn-vdn"),
    ]
    with pytest.raises(UserError, match="Did you mean 'spread/qmix'"):
        Study("benchmarks", task_names=["spread/qmx"])


def test_overrides_replace_the_settings_of_tasks_and_variants():
    overrides = {"recipe": None, "epsilon": 0.5, "budget_steps": 1000, "device": "cpu"}
    study = Study(
        "credit-assignment", fraction=0.5, task_names=["two-step/vdn"], overrides=overrides
    )
    config = build_config(study.variants["two-step/vdn"])
    assert (config.recipe, config.epsilon, config.budget_steps) == (None, 0.5, 500)
    expected = "Every run has recipe=null epsilon=0.5 budget_steps=1000 in place of"
    assert study.list_caveats()[0].startswith(expected)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("seed=3", "KEY=VALUE cannot set seed"),
        ("env.N=4", "KEY=VALUE cannot set env_config"),
        ("spread", "Expected KEY=VALUE"),
        ("lrr=0.1", "Did you mean 'lr'"),
        ("lr=-1", "matrix-game/vdn: "),
        ("tau=0.5", "matrix-game/vdac: "),
    ],
)
def test_invalid_override_fails_before_training(run, tmp_path, argument, message):
    assert message in run(f"reproduce credit-assignment {argument} --out a")[2]
    assert not (tmp_path / "a").exists()


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
@pytest.mark.extended
def test_benchmarks_are_scored_on_the_original_package(run, tmp_path, monkeypatch):
    studies = load_studies()
    task = studies["benchmarks"]["tasks"]["lbf-8x8-2p-2f-coop"]
    task["final_settings"]["env.max_cycles"] = 3
    monkeypatch.setattr("rllib_graphmarl.tuning.studies.load_studies", lambda: studies)
    code, output, error = run("reproduce benchmarks --quick --only lbf-8*/mappo --seeds 1 --out a")
    assert code == 0, error
    (score,) = json.loads((tmp_path / "a/claims.json").read_text())["scores"]
    assert (score["steps"], score["published"]) == (2000, [1, 20_000_000])
    assert "20,000,000" in output
    stored = json.loads(next(tmp_path.glob("a/*/mappo/seed-1/evaluation.json")).read_text())
    assert stored["score"]["episode_len_mean"] == 3


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
@pytest.mark.extended
def test_quick_study_writes_a_report(run, tmp_path):
    code, output, error = run(
        "reproduce credit-assignment --quick --only two-step --seeds 1 --out a"
    )
    assert code == 0, error
    record, page = (
        (tmp_path / "a/claims.json").read_text(),
        (tmp_path / "a/report.html").read_text(),
    )
    (claim,) = json.loads(record)["claims"]
    assert (claim["verdict"], claim["claim"] in output) == (
        "cannot be told apart",
        True,
    )  # One seed.
    assert page.count("<td>one seed</td>") == 5
    assert ">qtran</text>" in (tmp_path / "a/figures/training-return.svg").read_text()
    for caveat in ("verdicts mean little", "With one seed", "4 of the 5 claims"):
        assert all(caveat in text for text in (output, record, page))
    assert "differs in study, seeds, arms" in run("reproduce event-q --out a")[2]
    assert "not both" in run("reproduce event-q --quick --share 0.5")[2]
    assert "Did you mean 'event-q'" in run("reproduce eventq")[2]


def test_study_file_expands_to_every_combination(tmp_path):
    page = (Path(__file__).parents[2] / "docs/studies.md").read_text()
    (file := tmp_path / "Paper.yaml").write_text(re.search("(?s)```yaml(.*?)```", page)[1])
    variants, labels = Study(str(file)).variants, ("vdn", "qmix", "qmix,lr=0.01", "Ours")
    assert list(variants) == [f"{env}/{x}" for env in ("two-step", "spread,N=4") for x in labels]
    config = build_config(variants["spread,N=4/qmix,lr=0.01"])
    assert (config.lr, config.env_config, config.budget_steps) == (0.01, {"N": 4}, 500_000)
    assert variants["two-step/Ours"]["budget_steps"] == 20_000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 3}, "Did you mean 'seeds'"),
        ({"algorithms": []}, "for algorithms"),
        ({"algorithms": ["vdn", "vdn"]}, "Two entries are named 'vdn'"),
        ({"algorithms": [{"lr": 0.1}]}, "needs `algorithm: NAME`"),
        ({"algorithms": [{"algorithm": "vdn", "name": "../a"}]}, "cannot name a directory"),
        ({"algorithms": ["qmux"]}, "spread/qmux: Unknown algorithm"),
        ({"settings": {}}, "spread/vdn has no budget"),
        ({"environments": [{"env": "spread", "env.continuous_actions": True}]}, "/vdn: "),
    ],
)
def test_invalid_study_file_fails_before_training(run, tmp_path, changes, message):
    content = {"algorithms": ["vdn"], "environments": ["spread"], "settings": {"budget_steps": 9}}
    (tmp_path / "study.yaml").write_text(json.dumps(content | changes))
    assert message in run("reproduce study.yaml --out a")[2]
    assert not (tmp_path / "a").exists()
