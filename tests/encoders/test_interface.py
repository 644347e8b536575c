"""A new encoder is one class and one entry in `ENCODERS`."""

import numpy as np
import torch

import semdec
from semdec.encoders.base import Encoder, EncoderSetup, FeatureRules, PreparedProblem
from semdec.encoders.kinds import ENCODERS
from semdec.frozen.backbone import FeatureBatch
from semdec.inputs.arguments import as_media_rows
from semdec.shards.manifest import FeatureSpec, MediaInfo
from tests.media.made_up import COLOURS, picture, write_pictures
from tests.oracle.step import read_split
from tests.support import MODERN, prep, train

STRIPES = 4


class StripeEncoder(Encoder):
    """Data B is the mean colour of each horizontal stripe of a picture. No pretrained model is involved."""

    feature_rules = FeatureRules(False, False, False, False, None)

    @classmethod
    def configure(cls, options, stats):
        colour = FeatureSpec.of(width=3, rms=0.5)
        return EncoderSetup(colour, colour, "mean", STRIPES, preprocessing=MediaInfo("image", {}))

    def to_rows(self, problems):
        return as_media_rows(problems, "image")

    def prepare(self, rows):
        return [PreparedProblem(row.media, row.media.digest, STRIPES, cache_key=row.media.digest) for row in rows]

    def encode(self, problems):
        pixels = torch.tensor(np.array([np.asarray(problem.content.decode()) for problem in problems])) / 255
        stripes = pixels.reshape(len(problems), STRIPES, -1, 3).mean(2)
        return FeatureBatch(stripes.mean(1), stripes.flatten(0, 1), np.full(len(problems), STRIPES))

    def estimate_b_length(self, stats, drops_overlong):
        return STRIPES

    def _load_backbone(self):
        return None


def test_a_new_encoder_class_builds_trains_and_answers(encoder, tmp_path, monkeypatch):
    monkeypatch.setitem(ENCODERS, "image", StripeEncoder)
    flags = "--vocabulary", encoder, "--trust_remote_code", "--max_target_tokens=12", "--val_fraction=0"
    prep("build", write_pictures(tmp_path / "pictures"), "--out", tmp_path / "shards", *flags)
    for sample in read_split(tmp_path / "shards", "train"):
        assert sample["b.npy"].shape == (STRIPES, 3)
        np.testing.assert_allclose(255 * sample["a.npy"], COLOURS[sample["text.json"]["solution"]], atol=3)

    run = train(tmp_path / "shards", tmp_path / "run", MODERN, {"train.steps": 40, "train.lr": 0.02})
    answers = semdec.load(run, trust_remote_code=True).generate([picture(colour, 99) for colour in COLOURS])
    assert [answer.solution for answer in answers] == list(COLOURS)
