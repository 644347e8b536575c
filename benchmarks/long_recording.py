"""Join some speakers' clips into one recording, and compare its transcript and its word times with the clips'.

python -m benchmarks.long_recording RUN FOLDER joined.wav --speakers 10
"""

import argparse
import time

import numpy as np
import soundfile
from rapidfuzz.distance import Levenshtein
from scipy.stats import mannwhitneyu

import semdec
from semdec.batches.order import random_sample
from semdec.inputs.columns import Columns
from semdec.inputs.data_sources import InputFinder

RATE = 16000


def read_speakers(folder, count):
    """Return the rows of a fixed random choice of speakers, in the corpus's order."""
    columns = Columns(group="speaker")
    rows = [row for data_input in InputFinder(columns).find(folder) for row in data_input.read(columns)]
    speakers = sorted({row.group for row in rows})
    chosen = {speakers[index] for index in random_sample(len(speakers), count)}
    return [row for row in rows if row.group in chosen]


def right_words(reference, words):
    """Return the index in the reference of each word that is right, by the word's own index."""
    blocks = Levenshtein.opcodes(reference, [word.text for word in words]).as_matching_blocks()
    return {block.b + offset: block.a + offset for block in blocks for offset in range(block.size)}


def area_under_curve(words, is_right):
    probabilities, is_right = np.array([word.probability for word in words]), np.array(is_right)
    pairs_in_order = mannwhitneyu(probabilities[is_right], probabilities[~is_right]).statistic
    return pairs_in_order / is_right.sum() / (~is_right).sum()


def main(run, rows, path):
    clips, references = [row.media.decode(RATE) for row in rows], [row.text.solution.split() for row in rows]
    soundfile.write(path, np.concatenate(clips), RATE)
    boundaries = np.cumsum([0, *map(len, clips)]) / RATE
    reference = [word for words in references for word in words]
    clip_of_word = np.arange(len(rows)).repeat(list(map(len, references)))
    model = semdec.load(run)

    answers = model.generate([(clip, RATE) for clip in clips])
    edits = sum(map(Levenshtein.distance, references, (answer.solution.split() for answer in answers)))
    print(f"{len(clips)} clips, {boundaries[-1] / 60:.1f} minutes: WER {edits / len(reference):.1%}")

    start = time.perf_counter()
    words = model.generate(path)[0].words
    seconds = time.perf_counter() - start
    edits = Levenshtein.distance(reference, [word.text for word in words])
    print(f"As one recording, in {seconds:.0f} s: WER {edits / len(reference):.1%}")
    right = right_words(reference, words)
    is_inside = [
        boundaries[clip_of_word[at]] <= words[index].start and words[index].end <= boundaries[clip_of_word[at] + 1]
        for index, at in right.items()
    ]
    print(f"Of the right words, {np.mean(is_inside):.1%} lie inside their own clip")
    is_right = [index in right for index in range(len(words))]
    print(f"A word's probability against whether it is right: AUC {area_under_curve(words, is_right):.3f}")
    mean_probability = np.mean([word.probability for word in words])
    print(f"The mean probability is {mean_probability:.1%}, and {np.mean(is_right):.1%} are right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("folder")
    parser.add_argument("out", help="The WAV file to write.")
    parser.add_argument("--speakers", type=int, default=10)
    args = parser.parse_args()
    main(args.run, read_speakers(args.folder, args.speakers), args.out)
