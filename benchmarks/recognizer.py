"""Transcribe a folder of recordings with semdec and with pretrained recognizers, and compare their errors and speed.

    pip install faster-whisper   # only for --faster_whisper
    python -m benchmarks.recognizer FOLDER openai/whisper-tiny --run runs/speech --faster_whisper openai/whisper-tiny

Each contender gets the same decoded clips in batches of 32, and its encoder is timed with it. Loading is not timed. The
pretrained recognizers decode greedily, which is their fastest way.
"""

import argparse
import tempfile
import time
from functools import partial

import numpy as np
import torch

import semdec
from semdec.batches.order import random_sample
from semdec.inputs.columns import Columns
from semdec.inputs.data_sources import InputFinder
from semdec.metrics.text_metrics import TEXT_METRICS, CorpusScore

RATE, BATCH, MAX_TOKENS = 16000, 32, 200


def read_clips(folder, limit=None):
    """Return the waveforms and the texts of a folder, or of a fixed random sample of it, shortest first."""
    rows = [row for data_input in InputFinder(Columns()).find(folder) for row in data_input.read(Columns())]
    if limit and limit < len(rows):
        rows = [rows[index] for index in random_sample(len(rows), limit)]
    rows.sort(key=lambda row: row.media.seconds)
    return [row.media.decode(RATE) for row in rows], [row.text.solution for row in rows]


def report(name, transcribe, clips, texts):
    transcribe(clips[:1])
    start = time.perf_counter()
    answers = [text.strip() for at in range(0, len(clips), BATCH) for text in transcribe(clips[at : at + BATCH])]
    speed = sum(map(len, clips)) / RATE / (time.perf_counter() - start)
    print(f"{name}: {speed:.1f} seconds of speech per second")
    for metric in ("wer", "wer_normalized", "cer", "cer_normalized"):
        score = CorpusScore.compute(metric, answers, [[text] for text in texts])
        print(f"  {TEXT_METRICS[metric].label} {score.interval(score.counts):.1%}", flush=True)


def load_semdec(run, lm=None):
    model = semdec.load(run)
    return lambda clips: [answer.solution for answer in model.generate([(clip, RATE) for clip in clips], lm=lm)]


def load_transformers(name, language):
    from transformers import pipeline

    recognize = pipeline("automatic-speech-recognition", name, device="cpu")
    if "whisper" not in recognize.type:
        return lambda clips: [recognize(clip)["text"] for clip in clips]
    options = {"language": language, "num_beams": 1, "max_new_tokens": MAX_TOKENS}
    return lambda clips: [result["text"] for result in recognize(clips, batch_size=BATCH, generate_kwargs=options)]


def load_faster_whisper(name, language, precision):
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(name, copy_files=["tokenizer.json"]).convert(folder, force=True)
        model = WhisperModel(folder, "cpu", compute_type=precision, cpu_threads=torch.get_num_threads())

    def transcribe(clips):
        """It batches only the stretches of one recording, so the clips are laid 30 seconds apart in one."""
        recording = np.concatenate([np.pad(clip, (0, 30 * RATE - len(clip))) for clip in clips])
        stretches = [{"start": 30 * index, "end": 30 * index + 30} for index in range(len(clips))]
        segments, _ = BatchedInferencePipeline(model).transcribe(
            recording, language, beam_size=1, clip_timestamps=stretches, batch_size=BATCH, max_new_tokens=MAX_TOKENS
        )
        texts = [""] * len(clips)
        for segment in segments:
            texts[round(segment.start) // 30] += segment.text
        return texts

    return transcribe


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("models", nargs="*", help="Recognizers to run in transformers.")
    parser.add_argument("--run", help="A semdec model.")
    parser.add_argument("--lm", help="Also run the semdec model with this language model.")
    parser.add_argument("--faster_whisper", help="A Whisper model to run in faster-whisper, in fp32 and in int8.")
    parser.add_argument("--language", default="en")
    parser.add_argument("--clips", type=int, help="Use a random sample of this many clips.")
    args = parser.parse_args()

    contenders = {name: partial(load_transformers, name, args.language) for name in args.models}
    if args.run:
        contenders["semdec"] = partial(load_semdec, args.run)
    if args.lm:
        contenders["semdec with --lm"] = partial(load_semdec, args.run, args.lm)
    for precision in ("float32", "int8") if args.faster_whisper else ():
        load = partial(load_faster_whisper, args.faster_whisper, args.language, precision)
        contenders[f"faster-whisper in {precision}"] = load
    test_set = read_clips(args.folder, args.clips)
    for name, load in contenders.items():
        report(name, load(), *test_set)
