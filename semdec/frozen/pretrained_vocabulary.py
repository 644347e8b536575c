"""Loading a vocabulary, which is a tokenizer and an embedding matrix, from a pretrained model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor

from semdec.errors import SemdecError
from semdec.frozen.hub import Pretrained
from semdec.frozen.hub_errors import explain_loading_errors
from semdec.frozen.loading import load_text_backbone
from semdec.frozen.vocabulary import BYTE_LEVEL, embedding_matrix_of, special_ids
from semdec.shards.manifest import EMBEDDING_FILE


@dataclass(frozen=True)
class PretrainedVocabulary:
    """The tokenizer and the embedding matrix of a pretrained model, with the ids that start and end a target."""

    pretrained: Pretrained
    tokenizer: Tokenizer
    embedding_matrix: Tensor
    bos_id: int
    eos_id: int

    @staticmethod
    def load(pretrained: Pretrained) -> "PretrainedVocabulary":
        return PretrainedVocabulary.of(pretrained, load_tokenizer(pretrained), load_embedding_matrix(pretrained))

    @staticmethod
    def of(pretrained: Pretrained, hf_tokenizer: Any, embedding_matrix: Tensor) -> "PretrainedVocabulary":
        bos_id, eos_id = special_ids(hf_tokenizer, len(embedding_matrix))
        tokenizer = _drop_tokens_without_embedding(hf_tokenizer.backend_tokenizer, len(embedding_matrix))
        return PretrainedVocabulary(pretrained, tokenizer, embedding_matrix, bos_id, eos_id)


def load_tokenizer(pretrained: Pretrained) -> Any:
    """Load a model's transformers tokenizer, which must be a fast one."""
    from transformers import AutoTokenizer

    no_tokenizer = SemdecError(
        f"{pretrained.name} has no tokenizer files.", "Save its tokenizer there with `save_pretrained`."
    )
    # Without such files transformers either fails, or makes a tokenizer that has only special tokens.
    folder = Path(pretrained.name)
    if folder.is_absolute() and not any(any(folder.glob(pattern)) for pattern in ("token*", "vocab*", "*.model")):
        raise no_tokenizer
    tokenizer = pretrained.load(AutoTokenizer)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SemdecError(f"{pretrained.name} has no fast tokenizer.", "Use an encoder that has a tokenizer.json.")
    if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) <= 1:
        raise no_tokenizer
    return tokenizer


def load_embedding_matrix(pretrained: Pretrained) -> Tensor:
    """Load a model's embedding matrix onto the CPU, in the precision that it has on disk."""
    if not pretrained.commit and (exported := pretrained.file(EMBEDDING_FILE)):  # `semdec export` keeps only the matrix
        return load_file(exported)["table"]
    if (pretrained.name, pretrained.revision) == BYTE_LEVEL:  # building the whole model would take seconds longer
        with explain_loading_errors(pretrained.name), safe_open(pretrained.file("model.safetensors"), "pt") as weights:
            return weights.get_tensor("transformer.wte.weight")
    backbone, dtype = load_text_backbone(pretrained, None, torch.device("cpu"))
    return embedding_matrix_of(backbone.model).detach().to(dtype)


def _drop_tokens_without_embedding(tokenizer: Tokenizer, num_embeddings: int) -> Tokenizer:
    """Remove the added tokens that the embedding matrix was never resized for. Ordinary tokens then spell them."""
    if max(tokenizer.get_vocab().values()) < num_embeddings:
        return tokenizer
    definition = json.loads(tokenizer.to_str())
    definition["added_tokens"] = [token for token in definition["added_tokens"] if token["id"] < num_embeddings]
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    highest_id = max(*tokenizer.get_vocab().values(), *tokenizer.encode("").ids, 0)
    if highest_id >= num_embeddings:
        raise SemdecError(
            f"the tokenizer has ids up to {highest_id:,}, and the encoder's table has {num_embeddings:,} rows.",
            "Save the model with the tokenizer that it was trained with.",
        )
    return tokenizer
