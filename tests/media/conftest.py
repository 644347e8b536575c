import pytest

from tests.media import made_up
from tests.support import MODERN, train

LEARNED = MODERN | {"train.steps": 40, "train.lr": 0.02, "train.batch_size": 6}


@pytest.fixture(scope="session")
def built(tmp_path_factory, encoder):
    return made_up.Builder(tmp_path_factory.mktemp("models"), encoder)


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    return made_up.write_recordings(tmp_path_factory.mktemp("recordings"))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    return made_up.write_pictures(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="session")
def listener(tmp_path_factory, built, recordings):
    """A run that has learned the pitches, with one speaker held out. Its shards lie beside it."""
    folder, flags = tmp_path_factory.mktemp("listener"), ("--columns.group=speaker", "--columns.keep=id+transcription")
    shards = built(recordings, folder / "shards", "whisper", "--columns.solution=transcription", *flags)
    return train(shards, folder / "run", LEARNED, {"model.layers": "all"})


@pytest.fixture(scope="session")
def viewer(tmp_path_factory, built, pictures):
    folder = tmp_path_factory.mktemp("viewer")
    return train(built(pictures, folder / "shards", "vit", "--val_fraction=0.2"), folder / "run", LEARNED)
