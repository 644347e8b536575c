"""The decoding loop against the plain search, eagerly and with graphs."""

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
from semdec.device.layout import Layout, unpadded
from semdec.frozen.vocabulary import TokenIds
from semdec.inference import generator as generating
from semdec.inference import graph_cache
from semdec.inference.answers import answer_seeds
from semdec.inference.generator import Request, SequenceGenerator
from semdec.inference.next_token import TokenSelector, largest
from semdec.inference.search import BeamSearch
from semdec.models.decoder import Decoder
from semdec.settings.commands import Decoding
from semdec.settings.run import Config, ModelConfig, TrainConfig
from semdec.settings.schema import stored
from semdec.shards.manifest import EncoderShape, FeatureSpec
from tests.as_on_a_gpu import Graph, as_on_a_gpu
from tests.as_on_a_gpu import capture as real_capture
from tests.counting import Products
from tests.oracle.model import plain_model
from tests.oracle.search import plain_search
from tests.support import BLOCKS, CONDITIONINGS, HEADS

BOS, EOS, CONTROL = 0, 1, 2
MODELS = [
    *({"block": block, "head": head} for block in BLOCKS for head in HEADS),
    *({"block": block, "head": "copy", "spans": True} for block in BLOCKS),
    {"block": "modern", "head": "copy", "spans": True, "conditioning": "b_only"},
    *({"block": block, "conditioning": kind} for block in BLOCKS for kind in CONDITIONINGS[1:]),
]


class Case:
    """A random decoder with problems of uneven lengths. The table's last row is unknown to the tokenizer."""

    def __init__(self, rows=9, width=8, problems=5, sharpness=1.0, **settings):
        torch.manual_seed(0)
        self.config, self.shape = (
            ModelConfig(width, 2, 2, 8, 0, **settings),
            EncoderShape(*[FeatureSpec(width, 1)] * 3, rows),
        )
        self.decoder = Decoder(self.config, self.shape, 2048).eval().requires_grad_(False)
        for parameter in self.decoder.parameters():  # a modern layer starts as the identity
            parameter += torch.randn_like(parameter) / width**0.5
        if self.decoder.prior:
            self.decoder.prior.correction.weight[0] = 0
            self.decoder.prior.set_counts(torch.rand(rows))
        self.a, self.b = torch.randn(problems, width), torch.randn(problems, 4, width)
        self.real = torch.arange(4) <= torch.arange(problems)[:, None]
        self.source, self.table = (
            torch.randint(rows - 1, (problems, 4)),
            sharpness * torch.randn(rows, width) / width**0.5,
        )
        self.ids = TokenIds(BOS, EOS, rows - 1, (CONTROL,))

    def writer(self, many=True):
        return SequenceGenerator(self.decoder, self.decoder.head(self.table, 0), self.ids, many)

    def write(self, decoding, starts=(), writer=None):
        context = self.decoder.context(self.a, *unpadded(self.b, self.real), self.source[self.real])
        context, seeds = self.decoder.with_tokens(context, None, self.table), answer_seeds(range(len(self.a)), decoding)
        return (writer or self.writer()).write(Request(context, decoding, seeds, starts))

    def plain(self, problem):
        model = plain_model(Config(model=self.config, train=TrainConfig(infonce_weight=0)), stored(self.shape))
        model.load_state_dict({name: x for name, x in self.decoder.state_dict().items() if "standard" not in name})

        @torch.no_grad()
        def log_probabilities(beams):
            a, b, real, source = (x[[problem] * len(beams)] for x in (self.a, self.b, self.real, self.source))
            scores = model(a, b, real, torch.tensor([[BOS, *ids] for ids in beams]), self.table, source=source)
            return scores[:, -1].log_softmax(1).index_fill(1, torch.tensor([CONTROL, self.ids.count]), -torch.inf)

        return log_probabilities


def assert_plain(case, found, width, steps, starts):
    for problem, (answers, start) in enumerate(zip(found, starts, strict=True)):
        expected = plain_search(case.plain(problem), width, steps, EOS, start)
        assert [answer.ids for answer in answers] == [ids for ids, _ in expected]
        assert [answer.totals[-1] for answer in answers] == pytest.approx([total for _, total in expected], abs=1e-3)


@pytest.mark.parametrize("settings", MODELS, ids=str)
@pytest.mark.parametrize(("width", "steps"), [(1, 6), (3, 9)])
def test_each_model_writes_the_plain_searchs_answers(settings, width, steps):
    case, starts = Case(**settings), [(), (3,), (), (5, 4, 4), ()]
    found = case.write(decoding := Decoding(steps, beams=width, num_answers=width), starts)
    assert_plain(case, found, width, steps, starts)
    with as_on_a_gpu():
        assert_plain(case, case.write(decoding, starts), width, steps, starts)


@pytest.mark.parametrize("way", [nullcontext, as_on_a_gpu])
@pytest.mark.parametrize(("width", "steps", "start"), [(2, 70, ()), (32, 4, ()), (2, 3, (4,) * 61)])
def test_long_answers_long_starts_and_many_beams_are_the_plain_ones(way, width, steps, start):
    case = Case(block="modern", head="copy", spans=True, problems=3)
    case.decoder.prior.set_counts(torch.full((9,), 50).index_fill(0, torch.tensor(EOS), 0))  # the end is rare
    with way():
        found = case.write(Decoding(steps, beams=width, num_answers=width), [start] * 3)
    assert max(len(answer.ids) for some in found for answer in some) == len(start) + steps
    assert_plain(case, found, width, steps, [start] * 3)


def test_samples_have_the_plain_models_probabilities_and_graphs_draw_the_same():
    case, decoding = Case(head="copy", spans=True, problems=2), Decoding(2, temperature=0.5, num_answers=3000)
    for problem, answers in enumerate(found := case.write(decoding)):
        first = (case.plain(problem)([()])[0] / 0.5).softmax(0)
        likeliest = int(first.index_fill(0, torch.tensor(EOS), 0).argmax())
        second = (case.plain(problem)([(likeliest,)])[0] / 0.5).softmax(0)
        assert np.bincount([one.ids[0] for one in answers], minlength=9) / 3000 == pytest.approx(first, abs=0.03)
        after = [one.ids[1] for one in answers if one.ids[0] == likeliest]
        assert np.bincount(after, minlength=9) / len(after) == pytest.approx(second, abs=0.06)
    with as_on_a_gpu():
        replayed = case.write(Decoding(2, temperature=0.5, num_answers=40))
    assert [[one.ids for one in some] for some in replayed] == [[one.ids for one in some[:40]] for some in found]


@pytest.mark.parametrize("width", [2, 3])
def test_a_leading_beam_goes_on_though_worse_ones_have_ended(width):
    def scripted(self, hidden, source, decoding, seeds, position, forced):
        """It is nine tenths sure of eight times id 3 and then the end, and its second choice is always to end."""
        chances = [0.001, 0.09, 0, 0.9, 0.009] if position < 8 else [0.001, 0.9, 0, 0.05, 0.049]
        return torch.tensor([chances] * len(hidden)).log().topk(width + 1)

    with patch.object(TokenSelector, "options", scripted):
        assert Case(problems=1).write(Decoding(20, beams=width))[0][0].ids == (3,) * 8 + (EOS,)


@pytest.mark.parametrize("decoding", [Decoding(5), Decoding(5, 2.0), Decoding(5, beams=2)])
def test_a_copy_head_does_not_copy_control_tokens(decoding):
    case = Case(head="copy", problems=4)
    case.decoder.copy_head.gate.bias.fill_(-30)
    case.source[:] = torch.tensor([CONTROL, CONTROL, CONTROL, 5])
    ((answer,),) = case.write(decoding)[3:]
    assert mode(answer.ids) == 5
    assert CONTROL not in answer.ids


def test_on_a_cpu_a_finished_problem_costs_nothing():
    def flops(starts):
        with Products() as seen:
            case.write(Decoding(1), starts)
        return seen.flops

    case, long = Case(problems=8), (4,) * 40
    assert flops([long, *[()] * 7]) < 0.25 * flops([long] * 8)


def test_graphs_are_captured_once_and_shared_by_threads():
    case, decoding = Case(block="modern"), Decoding(12, beams=2)
    with as_on_a_gpu(), patch.object(torch.cuda, "CUDAGraph", side_effect=Graph) as made:
        writer, before = case.writer(), Graph.replays
        expected = case.write(decoding, writer=writer)
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(lambda _: case.write(decoding, writer=writer), range(8))) == [expected] * 8
    assert made.call_count == 1
    assert Graph.replays - before > 9 * 4


def test_calls_of_mixed_sizes_capture_few_graphs_which_share_a_stream_a_pool_and_a_few_buffers():
    def steps(writer, searches, request, place, count, real=SequenceGenerator._steps):
        """A search ends after as many tokens as the first id of its problem says."""
        searches = real(writer, searches, request, place, count)
        searches.done.copy_(place + count > searches.source[:, 0].clamp(max=searches.limit))
        return searches

    def capture(graph, pool, stream, **options):
        places.add((pool, stream))
        return real_capture(graph, pool, stream, **options)

    case, rng, places = Case(head="copy"), np.random.default_rng(0), set()
    with (
        as_on_a_gpu(),
        patch.multiple(torch.cuda, graph_pool_handle=object, Stream=lambda _: object()),
        patch.object(torch.cuda, "CUDAGraph", side_effect=Graph) as made,
        patch.object(torch.cuda, "graph", capture),
        patch.object(BeamSearch, "step", lambda *_: None),
        patch.object(SequenceGenerator, "_steps", steps),
        patch.object(SequenceGenerator, "_answers", lambda _, __, which: [[]] * len(which)),
        patch.object(generating, "_LOOK_EVERY", 64),
    ):
        writer, other = case.writer(), case.writer()
        for count in rng.integers(1, 33, 300):  # of GSM8K's lengths, and 3% of the answers loop
            problems, answers = rng.lognormal(np.log([56, 115]), [0.35, 0.42], (count, 2)).astype(int).T
            layout = Layout.exact(problems, torch.device("cpu"))
            ids = torch.tensor(np.where(rng.random(count) < 0.03, 9999, answers))[layout.owners]
            request = Request(
                case.decoder.context(torch.ones(count, 8), torch.ones(layout.rows, 8), layout, ids), Decoding()
            )
            writer.write(request)
        assert 10 < made.call_count <= 30
        other.write(request)
    assert len(places) == 1
    kept = [replay.inputs[0] for replay in writer._graph_cache._known.values()]
    buffers = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for one in kept for x in vars(one).values()}
    assert sum(buffers.values()) < 4 * max(sum(x.nbytes for x in vars(one).values()) for one in kept)


def test_searches_that_outgrow_the_largest_buffer_go_on_without_graphs():
    case, decoding = Case(block="modern", problems=2), Decoding(70, beams=2, num_answers=2)
    case.decoder.prior.set_counts(torch.full((9,), 50).index_fill(0, torch.tensor(EOS), 0))  # the end is rare
    with as_on_a_gpu(), patch.object(graph_cache, "_LARGEST_BUFFER", 2**17 / (80 << 30)):
        found = case.write(decoding, writer=(writer := case.writer()))
    assert [replay.inputs[0].room for replay in writer._graph_cache._known.values()] == [64]
    assert [[len(one.ids) for one in some] for some in found] == [[70, 70]] * 2
    assert [[one.ids for one in some] for some in found] == [[one.ids for one in some] for some in case.write(decoding)]


def test_an_answer_may_take_the_last_position_with_graphs_too():
    case = Case(block="modern", problems=1)
    case.decoder.prior.set_counts(torch.full((9,), 1e9).index_fill(0, torch.tensor(EOS), 0))
    case.decoder.pos_embed.num_embeddings = 70
    with as_on_a_gpu():
        ((replayed,),) = case.write(Decoding())
    assert len(replayed.ids) == 70
    assert replayed.ids == case.write(Decoding())[0][0].ids


def test_a_graph_that_gives_another_result_is_not_used(warnings):
    case, decoding = Case(), Decoding(6, beams=2, num_answers=2)
    with as_on_a_gpu(), patch.object(Graph, "replay"):
        assert_plain(case, case.write(decoding), 2, 6, [()] * 5)
    assert len(warnings) == 1
    assert "CUDA graphs do not work" in warnings[0]


@pytest.mark.parametrize("decoding", [Decoding(), Decoding(beams=2), Decoding(None, 1.0, 0.5)])
def test_a_model_that_has_diverged_is_refused(decoding):
    case = Case()
    case.decoder.pos_embed.weight[1] = torch.nan
    with pytest.raises(SemdecError, match="diverged"):
        case.write(decoding, [(3,)] * 5)


@given(st.integers(1, 2000), st.integers(1, 6))
def test_largest_is_topk(width, count):
    x = torch.randperm(3 * width, generator=torch.Generator().manual_seed(width)).view(3, -1).float()
    assert torch.equal(largest(x, min(count, width))[1], x.topk(min(count, width)).indices)
