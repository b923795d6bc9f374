import pytest

from rllib_graphmarl import UserError
from rllib_graphmarl.experiment.settings import parse_overrides, read_settings, write_settings

TEXT = "algorithm: qmix\nlr: 1e-3 # größer\nenv_config:\n  name: Zürich\n"
SETTINGS = {"algorithm": "qmix", "lr": 0.001, "env_config": {"name": "Zürich"}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_read_settings_accepts_any_encoding_and_newline(tmp_path, encoding, newline):
    (tmp_path / "a b.yaml").write_text(TEXT, encoding=encoding, newline=newline)
    assert read_settings(tmp_path / "a b.yaml") == SETTINGS


def test_strings_survive_a_write_and_read(tmp_path):
    settings = {"env_config": {"a": "${oc.env:HOME}", "b": "1e3", "c": "no", "d": "???"}}
    write_settings(tmp_path, "c.yaml", settings)
    assert read_settings(tmp_path / "c.yaml") == settings


ALIAS_BOMB = "a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\ngamma: [1\n", "line 2"),
        ("lr: 1\nlr: 2\n", "duplicate key lr"),
        ("lr: 1\nseed: 042\n", "line 2: YAML reads 042 as octal"),
        ("lr: 1\nlimit: 1:30\n", "line 2: YAML reads 1:30 as a base-60"),
        ("space:\n  lr: [0,001, 0,01]\n", "line 2: 0,001 is ambiguous"),
        ("lr: [0,001]\n", "0,001 is ambiguous"),
        ("gamma: [0,9, 0,99]\n", "0,9 is ambiguous"),
        ("lr: {low: 0,5, high: 1}\n", "0,5 is ambiguous"),
        ("steps: [1,000,2,000]\n", "1,000 is ambiguous"),
        ("- 1\n", "key: value"),
        ("format: 4\n", "newer"),
        pytest.param(ALIAS_BOMB, "limit", id="alias bomb"),
        pytest.param("#" * 2_000_000, "limit", id="huge"),
    ],
)
def test_read_settings_rejects_an_invalid_file(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_settings(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[64,64]", [64, 64]),
        ("[[0,1], [0.3,0.02]]", [[0, 1], [0.3, 0.02]]),
        ("'1:30'", "1:30"),
        ("07:30", "07:30"),
        ("localhost:59", "localhost:59"),
    ],
)
def test_override_with_unambiguous_commas_or_colons_is_accepted(text, expected):
    assert parse_overrides([f"value={text}"]) == {"value": expected}


def test_override_in_base_60_is_rejected():
    with pytest.raises(UserError, match="budget_seconds: YAML reads 1:30"):
        parse_overrides(["budget_seconds=1:30"])


def test_overrides_are_parsed_as_yaml():
    arguments = ["lr=1e-3", "env.N=5", "env.flag=True", "fcnet_hiddens=[8,8]", "mixer=None"]
    expected = {"lr": 0.001, "fcnet_hiddens": [8, 8], "mixer": None}
    assert parse_overrides(arguments) == expected | {"env_config": {"N": 5, "flag": True}}


def test_read_settings_expands_dotted_keys(tmp_path):
    (tmp_path / "c.yaml").write_text("env: spread\nenv.N: 4\n")
    assert read_settings(tmp_path / "c.yaml") == {"env": "spread", "env_config": {"N": 4}}


def test_config_of_format_1_keeps_the_defaults_of_its_release(tmp_path):
    (tmp_path / "c.yaml").write_text("algorithm: mappo\nformat: '1'\n")
    expected = {"encoder": "mlp", "group_by": "role", "individual_rewards": True}
    spaces = {"max_joint_actions": 30_000, "max_one_hot_size": None, "encode_state_images": False}
    assert read_settings(tmp_path / "c.yaml") == expected | spaces | {"algorithm": "mappo"}
