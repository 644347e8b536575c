"""Recordings and pictures to test with, and tiny random encoders of them."""

import csv
import json

import numpy as np
import soundfile
import torch
import transformers as T
from PIL import Image

from tests.support import prep

RATE = 16000
PITCHES = {"low": 300, "mid": 900, "high": 2700}
COLOURS = {"red": (220, 20, 20), "green": (20, 200, 20), "blue": (20, 20, 220)}
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
_WHISPER = {"d_model": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 16}
_WHISPER |= {"decoder_ffn_dim": 16, "encoder_layers": 2, "decoder_layers": 1, "max_source_positions": 100}
_PICTURES = {"image_size": 32, "patch_size": 8, **_SIZES}
_TROCR = {"vocab_size": 8, "d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 16}
_PIXELS = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
_MODELS = {
    "whisper": lambda: T.WhisperModel(T.WhisperConfig(**_WHISPER)),
    "wav2vec2": lambda: T.Wav2Vec2Model(T.Wav2Vec2Config(conv_dim=[8] * 7, num_conv_pos_embeddings=8, **_SIZES)),
    "ast": lambda: T.ASTModel(T.ASTConfig(max_length=100, num_mel_bins=32, **_SIZES)),
    "vit": lambda: T.ViTModel(T.ViTConfig(**_PICTURES)),
    "classifier": lambda: T.ViTForImageClassification(T.ViTConfig(**_PICTURES)),
    "clip": lambda: T.CLIPModel(T.CLIPConfig(text_config=_SIZES, vision_config=_PICTURES)),
    "resnet": lambda: T.ResNetModel(T.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
    "trocr": lambda: T.VisionEncoderDecoderModel(
        encoder=T.ViTModel(T.ViTConfig(**_PICTURES)), decoder=T.TrOCRForCausalLM(T.TrOCRConfig(**_TROCR))
    ),
    "dinov2": lambda: T.Dinov2Model(T.Dinov2Config(image_size=224, patch_size=14, mlp_ratio=1, **_SIZES)),
    "convnext": lambda: T.ConvNextModel(T.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])),
    "swin": lambda: T.SwinModel(
        T.SwinConfig(image_size=32, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4)
    ),
    "siglip2": lambda: T.Siglip2Model(T.Siglip2Config(text_config=_SIZES, vision_config=_SIZES)),
    "mae": lambda: T.ViTMAEModel(T.ViTMAEConfig(**_PICTURES)),
}
_IMAGE_PROCESSORS = {
    "clip": {"image_processor_type": "CLIPImageProcessor", "size": 32, "crop_size": 32},
    "dinov2": {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 256}, "crop_size": 224},
    "convnext": {"image_processor_type": "ConvNextImageProcessor", "size": 32, "crop_pct": 0.875},
    "siglip2": {"image_processor_type": "Siglip2ImageProcessor", "max_num_patches": 20},
}
_EXTRACTORS = {
    "whisper": lambda: T.WhisperFeatureExtractor(chunk_length=2),
    "wav2vec2": lambda: T.Wav2Vec2FeatureExtractor(),
    "ast": lambda: T.ASTFeatureExtractor(max_length=100, num_mel_bins=32),
}


def save_model(name, folder):
    torch.manual_seed(0)
    _MODELS[name]().save_pretrained(folder)
    if name in _EXTRACTORS:
        _EXTRACTORS[name]().save_pretrained(folder)
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(_IMAGE_PROCESSORS.get(name, _PIXELS)))
    return folder


def tone(pitch, seconds=0.5, rate=RATE):
    return (0.4 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def write_table(folder, rows, name="metadata.csv"):
    with (folder / name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder


def write_recordings(folder, count=24):
    """Each has a pitch for its text, a length of its own, and one of four speakers."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [("file_name", "transcription", "speaker", "id")]
    for number in range(count):
        text, pitch = list(PITCHES.items())[number % 3]
        soundfile.write(folder / f"{number}.wav", tone(pitch + number, 0.2 + 0.011 * (number % 50)), RATE)
        rows.append((f"{number}.wav", text, "ABCD"[number % 4], f"00{number}"))
    return write_table(folder, rows)


def picture(colour, seed=0):
    noise = np.random.RandomState(seed).randint(-20, 20, (24, 24, 3))
    return Image.fromarray((np.array(COLOURS[colour]) + noise).astype(np.uint8))


def write_pictures(folder, each=6):
    """In a folder for each label."""
    for colour in COLOURS:
        (folder / colour).mkdir(parents=True)
        for number in range(each):
            picture(colour, number).save(folder / colour / f"{number}.png")
    return folder


class Builder:
    """Builds with a tiny encoder of one of these kinds, and the tiny text encoder's vocabulary."""

    def __init__(self, folder, vocabulary):
        self._folder, self.vocabulary = folder, vocabulary

    def model(self, name):
        return folder if (folder := self._folder / name).exists() else save_model(name, folder)

    def flags(self, name):
        return "--encoder", self.model(name), "--vocabulary", self.vocabulary, "--trust_remote_code"

    def __call__(self, source, out, name, *more):
        prep("build", source, "--out", out, "--max_target_tokens=12", *self.flags(name), *more)
        return out
