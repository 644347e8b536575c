"""Tune all of Whisper's weights for some minutes, and score it as `benchmarks.recognizer` does.

    python -m benchmarks.whisper_tuning TRAIN_FOLDER TEST_FOLDER --minutes 7

The usual recipe pads each clip to 30 seconds. This one pads a batch of similar clips by a second, which gives short
clips several times as many steps. Texts in capitals are tuned on in Whisper's own case, and only the normalized scores
are then meaningful.
"""

import argparse
import random
import time
from contextlib import contextmanager

import torch
from torch import nn
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from benchmarks.recognizer import MAX_TOKENS, RATE, read_clips, report
from semdec.device.kernels import fast_kernels

BATCH, WARMUP_SHARE, SAMPLES_PER_FRAME = 8, 0.05, 320


class Whisper:
    def __init__(self, name, language):
        self.model = WhisperForConditionalGeneration.from_pretrained(name)
        self.processor = WhisperProcessor.from_pretrained(name)
        self.processor.tokenizer.set_prefix_tokens(language, "transcribe")
        self.language = language

    @contextmanager
    def features(self, clips):
        """Yield the clips' spectrograms, with the model's window shortened to fit them."""
        encoder, config = self.model.model.encoder, self.model.config
        positions = encoder.embed_positions
        frames = min((max(map(len, clips)) + RATE) // SAMPLES_PER_FRAME, positions.num_embeddings)
        encoder.embed_positions = nn.Embedding.from_pretrained(positions.weight[:frames])
        config.max_source_positions = frames
        options = {"sampling_rate": RATE, "max_length": frames * SAMPLES_PER_FRAME, "return_tensors": "pt"}
        with fast_kernels():
            yield self.processor.feature_extractor(clips, **options).input_features
        encoder.embed_positions, config.max_source_positions = positions, positions.num_embeddings

    def tune(self, clips, texts, minutes, lr):
        """Train with AdamW, at a rate that warms up and then falls to 0 when the time is up. Return the steps."""
        texts = [" " + (text.capitalize() if text.isupper() else text) for text in texts]
        optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        rng, starts, steps, start_time = random.Random(0), [], 0, time.monotonic()
        self.model.train()
        while (elapsed := (time.monotonic() - start_time) / (60 * minutes)) < 1:
            if not starts:  # the clips are sorted by length
                starts = list(range(rng.randrange(BATCH), len(clips), BATCH))
                rng.shuffle(starts)
            batch = slice(start := starts.pop(), start + BATCH)
            tokens = self.processor.tokenizer(texts[batch], padding=True, return_tensors="pt")
            labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:].contiguous()
            with self.features(clips[batch]) as features:
                self.model(features, labels=labels).loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1)
            optimizer.param_groups[0]["lr"] = lr * min(elapsed / WARMUP_SHARE, 1 - elapsed)
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
        self.model.eval()
        return steps

    @torch.no_grad()
    def transcribe(self, clips):
        with self.features(clips) as features:
            ids = self.model.generate(features, language=self.language, num_beams=1, max_new_tokens=MAX_TOKENS)
        return self.processor.batch_decode(ids, skip_special_tokens=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train_folder")
    parser.add_argument("test_folder")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="en")
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--clips", type=int, help="Score a random sample of this many clips.")
    args = parser.parse_args()

    torch.manual_seed(0)
    whisper = Whisper(args.model, args.language)
    steps = whisper.tune(*read_clips(args.train_folder), args.minutes, args.lr)
    name = f"{args.model} after {steps:,} steps of {BATCH}"
    report(name, whisper.transcribe, *read_clips(args.test_folder, args.clips))
