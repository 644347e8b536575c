"""Make data sets of recordings and pictures from Debian's packages, as folders that a build can read.

python examples/media_sets.py prompts DIR        # needs asterisk-core-sounds-en and asterisk-core-sounds-en-wav
python examples/media_sets.py russian DIR        # needs festvox-ru
python examples/media_sets.py czech DIR          # needs fillets-ng-data and fillets-ng-data-cs. The texts are English
python examples/media_sets.py stamps DIR         # needs tuxpaint-stamps-default
python examples/media_sets.py voices DIR < TEXTS # needs flite and espeak-ng, whose voices read a line each in turn

For all but the last, a fifth of the texts go to DIR/test, and a third argument may name another /usr/share.
"""

import csv
import gzip
import random
import re
import shutil
import subprocess
import sys
import wave
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

MAX_SECONDS = 30  # This is the length of Whisper's input window.
VOICES = "kal16", "awb", "rms", "slt", "en-us", "en-gb+f3", "en-gb-scotland+m3"  # flite's, then espeak-ng's


def prompts(usr_share: Path) -> Iterator[tuple[Path, str]]:
    """Yield Asterisk's voice prompts with their transcripts. Skip tones and silences, whose texts are bracketed."""
    with gzip.open(usr_share / "doc/asterisk-core-sounds-en/core-sounds-en.txt.gz", "rt") as lines:
        for name, _, text in (line.strip().partition(": ") for line in lines):
            file = usr_share / f"asterisk/sounds/en_US_f_Allison/{name}.wav"
            if file.is_file() and not set(text) & set("([<"):
                with wave.open(str(file)) as sound:
                    if sound.getnframes() <= MAX_SECONDS * sound.getframerate():
                        yield file, text.strip()


def russian(usr_share: Path) -> Iterator[tuple[Path, str]]:
    """Yield one speaker's readings of Russian prose, without the plus signs that mark stress in their transcripts."""
    voice = usr_share / "festival/voices/russian/msu_ru_nsh_clunits"
    for name, text in re.findall(r'\( (\S+) "(.*)" \)', (voice / "etc/txt.done.data").read_text(encoding="utf-8")):
        yield voice / f"wav/{name}.wav", text.replace("+", "")


def czech(usr_share: Path) -> Iterator[tuple[Path, str]]:
    """Yield the Czech dialogue of the game Fish Fillets, with its English translations."""
    game = usr_share / "games/fillets-ng"
    for script in sorted(game.glob("script/*/dialogs_cs.lua")):
        for name, english in re.findall(r'dialogId\("(.*?)", ".*?", "(.+)"\)', script.read_text(encoding="utf-8")):
            if (file := game / f"sound/{script.parent.name}/cs/{name}.ogg").is_file():
                yield file, english.replace("\\", "")


def stamps(usr_share: Path) -> Iterator[tuple[Path, str]]:
    """Yield Tux Paint's pictures with their English captions, from the first line of the text file beside each."""
    for file in sorted((usr_share / "tuxpaint/stamps").rglob("*.png")):
        if (caption := file.with_suffix(".txt")).is_file():
            yield file, caption.read_text(encoding="utf-8").splitlines()[0].strip()


def write(pairs: Iterator[tuple[Path, str]], out: Path) -> None:
    """Copy the files into train and test folders, split by a hash of the text, and write a metadata.csv in each."""
    tables = {split: [("file_name", "text")] for split in ("train", "test")}
    for number, (file, text) in enumerate(pairs):
        split = "train" if zlib.crc32(text.lower().strip(".").encode()) % 5 else "test"
        (out / split).mkdir(parents=True, exist_ok=True)
        name = f"{number:03}-{file.name}"
        tables[split].append((name, text))
        shutil.copyfile(file, out / split / name)
    for split, rows in tables.items():
        write_table(rows, out / split)


def speak(texts: list[str], out: Path) -> None:
    """Synthesize a recording of each text, at a random speed and pitch."""
    out.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    rows = [("file_name", "text", "speaker")]
    for number, text in enumerate(texts):
        voice = VOICES[number % len(VOICES)]
        file = out / f"{number}.wav"
        if voice.startswith("en-"):
            style = "-s", str(rng.randint(140, 200)), "-p", str(rng.randint(25, 75))
            subprocess.run(["espeak-ng", "-v", voice, *style, "-w", file, "--", text], check=True)
        else:
            stretch, pitch = f"duration_stretch={rng.uniform(0.8, 1.2)}", f"int_f0_target_mean={rng.uniform(85, 200)}"
            subprocess.run(
                ["flite", "-voice", voice, "--setf", stretch, "--setf", pitch, "-t", text, "-o", file], check=True
            )
        rows.append((file.name, text, voice))
    write_table(rows, out)


def write_table(rows: Sequence[tuple[str, ...]], folder: Path) -> None:
    with (folder / "metadata.csv").open("w", encoding="utf-8", newline="") as table:
        csv.writer(table).writerows(rows)
    print(f"{folder} has {len(rows) - 1} rows.")


if __name__ == "__main__":
    name, out, *more_args = sys.argv[1:]
    if name == "voices":
        speak(sys.stdin.read().splitlines(), Path(out))
    else:
        find_pairs = {"prompts": prompts, "russian": russian, "czech": czech, "stamps": stamps}[name]
        usr_share = Path(*more_args) if more_args else Path("/usr/share")
        write(find_pairs(usr_share), Path(out))
