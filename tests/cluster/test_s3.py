"""Building to an object store, and training from it."""

import json
import time
from collections import Counter
from unittest.mock import patch

import fsspec
import pytest

from semdec.shards import storage
from semdec.shards.manifest import Manifest
from semdec.shards.s3 import S3_OPTIONS, read_signed
from tests.batches.test_scale import hold_no_index
from tests.cluster.proxy import proxy
from tests.cluster.s3 import S3Server
from tests.ranks import free_port, logged_steps, train_on, training, wait_until
from tests.support import AS_SHARDS, build, curve, prep, refusal, semdec, snapshot, train

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        fsspec.filesystem("s3").mkdir("bucket")
        yield server


@pytest.fixture(scope="module")
def stored(server, source, encoder):
    build(source, "s3://bucket/my shards", encoder, *AS_SHARDS, "--workers=2", "--worker=1")
    return build(source, "s3://bucket/my shards", encoder, *AS_SHARDS)


def test_a_resumed_build_to_s3_has_the_bytes_of_one_to_disk(stored, shards, tmp_path):
    prep("verify", stored)
    fsspec.filesystem("s3").get(f"{stored}/", str(tmp_path), recursive=True)
    assert snapshot(tmp_path) == snapshot(shards)


def test_training_from_s3_gives_the_losses_of_training_from_disk(stored, run, tmp_path, capsys):
    assert curve(train(stored, tmp_path)) == curve(run)
    capsys.readouterr()
    semdec("eval", tmp_path, "--json")
    assert json.loads(capsys.readouterr().out)["nll"] == pytest.approx(curve(run)[-1]["val_nll"])


def test_training_survives_an_outage(server, stored, shards, tmp_path):
    settings = {"train.steps": 40}
    with training(2, stored, tmp_path / "s3", settings) as job:
        wait_until(lambda: logged_steps(tmp_path / "s3") >= 3)
        server.stop()
        time.sleep(25)  # longer than the client's own retries
        assert logged_steps(tmp_path / "s3") < 40
        server.start()
        codes, logs = job.finish()
    assert codes == [0, 0], logs
    assert "warning: cannot reach" in logs[0]
    assert curve(tmp_path / "s3") == curve(train_on(2, shards, tmp_path / "disk", settings))


def test_training_by_records_of_the_index_survives_throttling_and_dropped_connections(
    server, stored, run, tmp_path, monkeypatch
):
    with proxy(server.port, latency=0.01, faults=0.1) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with training(1, stored, tmp_path, prepare=hold_no_index) as job:
            codes, logs = job.finish()
    assert codes == [0], logs
    assert curve(tmp_path) == curve(run)


def test_signed_reads_give_the_bytes_themselves_and_leave_what_fails(stored, shards):
    name, s3 = "train/000000.tar", fsspec.filesystem("s3", **S3_OPTIONS)
    ranges = [(f"{stored}/{name}", 5, 700), (f"{stored}/none", 0, 9), (f"{stored}/{name}", 5, 10**9)]
    assert read_signed(s3, ranges) == [(shards / name).read_bytes()[5:705], None, None]


def test_signing_is_given_up_with_one_warning_where_it_never_works(stored, shards, monkeypatch, warnings):
    monkeypatch.setattr(storage, "_signing_failures", Counter())
    with patch("semdec.shards.s3._presign", side_effect=OSError) as sign:
        found = {storage.Location(stored).read_ranges([("train/000000.tar", 5, 70)])[0] for _ in range(20)}
    assert found == {(shards / "train/000000.tar").read_bytes()[5:75]}
    assert (sign.call_count, ["AWS_DEFAULT_REGION" in line for line in warnings]) == (8, [True])


def test_damage_is_named_and_overwriting_mends_it(server, source, encoder, shards, tmp_path, capsys):
    url, s3 = build(source, "s3://bucket/damaged", encoder, *AS_SHARDS), fsspec.filesystem("s3")
    tar = f"{url}/train/000001.tar"
    s3.pipe_file(tar, bytes(len(s3.cat_file(tar))))
    assert f"{tar} is damaged" in refusal(capsys, train, url, tmp_path / "run")
    s3.rm_file(tar)
    assert f"{tar} is missing" in refusal(capsys, prep, "verify", url)

    prep("verify", build(source, url, encoder, "--val_fraction=0.25", "--overwrite"))
    assert Manifest.read(url).fingerprint == Manifest.read(shards).fingerprint
    assert len(s3.ls(f"{url}/train", refresh=True)) == 2


@pytest.mark.parametrize("fault", ["AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"])
def test_a_wrong_key_or_address_gets_a_short_error(stored, tmp_path, monkeypatch, fault):
    monkeypatch.setenv(fault, f"http://127.0.0.1:{free_port()}")
    with training(1, stored, tmp_path) as job:
        codes, (log,) = job.finish()
    assert codes == [1]
    assert log.startswith("error: ")
    assert stored in log
