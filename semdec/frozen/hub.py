"""Locating a pretrained model on the Hugging Face hub or in a folder, and reading its files at a pinned revision."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from semdec.errors import SemdecError, first_line
from semdec.frozen.hub_errors import explain_loading_errors
from semdec.frozen.revisions import ORIGIN_FILE, Revision, folder_revisions
from semdec.shards.manifest import EncoderInfo, VocabularyInfo
from semdec.shards.storage import Location, PathOrUrl

_AUTO_CLASSES = "AutoConfig", "AutoModel", "AutoTokenizer"


class _CodeFile(NamedTuple):
    """A Python file in a hub repository."""

    repository: str
    file: str


@dataclass(frozen=True)
class Pretrained:
    """A reference to one revision of a pretrained model. Creating it loads no weights."""

    name: str
    """A hub id, or the absolute path of a folder."""
    revision: str
    trust_remote_code: bool

    @staticmethod
    def latest(name: str, trust_remote_code: bool) -> "Pretrained":
        """Pin a hub model to its latest commit, or a folder to its current files."""
        if Path(name).is_dir():
            model_revision = folder_revisions(Path(name), _latest_commit)[-1]
            name = str(Path(name).resolve())
        else:
            model_revision = _latest_commit(name)
        pretrained = Pretrained(name, model_revision, trust_remote_code)
        file_by_repository = dict(pretrained._external_code().values())
        code_commits = tuple(_latest_commit(repo, file) for repo, file in sorted(file_by_repository.items()))
        return replace(pretrained, revision=str(Revision(model_revision, code_commits)))

    @staticmethod
    def recorded(info: EncoderInfo | VocabularyInfo, folder: PathOrUrl, trust_remote_code: bool) -> "Pretrained":
        """Find the model that a shard set or a model folder records. A copy inside that `folder` comes first."""
        role = "encoder" if isinstance(info, EncoderInfo) else "vocabulary"
        copy = Location(folder) / role
        original = Path(info.name)
        if not original.is_absolute():
            is_exported = copy.local and (copy.local / ORIGIN_FILE).exists()
            if not (copy.local and is_exported):
                return Pretrained(info.name, info.revision, trust_remote_code)
            original = copy.local.resolve()
        for candidate in (copy.local, original):
            if candidate and folder_has_revision(candidate, info.revision):
                return Pretrained(str(candidate.resolve()), info.revision, trust_remote_code)
        has_two_locations = copy.local and copy.local.resolve() != original
        raise SemdecError(
            f"the {role} in {original} is missing, or is not the one that the shards were built with.",
            f"Put the original files there, or in {copy}." if has_two_locations else "Put the original files there.",
        )

    @property
    def commit(self) -> str | None:
        """The hub commit, or None for a folder."""
        return None if Path(self.name).is_absolute() else Revision.parse(self.revision).model

    @property
    def has_external_code(self) -> bool:
        """Whether the model runs remote code from a repository other than its own."""
        return bool(Revision.parse(self.revision).code_commits)

    def load(self, auto_class: Any, **options: Any) -> Any:
        """Call `from_pretrained` of a transformers class, at the pinned revision."""
        from transformers import AutoConfig

        options |= {"revision": self.commit, "trust_remote_code": self.trust_remote_code}
        if self.has_external_code and auto_class is not AutoConfig:
            options["config"] = self.load(AutoConfig)  # the config's code may come from yet another repository
        with explain_loading_errors(self.name, self.trust_remote_code):
            return auto_class.from_pretrained(self.name, **options, **self.code_options(auto_class.__name__))

    def code_options(self, auto_class_name: str) -> dict[str, str]:
        """Return the `from_pretrained` option that pins a class's external code, if it has any."""
        if not self.has_external_code:
            return {}
        code = self._external_code()
        if auto_class_name not in code:
            return {}
        repositories = sorted({file.repository for file in code.values()})
        index = repositories.index(code[auto_class_name].repository)
        return {"code_revision": Revision.parse(self.revision).code_commits[index]}

    def file(self, name: str) -> Path | None:
        """Return the local path of one of the model's files, downloading it if needed, or None if it has none."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        if not self.commit:
            path = Path(self.name, name)
            return path if path.exists() else None
        cached = try_to_load_from_cache(self.name, name, revision=self.commit)
        if cached is not None:  # any result but a path means that the cache knows the file to be absent
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        except Exception as error:  # the hub and the network raise errors of many types
            if _is_not_found(error) or _is_not_found(error.__cause__):  # a mirror's error is wrapped in another
                return None
            raise

    def read_json(self, name: str) -> Any:
        """Parse one of the model's JSON files, or return None if it has no such file."""
        try:
            path = self.file(name)
            return json.loads(path.read_bytes()) if path else None
        except Exception as error:  # the hub, the network and a damaged file raise errors of many types
            raise SemdecError(
                f"cannot read {name} of {self.name}, which would say how it pools: {first_line(error)}.",
                "Try again with a network, or pass --pooling (most encoders have mean).",
            ) from error

    def folder(self) -> Path:
        """Return the local folder with the model's files. For a hub model it holds only what has been downloaded."""
        config = self.file("config.json")
        assert config
        return config.parent

    def _external_code(self) -> dict[str, _CodeFile]:
        """Map each auto class whose code comes from another repository to the file with that code."""
        if not self.trust_remote_code:
            return {}
        code = {}
        for settings_file in ("config.json", "tokenizer_config.json"):
            auto_map = (self.read_json(settings_file) or {}).get("auto_map") or {}
            if not isinstance(auto_map, dict):  # an old tokenizer config has only the tokenizer's entry
                auto_map = {"AutoTokenizer": auto_map}
            for auto_class_name, references in auto_map.items():
                # A reference reads "owner/repository--module.Class". A tokenizer has two, of which one may be null.
                reference = next(filter(None, np.ravel(references)))
                repository, _, class_path = reference.rpartition("--")
                if repository and auto_class_name in _AUTO_CLASSES:
                    code[auto_class_name] = _CodeFile(repository, f"{class_path.rpartition('.')[0]}.py")
        return code


def folder_has_revision(folder: Path, revision: str) -> bool:
    """Return whether a folder's files are still those that the revision was computed from."""
    return Revision.parse(revision).model in folder_revisions(folder, _latest_commit)


def _latest_commit(repository: str, file: str = "config.json") -> str:
    """Return a hub repository's latest commit, which names the cache folder that a download of `file` goes to."""
    from transformers.utils import cached_file

    with explain_loading_errors(repository):
        return Path(cached_file(repository, file)).parents[file.count("/")].name


def _is_not_found(error: BaseException | None) -> bool:
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None) == 404
