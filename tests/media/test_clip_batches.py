"""A clip's features depend on that clip alone, however it is padded and batched."""

import math
from unittest.mock import patch

import numpy as np
import pytest
import soundfile
import torch
import transformers as T
from transformers.models.wav2vec2 import modeling_wav2vec2

from semdec import load
from semdec.shards.manifest import Manifest
from tests.media import made_up
from tests.media.made_up import RATE, tone, write_table
from tests.oracle.step import read_split
from tests.support import refusal, train

SECONDS = 0.05, 0.3, 0.32, 0.34, 0.5, 0.51, 1.2, 2


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for number, seconds in enumerate(SECONDS):
        soundfile.write(folder / f"{number}.wav", tone(300 * (1 + number), seconds), RATE)
    return write_table(folder, [("file_name", "text"), *((f"{n}.wav", f"clip {n}") for n in range(len(SECONDS)))])


def spy_on(module_class):
    return patch.object(module_class, "forward", autospec=True, side_effect=module_class.forward)


@torch.no_grad()
def plain_whisper(folder, samples, window_seconds):
    """Return layers 1 and 2 of a clip's frames, from a model that is made for this window alone."""
    whole = T.AutoModel.from_pretrained(folder).encoder
    whole.config.max_source_positions = frames = round(50 * window_seconds)
    weights = whole.state_dict() | {"embed_positions.weight": whole.embed_positions.weight[:frames]}
    model = type(whole)(whole.config).eval()
    model.load_state_dict(weights)
    extract = T.AutoFeatureExtractor.from_pretrained(folder)
    mel = extract(samples, sampling_rate=RATE, max_length=320 * frames, return_tensors="pt").input_features
    output = model(mel, output_hidden_states=True)
    return torch.cat([output.hidden_states[1], output.last_hidden_state], 2)[0, : math.ceil(len(samples) / 320)]


@pytest.mark.parametrize(("flags", "windows"), [([], [1.5] * 5 + [2] * 3), (["--window=full"], [2] * 8)])
def test_whisper_pads_a_clip_by_a_second_within_its_window(built, clips, tmp_path, flags, windows):
    shards = built(clips, tmp_path / "shards", "whisper", "--val_fraction=0", *flags)
    files = [clips / f"{number}.wav" for number in range(len(SECONDS))]
    run = train(shards, tmp_path / "run", {"train.steps": 1, "model.layers": "all"})
    _, encoded = load(run, trust_remote_code=True).encode(files[::-1])
    for file, window, sample, b in zip(files, windows, read_split(shards, "train"), encoded[::-1], strict=True):
        expected = plain_whisper(built.model("whisper"), soundfile.read(file)[0], window)
        np.testing.assert_allclose(b, expected, atol=2e-5)
        np.testing.assert_allclose(sample["b.npy"], expected, atol=2e-3, rtol=2e-3)


def test_a_model_of_short_clips_hears_a_longer_one(listener):
    _, (b,) = load(listener, trust_remote_code=True).encode([(tone(300, 2), RATE)])
    assert len(b) == 100


_FRONT_END = {"conv_dim": [8] * 7, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_LIKE_WAV2VEC2 = {
    "wav2vec2": None,
    "stable": lambda: T.Wav2Vec2Model(
        T.Wav2Vec2Config(feat_extract_norm="layer", do_stable_layer_norm=True, **_FRONT_END)
    ),
    "hubert": lambda: T.HubertModel(T.HubertConfig(**_FRONT_END)),
    "data2vec": lambda: T.Data2VecAudioModel(T.Data2VecAudioConfig(**_FRONT_END)),  # whose padding leaks
}


@pytest.mark.parametrize("name", _LIKE_WAV2VEC2)
@torch.no_grad()
def test_padding_does_not_change_a_clips_features(built, clips, tmp_path, name):
    if _LIKE_WAV2VEC2[name]:
        with (
            patch.dict(made_up._MODELS, {name: _LIKE_WAV2VEC2[name]}),
            patch.dict(made_up._EXTRACTORS, {name: T.Wav2Vec2FeatureExtractor}),
        ):
            built.model(name)
    model, extract = T.AutoModel.from_pretrained(built.model(name)), T.Wav2Vec2FeatureExtractor()
    for sample in read_split(built(clips, tmp_path, name, "--val_fraction=0"), "train")[1:]:
        samples, _ = soundfile.read(clips / sample["text.json"]["file"])
        output = model(
            extract(samples, sampling_rate=RATE, return_tensors="pt").input_values, output_hidden_states=True
        )
        expected = torch.cat([output.hidden_states[1], output.last_hidden_state], 2)[0]
        np.testing.assert_allclose(sample["b.npy"], expected, atol=2e-3, rtol=2e-3)
        np.testing.assert_allclose(sample["a.npy"], output.last_hidden_state[0].mean(0), atol=2e-3, rtol=2e-3)


def test_wav2vec2_runs_clips_of_different_lengths_together(built, recordings, tmp_path):
    with spy_on(modeling_wav2vec2.Wav2Vec2Encoder) as forward:
        built(recordings, tmp_path, "wav2vec2")
    assert max(len(call.args[1]) for call in forward.call_args_list) >= 8


def test_a_build_stops_above_its_deepest_layer(built, recordings, tmp_path):
    with spy_on(modeling_wav2vec2.Wav2Vec2EncoderLayer) as forward:
        built(recordings, tmp_path, "wav2vec2", "--layer=0")
    assert len({id(call.args[0]) for call in forward.call_args_list if len(call.args[1]) >= 8}) == 1
    assert Manifest.read(tmp_path).encoder.pooled_layer == 0


@pytest.mark.parametrize(
    ("name", "flag", "cause"), [("wav2vec2", "--window=full", "as Whisper does"), ("whisper", "--grid=4", "no effect")]
)
def test_a_flag_for_another_kind_of_encoder_is_refused(built, clips, tmp_path, capsys, name, flag, cause):
    assert cause in refusal(capsys, built, clips, tmp_path, name, flag)
