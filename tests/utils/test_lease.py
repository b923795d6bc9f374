"""Two writers at one URI. `fsspec+file://` takes the same code path as `s3://`."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from math import inf

import pytest
from helpers import format_overrides, make_quick_settings

from rllib_graphmarl.experiment import run_directory
from rllib_graphmarl.experiment.run_directory import lock_directory
from rllib_graphmarl.experiment.training_run import TrainingRun
from rllib_graphmarl.utils import lease
from rllib_graphmarl.utils.errors import StorageError, UserError
from rllib_graphmarl.utils.filesystem import RemotePath, list_files
from rllib_graphmarl.utils.lease import LEASE, Lease, LeaseLostError

SETTINGS = make_quick_settings("vdn", "two-step", budget_steps=64)


@pytest.fixture
def uri(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_INTERVAL_S", 0.05)
    monkeypatch.setattr(lease, "POLL_INTERVAL_S", 0.01)
    monkeypatch.setattr(run_directory, "RETRY_INTERVAL_S", 0)
    (tmp_path / "a").mkdir()
    return RemotePath(f"fsspec+file://{tmp_path}/a")


def format_record(expiry_time):
    return json.dumps({"owner": "another process", "expiry_time": expiry_time})


def test_second_writer_is_refused_until_the_first_ends(run, uri):
    train = f"train {' '.join(format_overrides(SETTINGS))} --out {uri}"
    with lock_directory(uri):
        assert f"Another process is training in {uri}" in run(train)[2]
    assert run(train)[0] == 0
    with lock_directory(uri) as owner:
        assert f"Another process is training in {uri}" in run(f"resume {uri} --steps 128")[2]
        owner.check_ownership()
    assert LEASE not in list_files(uri)


def test_lease_waits_for_a_release_within_its_timeout(uri):
    first = Lease(uri)
    with pytest.raises(UserError, match="Another process"):
        Lease(uri, timeout_s=0.2)
    with ThreadPoolExecutor() as executor:
        second = executor.submit(Lease, uri, timeout_s=600)
        first.release()
    second.result().check_ownership()
    second.result().release()


@pytest.mark.parametrize(
    ("content", "duration_s"),
    [(format_record(0), inf), (format_record(time.time() + 1e6), 0.1), ('{"own', 0.1)],
    ids=["expired", "clock ahead", "incomplete"],
)
def test_lease_of_a_dead_process_is_taken_over(uri, tmp_path, monkeypatch, content, duration_s):
    monkeypatch.setattr(lease, "DURATION_S", duration_s)
    (tmp_path / "a" / LEASE).write_text(content)
    with lock_directory(uri) as owner:
        owner.check_ownership()


def test_writer_that_lost_its_lease_writes_nothing(uri, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_INTERVAL_S", 600)  # As if the process were suspended.
    training = TrainingRun.start(SETTINGS, uri)
    (tmp_path / "a" / LEASE).write_text(format_record(inf))
    with pytest.raises(LeaseLostError, match="has taken over"):
        training.train(lambda: False)
    training.close()
    assert list_files(uri) == [LEASE, "config.yaml"]
    assert (tmp_path / "a" / LEASE).read_text() == format_record(inf)


@pytest.mark.parametrize(("timeout_s", "expected_status"), [(600, 0), (0, 2)])
def test_failed_upload_is_retried_until_a_timeout(
    run, uri, monkeypatch, timeout_s, expected_status
):
    upload, errors = RemotePath.upload, [StorageError("The storage is unreachable.")] * 2

    def upload_after_errors(self, directory):
        if errors and (directory / "checkpoints").exists():
            raise errors.pop()
        upload(self, directory)

    monkeypatch.setattr(RemotePath, "upload", upload_after_errors)
    monkeypatch.setattr(run_directory, "STORAGE_TIMEOUT_S", timeout_s)
    assert run(f"train {' '.join(format_overrides(SETTINGS))} --out {uri}")[0] == expected_status
    assert bool(run_directory.list_checkpoints(uri)) == (expected_status == 0)
