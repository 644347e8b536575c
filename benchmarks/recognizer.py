"""Transcribe a folder of recordings with a pretrained speech recognizer, and score it as `semdec eval` would.

python -m benchmarks.recognizer FOLDER MODEL...
"""

import sys

from transformers import pipeline

from semdec.inputs.columns import Columns
from semdec.inputs.data_sources import InputFinder
from semdec.reports.text_metrics import TEXT_METRICS, CorpusScore

if __name__ == "__main__":
    rows = [row for data_input in InputFinder(Columns()).find(sys.argv[1]) for row in data_input.read(Columns())]
    for model in sys.argv[2:]:
        recognize = pipeline("automatic-speech-recognition", model, device="cpu")
        options = {"generate_kwargs": {"language": "en", "num_beams": 1}} if "whisper" in recognize.type else {}
        rate = recognize.feature_extractor.sampling_rate
        answers = [recognize(row.media.decode(rate), **options)["text"].strip() for row in rows]
        for name in ("wer", "wer_normalized", "cer"):
            score = CorpusScore.compute(name, answers, [[row.text.solution] for row in rows])
            print(f"{model}  {TEXT_METRICS[name].label} {score.interval(score.counts):.1%}")
