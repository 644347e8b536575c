"""Compare semdec's answers per second, with 5 beams and the encoder included, with T5 in transformers and CTranslate2.

    pip install ctranslate2
    python -m benchmarks.answering RUN PROBLEMS.txt --model google-t5/t5-small --prefix "translate English to German: "

All contenders sort the problems by length and use batches of 32. Loading is not timed.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import semdec
from benchmarks.measure import DEVICE, clock, hardware, median_and_range, run_interleaved
from benchmarks.rivals import BATCH, Baseline
from semdec.inputs.line_files import read_each_line

BEAMS, MAX_TOKENS = 5, 100


def load_semdec(args):
    model = semdec.load(args.run)
    return lambda problems: [a.solution for a in model.generate(problems, beams=BEAMS, max_new_tokens=MAX_TOKENS)]


def load_transformers(args):
    rival = Baseline(args.model, args.prefix, lora=False)
    return lambda problems: rival.answers(problems, BEAMS, MAX_TOKENS)


def load_ctranslate2(args, precision):
    import ctranslate2
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    threads = torch.get_num_threads()
    translator = ctranslate2.Translator(args.converted, DEVICE.type, compute_type=precision, intra_threads=threads)

    def generate(problems):
        ids = tokenizer([args.prefix + problem for problem in problems])["input_ids"]
        sources = list(map(tokenizer.convert_ids_to_tokens, ids))
        translations = translator.translate_batch(
            sources, max_batch_size=BATCH, beam_size=BEAMS, max_decoding_length=MAX_TOKENS
        )
        return [tokenizer.convert_tokens_to_string(translation.hypotheses[0]) for translation in translations]

    return generate


def run(load, args, *load_args):
    """Return a contender's answers per second, and their mean length in words, which should be similar for all.

    `load` returns a function from a list of problems to their answers.
    """
    generate = load(args, *load_args)
    problems = [row.text.problem for row in read_each_line(args.problems)][: args.count]
    generate(problems[:4])  # Warm up.
    started = clock()
    answers = generate(problems)
    return len(problems) / (clock() - started), np.mean([len(answer.split()) for answer in answers])


def main():
    from ctranslate2.converters import TransformersConverter

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("problems", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prefix", default="")
    parser.add_argument("--count", type=int, default=256)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.converted = TransformersConverter(args.model).convert(f"{folder}/model")
        contenders = {"semdec": (run, load_semdec, args), "transformers": (run, load_transformers, args)}
        contenders |= {f"CTranslate2, {kind}": (run, load_ctranslate2, args, kind) for kind in ("float32", "int8")}
        results = {name: np.transpose(rounds) for name, rounds in run_interleaved(contenders).items()}
    print(hardware())
    for name, (rates, words) in results.items():
        lead = median_and_range(results["semdec"][0] / rates, ".2f")
        print(f"{name}: {median_and_range(rates, '.1f')} answers/s of {words[0]:.1f} words; semdec's lead is {lead}")


if __name__ == "__main__":
    main()
