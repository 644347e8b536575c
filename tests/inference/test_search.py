"""The decoding loop, eager and with graphs, checked against a plain beam search."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from statistics import mode
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from semdec import SemdecError
from semdec.device.layout import Layout, pack_padded
from semdec.frozen.vocabulary import TokenIds
from semdec.inference import generator as generating
from semdec.inference import graph_cache
from semdec.inference.answers import answer_seeds
from semdec.inference.generator import GenerationRequest, SequenceGenerator
from semdec.inference.next_token import TokenSelector, blockwise_topk
from semdec.inference.search import BeamSearch
from semdec.models.decoder import Decoder
from semdec.settings.decoding import Decoding
from semdec.settings.run import Config, ModelConfig, TrainConfig
from semdec.settings.schema import to_record
from semdec.shards.manifest import EncoderShape, FeatureSpec
from tests.as_on_a_gpu import Graph, as_on_a_gpu
from tests.as_on_a_gpu import capture as real_capture
from tests.counting import Products
from tests.oracle.model import plain_model
from tests.oracle.search import plain_search
from tests.support import BLOCKS, CONDITIONINGS, HEADS, slow

BOS, EOS, CONTROL = 0, 1, 2
MODELS = [
    *({"block": block, "head": head} for block in BLOCKS for head in HEADS),
    *({"block": block, "head": "copy", "spans": True} for block in BLOCKS),
    {"block": "modern", "head": "copy", "spans": True, "conditioning": "b_only"},
    *({"block": block, "conditioning": kind} for block in BLOCKS for kind in CONDITIONINGS[1:]),
]


class Case:
    """A random decoder, with problems of uneven lengths. The last embedding is unknown to the tokenizer."""

    def __init__(self, vocab_size=9, width=8, problems=5, **settings):
        torch.manual_seed(0)
        self.config = ModelConfig(
            d_model=width, nhead=2, num_decoder_layers=2, dim_feedforward=8, dropout=0, **settings
        )
        self.shape = EncoderShape(*[FeatureSpec(width, 1)] * 3, vocab_size)
        self.decoder = Decoder(self.config, self.shape, 2048).eval().requires_grad_(False)
        for parameter in self.decoder.parameters():  # a modern layer starts as the identity
            parameter += torch.randn_like(parameter) / width**0.5
        if self.decoder.prior:
            self.decoder.prior.correction.weight[0] = 0
            self.decoder.prior.set_counts(torch.rand(vocab_size))
        self.a = torch.randn(problems, width)
        self.b = torch.randn(problems, 4, width)
        self.mask = torch.arange(4) <= torch.arange(problems)[:, None]
        self.source = torch.randint(vocab_size - 1, (problems, 4))
        self.embeddings = torch.randn(vocab_size, width) / width**0.5
        self.ids = TokenIds(BOS, EOS, vocab_size - 1, (CONTROL,))

    def make_eos_rare(self, other_counts=50):
        counts = torch.full((len(self.embeddings),), other_counts)
        counts[EOS] = 0
        self.decoder.prior.set_counts(counts)

    def make_generator(self):
        return SequenceGenerator(self.decoder, self.decoder.head(self.embeddings, 0), self.ids, use_graphs=True)

    def generate(self, decoding, starts=(), generator=None):
        b, layout = pack_padded(self.b, self.mask)
        context = self.decoder.context(self.a, b, layout, self.source[self.mask])
        context = self.decoder.prepare_for_copying(context, None, self.embeddings)
        seeds = answer_seeds(range(len(self.a)), decoding)
        return (generator or self.make_generator()).generate(GenerationRequest(context, decoding, seeds, starts))

    def plain(self, problem):
        model = plain_model(Config(model=self.config, train=TrainConfig(infonce_weight=0)), to_record(self.shape))
        model.load_state_dict({name: x for name, x in self.decoder.state_dict().items() if "standard" not in name})

        @torch.no_grad()
        def log_probabilities(beams):
            a, b, mask, source = (x[[problem] * len(beams)] for x in (self.a, self.b, self.mask, self.source))
            scores = model(a, b, mask, torch.tensor([[BOS, *ids] for ids in beams]), self.embeddings, source=source)
            return scores[:, -1].log_softmax(1).index_fill(1, torch.tensor([CONTROL, self.ids.vocab_size]), -torch.inf)

        return log_probabilities


def token_ids(results):
    return [[answer.ids for answer in answers] for answers in results]


def captured_searches(generator):
    return [replay.inputs[0] for replay in generator._graph_cache._replays.values()]


def assert_plain(case, results, width, steps, starts):
    for problem, (answers, start) in enumerate(zip(results, starts, strict=True)):
        expected = plain_search(case.plain(problem), width, steps, EOS, start)
        assert [answer.ids for answer in answers] == [ids for ids, _ in expected]
        log_probs = [answer.cumulative_log_probs[-1] for answer in answers]
        assert log_probs == pytest.approx([total for _, total in expected], abs=1e-3)


@pytest.mark.parametrize("settings", MODELS, ids=str)
@pytest.mark.parametrize(("width", "steps"), [slow(1, 6), (3, 9)])
def test_each_model_generates_the_answers_of_the_plain_search(settings, width, steps):
    case = Case(**settings)
    starts = [(), (3,), (), (5, 4, 4), ()]
    decoding = Decoding(steps, beams=width, num_answers=width)
    assert_plain(case, case.generate(decoding, starts), width, steps, starts)
    with as_on_a_gpu():
        assert_plain(case, case.generate(decoding, starts), width, steps, starts)


@pytest.mark.parametrize("device_context", [nullcontext, slow(as_on_a_gpu)])
@pytest.mark.parametrize(("width", "steps", "start"), [(2, 70, ()), (32, 4, ()), (2, 3, (4,) * 61)])
def test_long_answers_long_starts_and_many_beams_are_the_plain_ones(device_context, width, steps, start):
    case = Case(block="modern", head="copy", spans=True, problems=3)
    case.make_eos_rare()
    with device_context():
        results = case.generate(Decoding(steps, beams=width, num_answers=width), [start] * 3)
    assert max(len(answer.ids) for answers in results for answer in answers) == len(start) + steps
    assert_plain(case, results, width, steps, [start] * 3)


def test_samples_have_the_plain_models_probabilities_and_graphs_draw_the_same():
    case = Case(head="copy", spans=True, problems=2)
    decoding = Decoding(2, temperature=0.5, num_answers=3000)
    results = case.generate(decoding)
    for problem, answers in enumerate(results):
        first = (case.plain(problem)([()])[0] / 0.5).softmax(0)
        best_id = int(first.index_fill(0, torch.tensor(EOS), 0).argmax())
        second = (case.plain(problem)([(best_id,)])[0] / 0.5).softmax(0)
        assert np.bincount([answer.ids[0] for answer in answers], minlength=9) / 3000 == pytest.approx(first, abs=0.03)
        after = [answer.ids[1] for answer in answers if answer.ids[0] == best_id]
        assert np.bincount(after, minlength=9) / len(after) == pytest.approx(second, abs=0.06)
    with as_on_a_gpu():
        replayed = case.generate(Decoding(2, temperature=0.5, num_answers=40))
    assert token_ids(replayed) == [answers[:40] for answers in token_ids(results)]


@pytest.mark.parametrize("width", [2, 3])
def test_a_leading_beam_goes_on_though_worse_ones_have_ended(width):
    def scripted(self, hidden, copy_inputs, decoding, seeds, position, forced_tokens):
        """Give 90% to id 3 for eight steps, with EOS as the second choice, and then 90% to EOS."""
        probabilities = [0.001, 0.09, 0, 0.9, 0.009] if position < 8 else [0.001, 0.9, 0, 0.05, 0.049]
        return torch.tensor([probabilities] * len(hidden)).log().topk(width + 1)

    with patch.object(TokenSelector, "select", scripted):
        assert Case(problems=1).generate(Decoding(20, beams=width))[0][0].ids == (3,) * 8 + (EOS,)


@pytest.mark.parametrize("decoding", [Decoding(5), Decoding(5, 2.0), Decoding(5, beams=2)])
def test_a_copy_head_does_not_copy_control_tokens(decoding):
    case = Case(head="copy", problems=4)
    case.decoder.copy_head.gate.bias.fill_(-30)
    case.source[:] = torch.tensor([CONTROL, CONTROL, CONTROL, 5])
    ((answer,),) = case.generate(decoding)[3:]
    assert mode(answer.ids) == 5
    assert CONTROL not in answer.ids


def test_on_a_cpu_a_finished_problem_costs_nothing():
    def flops(starts):
        with Products() as seen:
            case.generate(Decoding(1), starts)
        return seen.flops

    case = Case(problems=8)
    long = (4,) * 40
    assert flops([long, *[()] * 7]) < 0.25 * flops([long] * 8)


def test_graphs_are_captured_once_and_shared_by_threads():
    case = Case(block="modern")
    decoding = Decoding(12, beams=2)
    with as_on_a_gpu(), patch.object(torch.cuda, "CUDAGraph", side_effect=Graph) as graph_class:
        generator = case.make_generator()
        replays_before = Graph.replays
        expected = case.generate(decoding, generator=generator)
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(lambda _: case.generate(decoding, generator=generator), range(8))) == [expected] * 8
    assert graph_class.call_count == 1
    assert Graph.replays - replays_before > 9 * 4


@pytest.mark.slow
def test_calls_of_mixed_sizes_capture_few_graphs_which_share_a_stream_a_pool_and_a_few_buffers():
    real_run_steps = SequenceGenerator._run_steps
    pools_and_streams = set()

    def run_steps(generator, searches, request, position, num_steps):
        """End each search after as many tokens as the first id of its problem says."""
        searches = real_run_steps(generator, searches, request, position, num_steps)
        searches.done.copy_(position + num_steps > searches.source_ids[:, 0].clamp(max=searches.max_length))
        return searches

    def capture(graph, pool, stream, **options):
        pools_and_streams.add((pool, stream))
        return real_capture(graph, pool, stream, **options)

    case = Case(head="copy")
    rng = np.random.default_rng(0)
    with (
        as_on_a_gpu(),
        patch.multiple(torch.cuda, graph_pool_handle=object, Stream=lambda _: object()),
        patch.object(torch.cuda, "CUDAGraph", side_effect=Graph) as graph_class,
        patch.object(torch.cuda, "graph", capture),
        patch.object(BeamSearch, "step", lambda *_: None),
        patch.object(SequenceGenerator, "_run_steps", run_steps),
        patch.object(SequenceGenerator, "_read_hypotheses", lambda _, __, indices: [[]] * len(indices)),
        patch.object(generating, "_CHECK_INTERVAL", 64),
    ):
        generator = case.make_generator()
        other_generator = case.make_generator()
        for count in rng.integers(1, 33, 300):  # the lengths are like GSM8K's, and 3% of the answers never end
            problem_lengths, answer_lengths = rng.lognormal(np.log([56, 115]), [0.35, 0.42], (count, 2)).astype(int).T
            layout = Layout.exact(problem_lengths, torch.device("cpu"))
            ids = torch.tensor(np.where(rng.random(count) < 0.03, 9999, answer_lengths))[layout.sequence_indices]
            context = case.decoder.context(torch.ones(count, 8), torch.ones(layout.num_tokens, 8), layout, ids)
            request = GenerationRequest(context, Decoding())
            generator.generate(request)
        assert 10 < graph_class.call_count <= 30
        other_generator.generate(request)
    assert len(pools_and_streams) == 1

    tensors_by_graph = [searches.tensors().values() for searches in captured_searches(generator)]
    storages = [x.untyped_storage() for tensors in tensors_by_graph for x in tensors]
    buffer_bytes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    assert sum(buffer_bytes.values()) < 4 * max(sum(x.nbytes for x in tensors) for tensors in tensors_by_graph)


def test_searches_that_outgrow_the_largest_buffer_go_on_without_graphs():
    case = Case(block="modern", problems=2)
    case.make_eos_rare()
    decoding = Decoding(70, beams=2, num_answers=2)
    with as_on_a_gpu(), patch.object(graph_cache, "_MAX_BUFFER_FRACTION", 2**17 / (80 << 30)):
        generator = case.make_generator()
        results = case.generate(decoding, generator=generator)
    assert [searches.capacity for searches in captured_searches(generator)] == [64]
    assert [[len(answer.ids) for answer in answers] for answers in results] == [[70, 70]] * 2
    assert token_ids(results) == token_ids(case.generate(decoding))


def test_an_answer_may_take_the_last_position_with_graphs_too():
    case = Case(block="modern", problems=1)
    case.make_eos_rare(other_counts=1e9)
    case.decoder.pos_embed.num_embeddings = 70
    with as_on_a_gpu():
        ((replayed,),) = case.generate(Decoding())
    assert len(replayed.ids) == 70
    assert replayed.ids == case.generate(Decoding())[0][0].ids


def test_a_graph_that_gives_another_result_is_not_used(warnings):
    case = Case()
    decoding = Decoding(6, beams=2, num_answers=2)
    with as_on_a_gpu(), patch.object(Graph, "replay"):
        assert_plain(case, case.generate(decoding), 2, 6, [()] * 5)
    assert len(warnings) == 1
    assert "CUDA graphs do not work" in warnings[0]


@pytest.mark.parametrize("decoding", [Decoding(), Decoding(beams=2), Decoding(None, 1.0, 0.5)])
def test_a_model_that_has_diverged_is_refused(decoding):
    case = Case()
    case.decoder.pos_embed.weight[1] = torch.nan
    with pytest.raises(SemdecError, match="diverged"):
        case.generate(decoding, [(3,)] * 5)


@given(st.integers(1, 2000), st.integers(1, 6))
def test_blockwise_topk_is_topk(width, count):
    x = torch.randperm(3 * width, generator=torch.Generator().manual_seed(width)).view(3, -1).float()
    assert torch.equal(blockwise_topk(x, min(count, width))[1], x.topk(min(count, width)).indices)
