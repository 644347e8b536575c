"""The vocabulary for targets that an encoder's own cannot write. Its table is fetched without the rest of its model."""

import hashlib
import logging

import numpy as np
import torch
from huggingface_hub import cached_assets_path, get_session, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers
from torch import Tensor

from semdec.files import write_atomically
from semdec.frozen.vocabulary import BYTE_LEVEL

log = logging.getLogger("semdec")

# The table is in fp32, from this byte of this file to its end.
_FILE, _START, _WIDTH = "model.safetensors", 198_434_909, 768
_SHA256 = "d502923f9730f0fa6644f847162f403dc4e40a403cf4b47853a9d65f248cb776"


def byte_level_table() -> Tensor:
    name, revision = BYTE_LEVEL
    if isinstance(whole := try_to_load_from_cache(name, _FILE, revision=revision), str):
        table = np.fromfile(whole, np.uint8, offset=_START)
    elif (kept := cached_assets_path("semdec") / f"table-{revision}").exists():
        table = np.fromfile(kept, np.uint8)
    else:
        log.info(f"Fetching the table of {name}, 147 MiB.")
        headers = build_hf_headers() | {"Range": f"bytes={_START}-"}
        response = get_session().get(hf_hub_url(name, _FILE, revision=revision), headers=headers, timeout=60)
        response.raise_for_status()
        table = np.frombuffer(response.content, np.uint8, offset=0 if response.status_code == 206 else _START).copy()
        if _is_whole(table):
            write_atomically(kept, table.tobytes())
    if not _is_whole(table):
        raise ValueError(
            f"its table does not match its checksum, so delete {whole if isinstance(whole, str) else kept}"
        )
    return torch.from_numpy(table.view("<f4").reshape(-1, _WIDTH))


def _is_whole(table: np.ndarray) -> bool:
    return hashlib.sha256(table.data).hexdigest() == _SHA256
