from pathlib import Path

import pytest
import yaml
from helpers import build_algorithm

from rllib_graphmarl import UserError
from rllib_graphmarl.tuning.search_file import Range, Search
from rllib_graphmarl.tuning.trial import get_score

EXAMPLE_FILES = sorted((Path(__file__).parents[2] / "tuning").glob("*.yaml"))


def read_search(tmp_path, **search):
    settings = {"algorithm": "qmix", "env": "spread", "search": search}
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return Search.from_file(tmp_path / "s.yaml")


def test_win_rate_is_a_metric_of_an_environment_with_several_groups(tmp_path):
    search = {"space": {"lr": [0.1]}, "metric": "win_rate/adversary"}
    (tmp_path / "tag.yaml").write_text(
        yaml.safe_dump({"algorithm": "ippo", "env": "tag", "search": search})
    )
    metric = Search.from_file(tmp_path / "tag.yaml").options.metric
    with build_algorithm("ippo", "tag", quick=True) as algo:
        summary = algo.evaluate()["env_runners"]
    assert get_score(summary, metric) == summary["win_rate"]["adversary"]
    with pytest.raises(UserError, match="metric 'win_rate/adversary'"):
        read_search(tmp_path, **search)


@pytest.mark.parametrize(
    "file",
    [  # A search over several tasks builds SMAX and VMAS.
        pytest.param(file, id=file.stem, marks=[pytest.mark.extended] * ("defaults" in file.stem))
        for file in EXAMPLE_FILES
    ],
)
def test_example_search_files_are_valid(file):
    assert Search.from_file(file).num_trials > 1


def test_range_is_integer_only_if_its_option_is(tmp_path):
    bounds = {"low": 0, "high": 1}
    space = {"gamma": bounds, "env.local_ratio": bounds, "env.N": {"low": 2.0, "high": 3.0}}
    search = read_search(tmp_path, space=space)
    samples = {key: set(domain.sample(size=50)) for key, domain in search.get_param_space().items()}
    assert (len(samples["gamma"]), len(samples["env.local_ratio"]), samples["env.N"]) == (
        50,
        50,
        {2, 3},
    )
    assert search.clip_config({"gamma": 1.2, "env.local_ratio": 0.5, "env.N": 1}) == {
        "gamma": 1,
        "env.local_ratio": 0.5,
        "env.N": 2,
    }
    assert search.get_settings({"env.N": 2})["env_config"] == {"N": 2}
    assert search.space["gamma"] == Range(0, 1)


def test_grid_multiplies_lists_and_confirms_on_new_seeds(tmp_path):
    search = read_search(tmp_path, space={"lr": [0.1, 0.2], "fcnet_hiddens": [[8], [8, 8], [16]]})
    assert (search.num_trials, search.get_seeds()) == (6, (range(2), range(2, 5)))


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({}, "Bad value {} for space"),
        ({"space": {"gama": [1]}}, "Did you mean 'gamma'"),
        ({"space": {"gamma": [0.5, 2]}}, "Bad value 2 for gamma"),
        ({"space": {"env.n": [2]}}, "Did you mean 'N'"),
        ({"space": {"lr": 0.1}}, "list of values"),
        ({"space": {"lr": {"low": 0, "high": 1, "log": True}}}, "0 < low < high"),
        ({"space": {"lr": {"low": 0, "high": 1, "lg": True}}}, "Did you mean 'log'"),
        ({"space": {"seed": [1, 2]}}, "cannot vary seed"),
        ({"space": {"lr": [1]}, "metod": "grid"}, "Did you mean 'method'"),
        ({"space": {"lr": [1]}, "metric": "team_return"}, "Did you mean 'team_return_mean'"),
        ({"space": {"lr": [1]}, "samples": 10**9}, "the limit is 100,000"),
        ({"space": {"mixer_dim": [8]}, "scheduler": "pbt"}, "cannot vary mixer_dim"),
        ({"space": {"lr": [1, 2, 3]}, "scheduler": "pbt", "max_concurrent": 2}, "all 3 trials"),
    ],
)
def test_invalid_search_is_rejected_on_reading(tmp_path, search, message):
    with pytest.raises(UserError, match=message):
        read_search(tmp_path, **search)
