"""What `--like` names: a shard set, or a model."""

from pathlib import Path

import numpy as np

from semdec.saved.model_folder import ModelFolder
from semdec.shards.manifest import BUILD_STATE, MANIFEST, SPLITS, Manifest
from semdec.shards.split import Split
from semdec.shards.storage import Location


class Like:
    def __init__(self, name: str) -> None:
        folder = Location(name).local
        is_shards = not folder or (folder / MANIFEST).exists() or (folder / BUILD_STATE).exists()
        self.name, self.source = name, Manifest.read(name) if is_shards else ModelFolder(Path(name))
        info = self.source if isinstance(self.source, Manifest) else self.source.info
        self.encoder, self.text = info.encoder, info.text

    def problems(self) -> dict[str, np.ndarray]:
        """The hashes of each split's. A model has those of its shards, if they can be found."""
        sets = {self.name: self.source} if isinstance(self.source, Manifest) else self.source.shard_sets_at_hand()
        found = {name: [Split(folder, own, name).problems() for folder, own in sets.items()] for name in SPLITS}
        return {name: np.unique(np.concatenate(parts)) for name, parts in found.items() if parts}
