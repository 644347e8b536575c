"""Speech as a user's own features: espeak-ng reads each line of TEXTS, and Whisper's encoder listens.

python examples/speech.py TEXTS DIR   # DIR/rows.jsonl, and a .npy file of Data B for each row
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoFeatureExtractor, AutoModel

SECONDS, FRAMES_PER_SECOND, POOLED = 5, 50, 4

texts, folder = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines(), Path(sys.argv[2])
spectrogram = AutoFeatureExtractor.from_pretrained("openai/whisper-tiny", chunk_length=SECONDS)
encoder = AutoModel.from_pretrained("openai/whisper-tiny").get_encoder()
# It pads everything to 30 seconds, unless it is left with fewer positions.
encoder.config.max_source_positions = positions = SECONDS * FRAMES_PER_SECOND
encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:positions])

folder.mkdir(parents=True, exist_ok=True)
with (folder / "rows.jsonl").open("w") as rows, torch.no_grad():
    for number, text in enumerate(texts):
        wav = subprocess.check_output(["espeak-ng", "--stdout"], input=text.encode())
        sound = torch.tensor(np.frombuffer(wav[44:], "<i2") / 2**15)
        sound = F.interpolate(sound[None, None], scale_factor=16000 / 22050, mode="linear")[0, 0]
        if len(sound) > SECONDS * 16000:
            print(f"Line {number + 1} takes over {SECONDS} seconds, and is left out.")
            continue
        frames = encoder(**spectrogram(sound.numpy(), sampling_rate=16000, return_tensors="pt")).last_hidden_state[0]
        heard = frames[: len(sound) * FRAMES_PER_SECOND // 16000]
        np.save(folder / f"{number}.npy", F.avg_pool1d(heard.T, POOLED).T.half().numpy())
        print(json.dumps({"speech": f"{number}.npy", "solution": text}), file=rows)
