"""One token of many beam searches, on the device. A greedy or a sampled answer is a search with one beam.

A step changes its tensors in place and never waits for the device, so it can be replayed as a CUDA graph.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.inference.next_token import CopyInputs, TokenSelector
from semdec.models.attention import Attend, rotated
from semdec.models.copying import next_match_features
from semdec.models.decoder import Context, Decoder
from semdec.settings.commands import Decoding

_UNFINISHED = -1e9  # added to the rank of an answer that the limit has cut, which puts it after all others
_BY_PLACE = {"cache": 3, "tokens": 1, "totals": 1, "paths": 2, "ended_paths": 2}  # the dimension that is T


@dataclass(frozen=True)
class BeamSearch:
    """N searches of W beams, with room for T places. Place 0 is the prefix, and place 1 is BOS.

    What is written at a place stays in the slot of the beam that wrote it. A beam is a path through those slots,
    so when it goes on from another, only that path is copied, and never the cache.
    """

    place: Tensor
    """(N,): of the next input, the same for all."""
    limit: Tensor
    """(N,): the most tokens to write."""
    seed: Tensor
    memory: Tensor
    """(N, 2 * layers, heads, S, D): the keys and values of the problem,"""
    real: Tensor
    """(N, S): which of its rows are no padding,"""
    copy_keys: Tensor
    source: Tensor
    """and what a copy head needs of them. Without one, both are empty."""
    matches: Tensor
    """(N, W, 2, S): the state of each beam's marks, if the head knows any."""
    cache: Tensor
    """(N, 2 * layers, heads, T, W, D)"""
    tokens: Tensor
    """(N, T, W): each slot's token. One that is yet to be written is -1, or the one that it must be."""
    totals: Tensor
    """(N, T, W): the log-probability of each slot's path."""
    paths: Tensor
    """(N, W, T): each beam's slots, or -1. The beams are in order, the likeliest first."""
    ended_paths: Tensor
    ended: Tensor
    """(N, W, 4): the best answers so far, in order. Each has its rank, its length, and its last token and total."""
    done: Tensor

    @staticmethod
    def of(
        decoder: Decoder,
        context: Context,
        rows: int,
        beams: int,
        problems: Tensor,
        given: Tensor,
        limit: Tensor,
        seed: Tensor,
    ) -> "BeamSearch":
        """One for each of these problems of the context, padded to this many `rows`, with its `given` tokens (N, T)."""
        slots, real = context.layout.slots(problems, rows)
        parts = [x for layer in decoder.layers for x in layer.multihead_attn.keys_and_values(context.memory)]
        memory = torch.stack([x[slots].transpose(1, 2) for x in parts], 1)
        copy_keys, source = memory.new_empty(len(slots), 0), slots[:, :0]
        if decoder.copy_head and context.source is not None:
            copy_keys, source = decoder.copy_head.key(context.memory)[slots], context.source[slots].long()
        count, sides, heads, _, width = memory.shape
        room = given.shape[1]
        totals = memory.new_full((count, room, beams), -torch.inf, dtype=torch.float64)
        paths, ended = slots.new_full((count, beams, room), -1), totals.new_ones(count, beams, 4)
        totals[:, 1, 0], paths[:, :, 1], ended[:, :, 0] = 0, 0, -torch.inf
        matches = real.new_zeros(count, beams, 2, rows * decoder.config.has_match_features, dtype=torch.uint8)
        searches = BeamSearch(
            *(torch.zeros_like(limit), limit, seed, memory, real, copy_keys, source, matches),
            *(memory.new_zeros(count, sides, heads, room, beams, width), given[:, :, None].repeat(1, 1, beams), totals),
            *(paths, paths.clone(), ended, real.new_zeros(count)),
        )
        if context.prefix is not None:
            paths[:, :, 0] = 0
            searches.advance(decoder, context.prefix[problems].repeat_interleave(beams, 0), seen=1)
        searches.place.add_(1)
        return searches

    @property
    def room(self) -> int:
        return self.tokens.shape[1]

    def take(self, other: "BeamSearch") -> None:
        torch._foreach_copy_([*vars(self).values()], [*vars(other).values()])

    def grown(self, room: int) -> "BeamSearch":
        def padded(name: str, at: int) -> Tensor:
            x = getattr(self, name)
            return F.pad(
                x, [0, 0] * (x.dim() - 1 - at) + [0, room - self.room], value=0 if x.is_floating_point() else -1
            )

        return replace(self, **{name: padded(name, at) for name, at in _BY_PLACE.items()})

    def shrunk(self, count: int, holes: Tensor, movers: Tensor) -> "BeamSearch":
        """The first `count`, once these later ones have taken the places of those."""
        for x in vars(self).values():
            x[holes] = x[movers]
        return BeamSearch(**{name: x[:count] for name, x in vars(self).items()})

    def advance(self, decoder: Decoder, x: Tensor, seen: int, match_features: Tensor | None = None) -> Tensor:
        """The hidden states (N * W, d_model) after these inputs. They attend to the first `seen` places."""
        count, beams, _ = self.paths.shape
        place, slots = self.place[:1], torch.arange(beams, device=x.device)
        on_path, rope = (self.paths[:, :, :seen, None] == slots).flatten(2), decoder.rope(place)
        own_mask, memory_mask = (_as_bias(mask, x)[:, None] for mask in (on_path, self.real[:, None]))
        if decoder.copy_head and match_features is not None:
            memory_mask = memory_mask + decoder.copy_head.attention_bias(match_features, x.dtype)

        def by_search(x: Tensor) -> Tensor:
            return x.unflatten(0, (count, beams)).transpose(1, 2)

        def to_memory(q: Tensor, k: Tensor, v: Tensor, mask: Tensor = memory_mask) -> Tensor:
            return F.scaled_dot_product_attention(by_search(q), k, v, mask).transpose(1, 2).flatten(0, 1)

        def to_self(keys: Tensor, values: Tensor) -> Attend:
            def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                keys.index_copy_(2, place, by_search(k)[:, :, None])
                values.index_copy_(2, place, by_search(v)[:, :, None])
                return to_memory(q, keys[:, :, :seen].flatten(2, 3), values[:, :, :seen].flatten(2, 3), own_mask)

            return rotated(attend, rope)

        for at, layer in enumerate(decoder.layers):
            own, memory = (kept[:, 2 * at : 2 * at + 2].unbind(1) for kept in (self.cache, self.memory))
            x = layer(x, to_self(*own), to_memory, memory)
        return decoder.output_norm(x)

    def step(self, selector: TokenSelector, decoding: Decoding, seen: int, has_given: bool = False) -> None:
        """Write one more token. Only if some search `has_given` one for it are those looked at."""
        (count, beams, _), place, decoder = self.paths.shape, self.place[:1], selector.decoder
        inputs, match_features, matches = self.tokens.index_select(1, place)[:, 0], None, self.matches
        if decoder.config.has_match_features:
            match_features, matches = next_match_features(matches, inputs, self.source, self.real)
        hidden = self.advance(
            decoder, decoder.embed(inputs.flatten(), place - 1, selector.head.embedding_matrix), seen, match_features
        )
        source = CopyInputs(self.copy_keys, self.source, self.real, match_features)
        forced = self.tokens.index_select(1, place + 1).view(-1, 1) if has_given else None
        scores, tokens = selector.options(hidden, source, decoding, self.seed, place - 1, forced)

        # Each beam has one way to end, so twice as many options as beams leave enough that go on.
        totals, options = (scores + self.totals.index_select(1, place).view(-1, 1)).view(count, -1).topk(2 * beams)
        tokens, parents = tokens.view(count, -1).gather(1, options), options // scores.shape[1]
        paths = _of(self.paths, parents)
        is_eos, at_limit = tokens == selector.ids.eos, self.place >= self.limit

        ends = is_eos & (torch.arange(2 * beams, device=place.device) < beams)
        ranks = torch.where(ends, totals / place, (totals + _UNFINISHED).where(at_limit[:, None] & ~is_eos, -torch.inf))
        ranks = ranks.masked_fill(self.done[:, None], -torch.inf)
        answers = torch.cat([self.ended, torch.stack([ranks, place.expand_as(ranks), tokens, totals], 2)], 1)
        best = answers[:, :, 0].argsort(dim=1, descending=True, stable=True)[:, :beams]
        self.ended.copy_(_of(answers, best))
        self.ended_paths.copy_(_of(torch.cat([self.ended_paths, paths], 1), best))

        totals, going = totals.masked_fill(is_eos, -torch.inf).topk(beams)
        self.done.logical_or_(at_limit | ~(totals[:, 0] / place > self.ended[:, -1, 0]))  # NaN ends it too
        self.place.add_(1)
        self.tokens.index_copy_(1, place, tokens.gather(1, going)[:, None])
        self.totals.index_copy_(1, place, totals[:, None])
        self.paths.copy_(_of(paths, going))
        self.paths.index_copy_(2, place, torch.arange(beams, device=place.device).expand(count, -1)[:, :, None])
        if match_features is not None:
            self.matches.copy_(_of(matches.flatten(2), parents.gather(1, going)).view_as(matches))

    def answers(self, which: Tensor) -> Tensor:
        """(n, W, 2, T) of these searches: each ended answer's tokens and their totals, and then -1."""
        ended, paths, places = self.ended[which], self.ended_paths[which], torch.arange(self.room, device=which.device)
        slots = torch.stack([self.tokens[which].mT, self.totals[which].mT], 2)
        on_paths = slots.gather(1, paths[:, :, None].clamp(min=0).expand(-1, -1, 2, -1)).roll(-2, 3)
        last = (ended[:, :, 1] - 1).where(ended[:, :, 0] > -torch.inf, -1)[:, :, None, None]
        return on_paths.where(places < last, ended[:, :, 2:, None].where(places == last, -1))


def _of(x: Tensor, which: Tensor) -> Tensor:
    """(N, K, M): these rows (N, K) of each search's."""
    return x.gather(1, which[:, :, None].expand(-1, -1, x.shape[2]))


def _as_bias(mask: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(()).where(mask, -torch.inf)
