"""The encoder for text: a tokenizer and a frozen language model."""

import logging
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache

from semdec.cluster.devices import local_device
from semdec.encoders.base import (
    DEFAULT_MAX_SOURCE_TOKENS,
    PRECISION_PROBE_SIZE,
    Encoder,
    EncoderOptions,
    EncoderRecord,
    EncoderSetup,
    FeatureRules,
    NeededOutputs,
    PreparedProblem,
)
from semdec.encoders.stats import ProblemStats
from semdec.errors import SemdecError, shell_quote
from semdec.frozen.backbone import FeatureBatch
from semdec.frozen.feature_specs import measure_text_features
from semdec.frozen.hub import Pretrained
from semdec.frozen.loading import is_sentence_transformer, load_sentence_backbone, load_text_backbone
from semdec.frozen.pretrained_vocabulary import PretrainedVocabulary, load_tokenizer
from semdec.frozen.probes import max_learned_positions
from semdec.frozen.retokenizer import Retokenizer
from semdec.frozen.revisions import peft_adapter_config
from semdec.frozen.sentence_backbone import SentenceBackbone
from semdec.frozen.text_backbone import TextBackbone
from semdec.frozen.tokens import SourceTokenizer, Tokenized
from semdec.frozen.vocabulary import embedding_matrix_of
from semdec.inputs.arguments import as_text_rows
from semdec.inputs.rows import Row
from semdec.shards.samples import text_hash

log = logging.getLogger("semdec")

DEFAULT_TEXT_MODEL = "ukung/semantic-lite-2"
_PROBE_TOKENS = 512
_LAYER_PROBE_SIZE = 8
_DEFAULT_LAYERS = 3
_NO_LIMIT = 10**9  # a tokenizer without a length limit reports 1e30
_MAX_SUGGESTED_PROMPTS = 4


class TextEncoder(Encoder[TextBackbone]):
    """Encodes texts. Data B has one vector for each token."""

    def __init__(
        self, record: EncoderRecord, needs: NeededOutputs, device: torch.device | None, backbone: TextBackbone | None
    ) -> None:
        super().__init__(record, needs, device, backbone)
        # These are not created lazily, because creating them modifies tokenizers that another thread may be using.
        self._source_tokenizer = SourceTokenizer(record.tokenizers, record.text_format, record.info.prefix)
        self._retokenizer: Retokenizer | None = None
        if record.info.retokenizes and needs.retokenized:
            self._retokenizer = Retokenizer(record.tokenizers, record.text_format, record.info.prefix)

    def to_rows(self, problems: Any) -> list[Row]:
        return as_text_rows(problems)

    def prepare(self, rows: Sequence[Row]) -> list[PreparedProblem]:
        texts = [row.text.problem for row in rows]
        sources = self._tokenize(texts)

        # If a conversation is too long, drop its oldest turns. If the last turn is still too long, cut off its end.
        for index, row in enumerate(rows):
            if row.turns and sources[index].is_cut:
                texts[index] = self._latest_turns_that_fit(row.turns)
                (sources[index],) = self._tokenize([texts[index]])

        problems = [
            PreparedProblem(
                content=source.ids,
                hash=text_hash(text),
                length=len(source.ids),
                cache_key=source.ids.tobytes(),
                token_ids=source.ids,
                end_was_cut=source.is_cut,
                turns_were_dropped=text != row.text.problem,
            )
            for row, text, source in zip(rows, texts, sources, strict=True)
        ]
        return self._with_retokenized(problems, texts) if self._retokenizer else problems

    def encode(self, problems: Sequence[PreparedProblem]) -> FeatureBatch:
        return self.backbone([problem.content for problem in problems], self.needs.data_b)

    @property
    def feature_rules(self) -> FeatureRules:
        # Pooling scales Data A to a norm of 1. A model that returns its own Data A has no pooling, and may not.
        return FeatureRules(
            a_is_normalized=self.record.info.pooling is not None,
            a_can_be_pooled=False,
            checks_a_rms=True,  # Data A has about the same norm for any text
            checks_b_rms=False,  # Data B's stored RMS was measured on dummy token ids, and not on real text
            cut_b_to=self.max_b_length,
        )

    @property
    def _uses_sentence_transformers(self) -> bool:
        """Whether sentence-transformers loads the model, tokenizes the problems and pools Data A."""
        return self.record.info.pooling == "sentence-transformers"

    def _load_backbone(self) -> TextBackbone:
        info = self.record.info
        if self._uses_sentence_transformers:
            return load_sentence_backbone(self.record.find_pretrained(), info.prefix or "", self.device)
        return load_text_backbone(self.record.find_pretrained(), info.pooling, self.device).backbone

    def _tokenize(self, texts: Sequence[str]) -> list[Tokenized]:
        if not self._uses_sentence_transformers:
            return self._source_tokenizer.tokenize(texts)
        backbone = self.backbone
        assert isinstance(backbone, SentenceBackbone)
        return backbone.tokenize(texts, self.max_b_length)

    def _latest_turns_that_fit(self, turns: Sequence[str]) -> str:
        """Join as many of a conversation's last turns as fit the limit, and at least one."""

        def fits(first_turn: int) -> bool:
            (source,) = self._tokenize(["\n\n".join(turns[first_turn:])])
            return not source.is_cut

        # Binary search for the earliest turn from which the rest of the conversation fits.
        first_turn = bisect_left(range(len(turns) - 1), True, key=fits)
        return "\n\n".join(turns[first_turn:])

    def _with_retokenized(self, problems: list[PreparedProblem], texts: list[str]) -> list[PreparedProblem]:
        """Add each problem's tokens in the decoder's vocabulary, which a copy head copies from."""
        assert self._retokenizer
        sources = [Tokenized(problem.content, problem.is_cut) for problem in problems]
        return [
            problem._replace(retokenized=retokenized.ids, end_was_cut=problem.end_was_cut or retokenized.is_cut)
            for problem, retokenized in zip(problems, self._retokenizer.retokenize(texts, sources), strict=True)
        ]

    @classmethod
    def configure(cls, options: EncoderOptions, stats: ProblemStats) -> EncoderSetup:
        device = local_device()
        pretrained = _find_text_model(options.name or DEFAULT_TEXT_MODEL, options.trust_remote_code)
        is_sentence_model = not options.pooling and is_sentence_transformer(pretrained)

        # A sentence-transformers model is loaded twice. The first load uses plain transformers, which reports missing
        # weights and shows whether the model returns its own Data A. That copy is thrown away, so it stays on the CPU.
        first_device = torch.device("cpu") if is_sentence_model else device
        backbone, embedding_dtype = load_text_backbone(pretrained, options.pooling, first_device)
        # Some models, such as Semantic-Lite-2, return Data A themselves and need no pooling.
        has_own_data_a = backbone.pooling is None
        if options.pooling and has_own_data_a:
            raise SemdecError(f"{pretrained.name} makes Data A itself.", "Leave out --pooling.")

        tokenizer = load_tokenizer(pretrained)
        _set_language(tokenizer, options.language)
        embedding_matrix = embedding_matrix_of(backbone.model).to("cpu", embedding_dtype)
        vocabulary = PretrainedVocabulary.of(pretrained, tokenizer, embedding_matrix)
        limit = _max_source_tokens(options.max_source_tokens, backbone, tokenizer)
        prefix = options.prefix

        if is_sentence_model and has_own_data_a:
            # Nothing needs pooling, so sentence-transformers is not used after all. Reload the model on the device.
            backbone = load_text_backbone(pretrained, None, device).backbone
        elif is_sentence_model:
            if options.language:
                raise SemdecError(
                    "sentence-transformers chooses this model's language.",
                    "To use --language, also pass --pooling, which bypasses sentence-transformers.",
                )
            backbone = load_sentence_backbone(pretrained, options.prefix, device)
            prefix = backbone.prefix
            limit = options.max_source_tokens or min(limit, backbone.max_tokens or limit)
            if not prefix and options.prefix is None:
                _suggest_prompts(pretrained)

        texts = [(prefix or "") + example.problem for example in stats.examples[:_LAYER_PROBE_SIZE]]
        probe_ids = [encoding.ids[: min(limit, _PROBE_TOKENS)] for encoding in vocabulary.tokenizer.encode_batch(texts)]
        probe_inputs = [np.array(ids) for ids in probe_ids if ids] or [backbone.dummy_input()]
        # A model that returns its own Data A is used as it was designed, with its output as Data B.
        layers = options.select_layers(backbone, 1 if has_own_data_a else _DEFAULT_LAYERS, probe_inputs)
        a, b = measure_text_features(backbone, vocabulary.tokenizer.get_vocab_size())
        return EncoderSetup(a, b, backbone.pooling, limit, pretrained, backbone, layers, prefix, vocabulary=vocabulary)

    @classmethod
    def check_options(cls, options: EncoderOptions) -> None:
        options.refuse(("grid", "window"), "text")

    def estimate_b_length(self, stats: ProblemStats, drops_overlong: bool) -> None:
        return None

    def precision_probe_inputs(self, stats: ProblemStats, rows: Iterator[Row]) -> list[np.ndarray]:
        sources = self._tokenize([example.problem for example in stats.examples])
        inputs = [source.ids[:_PROBE_TOKENS] for source in sources if len(source.ids)]
        return inputs[:PRECISION_PROBE_SIZE]


def _find_text_model(name: str, trust_remote_code: bool) -> Pretrained:
    if name == DEFAULT_TEXT_MODEL:
        _check_default_model_can_run()
    pretrained = Pretrained.latest(name, trust_remote_code)
    _check_reads_text(pretrained)
    return pretrained


def _check_default_model_can_run() -> None:
    """Refuse to download gigabytes of a model whose code does not run on the installed transformers."""
    is_downloaded = Path(DEFAULT_TEXT_MODEL).is_dir() or try_to_load_from_cache(DEFAULT_TEXT_MODEL, "config.json")
    if not is_downloaded and not version("transformers").startswith("4."):
        raise SemdecError(
            f"the default encoder, {DEFAULT_TEXT_MODEL}, needs transformers 4, and this is {version('transformers')}.",
            "Pass another --encoder, such as sentence-transformers/all-MiniLM-L6-v2.\n"
            "Or install semdec's extra [semantic-lite], which has transformers 4, and pass --trust_remote_code.",
        )


def _check_reads_text(pretrained: Pretrained) -> None:
    """Refuse an audio or vision model that has no text tower.

    A user who passes one has probably given file paths as the text column. Some of these models would encode the paths
    without an error.
    """
    import transformers

    if peft_adapter_config(Path(pretrained.name)):  # an adapter's folder has no model config to inspect
        return
    config = pretrained.load(transformers.AutoConfig)
    model_class = transformers.MODEL_MAPPING.get(type(config), None)
    input_name = getattr(model_class, "main_input_name", "input_ids")
    if input_name != "input_ids" and not getattr(config, "text_config", None):
        noun, column = ("pictures", "image") if "pixel" in input_name else ("sound", "audio")
        raise SemdecError(
            f"{pretrained.name} reads {noun} ({input_name}), and no text.",
            f"Name the column of its files with --columns.{column}.",
        )


def _set_language(tokenizer: Any, language: str | None) -> None:
    """Apply `--language` to a tokenizer that adds a language token, as NLLB's and mBART's do."""
    if not getattr(tokenizer, "src_lang", None):
        if language:
            raise SemdecError("the encoder's tokenizer does not mark a text's language.", "Leave out --language.")
        return
    if language and language not in tokenizer.get_vocab():
        raise SemdecError(f"the tokenizer has no language {language!r}.", f"Write it like {tokenizer.src_lang}.")
    tokenizer.src_lang = language or tokenizer.src_lang
    log.info(f"The tokenizer marks each problem as {tokenizer.src_lang}. --language chooses another.")


def _max_source_tokens(requested: int | None, backbone: TextBackbone, tokenizer: Any) -> int:
    """Return the requested limit, or else the lowest that the config, the tokenizer or the weights impose."""
    limits = [
        getattr(backbone.model.config, "max_position_embeddings", None),
        tokenizer.model_max_length,
        max_learned_positions(backbone),
    ]
    model_limit = min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)
    if requested and model_limit and requested > model_limit:
        raise SemdecError(
            f"--max_source_tokens {requested} exceeds the encoder's maximum length.", f"Pass at most {model_limit}."
        )
    return requested or model_limit or DEFAULT_MAX_SOURCE_TOKENS


def _suggest_prompts(pretrained: Pretrained) -> None:
    """Suggest the named prompts of a sentence-transformers model, since none of them is applied by default."""
    prompts = (pretrained.read_json("config_sentence_transformers.json") or {}).get("prompts") or {}
    flags = [f"--prefix {shell_quote(text)} for its prompt {name!r}" for name, text in prompts.items() if text]
    if flags:
        suggestions = ", or ".join(flags[:_MAX_SUGGESTED_PROMPTS])
        log.info(f"{pretrained.name} defines prompts. No prompt is used unless you pass {suggestions}.")
