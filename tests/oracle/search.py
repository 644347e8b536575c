"""The plain version of beam search: lists, and the whole decoder for every token."""

import torch


def plain_search(log_probabilities, width, steps, eos, start=()):
    """The `width` best answers, as (ids, total). `log_probabilities` takes beams of ids, and gives (beams, V)."""

    def mean(beam):
        return beam[1] / len(beam[0])

    beams, ended = [((), 0.0)], []
    for position in range(len(start) + steps):
        scores = log_probabilities([ids for ids, _ in beams]).tolist()
        longer = [
            ((*ids, token), total + score)
            for (ids, total), own in zip(beams, scores, strict=True)
            for token, score in enumerate(own)
            if score > -torch.inf and (position >= len(start) or token == start[position])
        ]
        longer.sort(key=lambda beam: -beam[1])
        ended = sorted(ended + [beam for beam in longer[:width] if beam[0][-1] == eos], key=mean, reverse=True)[:width]
        beams = [beam for beam in longer if beam[0][-1] != eos][:width]
        if len(ended) == width and mean(ended[-1]) >= mean(beams[0]):
            break
    return (ended + beams)[:width]
