import pytest

import semdec
from tests.ctc import made_up
from tests.media.made_up import Builder
from tests.support import train


@pytest.fixture(scope="session")
def frame_shards(tmp_path_factory, encoder):
    texts = made_up.sentences(80)
    all_frames = [made_up.frames_of(text, seed, silence=40 if seed % 4 == 0 else 1) for seed, text in enumerate(texts)]
    return made_up.build_frames(tmp_path_factory.mktemp("frames"), encoder, all_frames, texts)


@pytest.fixture(scope="session")
def speller(tmp_path_factory, frame_shards):
    """A run that has learned to spell from frames of the user's own."""
    return train(frame_shards, tmp_path_factory.mktemp("speller"), made_up.LEARNED, {"train.eval_every": 35})


@pytest.fixture(scope="session")
def melodies(tmp_path_factory):
    return made_up.write_melodies(tmp_path_factory.mktemp("melodies"))


@pytest.fixture(scope="session")
def musician(tmp_path_factory, encoder, melodies):
    """A run that has learned to name the notes of a recording, with six singers held out."""
    folder = tmp_path_factory.mktemp("musician")
    flags = "--columns.group=singer", "--val_fraction=0.3", "--layer=0"
    shards = Builder(folder, encoder)(melodies, folder / "shards", "whisper", *flags)
    return train(shards, folder / "run", made_up.LEARNED, {"train.ctc_weight": "auto", "train.steps": 150})


@pytest.fixture(scope="session")
def musician_model(musician):
    return semdec.load(musician, trust_remote_code=True)
