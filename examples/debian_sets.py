"""Two small real data sets from Debian's packages, as folders that a build reads.

python examples/debian_sets.py prompts DIR   # asterisk-core-sounds-en and asterisk-core-sounds-en-wav
python examples/debian_sets.py stamps DIR    # tuxpaint-stamps-default

A third argument names the packages' /usr/share, if they were only unpacked. A fifth of the texts go to DIR/test.
"""

import csv
import gzip
import shutil
import sys
import wave
import zlib
from collections.abc import Iterator
from pathlib import Path

LONGEST = 30  # seconds, which is all that Whisper hears


def prompts(share: Path) -> Iterator[tuple[Path, str]]:
    """Without the tones and silences, whose texts are in brackets."""
    with gzip.open(share / "doc/asterisk-core-sounds-en/core-sounds-en.txt.gz", "rt") as lines:
        for name, _, text in (line.strip().partition(": ") for line in lines):
            file = share / f"asterisk/sounds/en_US_f_Allison/{name}.wav"
            if file.is_file() and not set(text) & set("([<"):
                with wave.open(str(file)) as sound:
                    if sound.getnframes() <= LONGEST * sound.getframerate():
                        yield file, text.strip()


def stamps(share: Path) -> Iterator[tuple[Path, str]]:
    """The English caption is the first line of the file beside each picture."""
    for file in sorted((share / "tuxpaint/stamps").rglob("*.png")):
        if (caption := file.with_suffix(".txt")).is_file():
            yield file, caption.read_text(encoding="utf-8").splitlines()[0].strip()


def write(pairs: Iterator[tuple[Path, str]], out: Path) -> None:
    tables = {split: [("file_name", "text")] for split in ("train", "test")}
    for number, (file, text) in enumerate(pairs):
        split = "train" if zlib.crc32(text.lower().strip(".").encode()) % 5 else "test"
        (out / split).mkdir(parents=True, exist_ok=True)
        tables[split].append((name := f"{number:03}-{file.name}", text))
        shutil.copyfile(file, out / split / name)
    for split, rows in tables.items():
        with (out / split / "metadata.csv").open("w", encoding="utf-8", newline="") as table:
            csv.writer(table).writerows(rows)
        print(f"{out / split} has {len(rows) - 1} rows.")


if __name__ == "__main__":
    name, out, *share = sys.argv[1:]
    write({"prompts": prompts, "stamps": stamps}[name](Path(*share or ["/usr/share"])), Path(out))
