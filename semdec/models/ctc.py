"""The CTC head (Graves et al., 2006), which spells a text byte by byte from the frames of a recording or a line.

Shapes use N for the number of packed frames.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.device.layout import Layout
from semdec.device.transfer import to_device
from semdec.models.attention import norm
from semdec.models.layers import squared_relu

BLANK = 256
"""The class that stands for no byte. Each class below it is that byte."""
NUM_CLASSES = 257

NUM_BLOCKS = 2
KERNEL_SIZE = 15
EXPANSION = 2
"""The inner width of a block's feed-forward layer, as a multiple of the model's width."""
_INITIAL_BLANK_LOGIT = 5.0  # most outputs are blanks


@dataclass(frozen=True)
class Frames:
    """`Frames` holds a vector for each time step of a batch of problems, packed."""

    values: Tensor
    layout: Layout


class ConvBlock(nn.Module):
    """A depthwise convolution over time, and then a feed-forward layer. It starts as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(width, width, KERNEL_SIZE, groups=width)
        self.up = nn.Linear(width, EXPANSION * width, bias=False)
        self.down = nn.Linear(EXPANSION * width, width, bias=False)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        return x + self.down(squared_relu(self.up(self._convolve(norm(x), layout))))

    def _convolve(self, x: Tensor, layout: Layout) -> Tensor:
        """Convolve the packed frames x (N, width) as one long sequence, with enough zeros between the samples."""
        gap = KERNEL_SIZE // 2
        rows = layout.offsets[layout.sequence_indices] + layout.positions + gap * layout.sequence_indices
        spaced = x.new_zeros(layout.num_tokens + gap * layout.num_sequences, x.shape[1])
        spaced = spaced.index_add(0, rows, layout.zero_padding(x))
        # As the height of a channels-last picture, time needs no transposing and gets a CPU's fastest kernel.
        picture = spaced[None, :, None].permute(0, 3, 1, 2)
        mixed = F.conv2d(picture, self.conv.weight[..., None], self.conv.bias, padding=(gap, 0), groups=x.shape[1])
        return mixed[0, :, :, 0].T.index_select(0, rows)


class CtcHead(nn.Module):
    """Convolution blocks over the projected frames, and a linear layer that gives each frame several outputs."""

    def __init__(self, width: int, outputs_per_frame: int) -> None:
        super().__init__()
        self.outputs_per_frame = outputs_per_frame
        self.blocks = nn.ModuleList(ConvBlock(width) for _ in range(NUM_BLOCKS))
        self.output = nn.Linear(width, outputs_per_frame * NUM_CLASSES)
        with torch.no_grad():
            self.output.bias[BLANK::NUM_CLASSES] = _INITIAL_BLANK_LOGIT

    def encode(self, x: Tensor, layout: Layout) -> Frames:
        """Run the blocks over the packed frames x (N, width)."""
        for block in self.blocks:
            x = block(x, layout)
        return Frames(norm(x), layout)

    def logits(self, frames: Frames) -> Tensor:
        """Return the logits (N * outputs_per_frame, 257) of the frames that `encode` gave, in order of time."""
        return self.output(frames.values).view(-1, NUM_CLASSES)

    def padded_log_probs(self, frames: Frames) -> Tensor:
        """Return the log-probabilities as a batch (samples, outputs, 257) in fp32, padded with certain blanks.

        That padding does not change the probability of any text.
        """
        indices, mask = frames.layout.padded_indices(slice(None), frames.layout.max_length)
        log_probs = self.logits(frames).float().log_softmax(1).view(-1, self.outputs_per_frame, NUM_CLASSES)
        return torch.where(mask[:, :, None, None], log_probs[indices], certain_blank(mask.device)).flatten(1, 2)

    def host_log_probs(self, frames: Frames) -> list[np.ndarray]:
        """Return each sample's log-probabilities (outputs, 257) on the host."""
        ends = frames.layout.offsets[1:-1] * self.outputs_per_frame
        return np.split(self.logits(frames).float().log_softmax(1).cpu().numpy(), ends.tolist())


def weights_per_frame(width: int, outputs_per_frame: int) -> int:
    """Return the number of weights that a `CtcHead` applies to each frame."""
    return width * (NUM_BLOCKS * (KERNEL_SIZE + 2 * EXPANSION * width) + outputs_per_frame * NUM_CLASSES)


def certain_blank(device: torch.device) -> Tensor:
    """Return the log-probabilities (257,) of an output that can only be a blank."""
    return torch.where(torch.arange(NUM_CLASSES, device=device) == BLANK, 0, -torch.inf)


def pool_frames(x: Tensor, layout: Layout, stride: int) -> tuple[Tensor, Layout]:
    """Average each `stride` consecutive frames of x (N, width), in fp32. A sample's last frame fills its last group."""
    if stride == 1:
        return x, layout
    pooled = layout.with_stride(stride)
    first = layout.offsets[pooled.sequence_indices] + stride * pooled.positions
    last = layout.offsets[pooled.sequence_indices + 1] - 1
    total = x.index_select(0, first).to(torch.float32)
    for shift in range(1, stride):
        total = total + x.index_select(0, torch.minimum(first + shift, last))
    return total / stride, pooled


def ctc_losses(log_probs: Tensor, lengths: np.ndarray, texts: list[bytes]) -> Tensor:
    """Return the negative log-probability of each text, given `log_probs` (outputs, samples, 257) and their lengths."""
    # With int32 labels on the host, a GPU would use cuDNN for the batches whose samples are equally long.
    labels = to_device(np.frombuffer(b"".join(texts), np.uint8).astype(np.int64), log_probs.device)
    text_lengths = list(map(len, texts))
    return F.ctc_loss(log_probs, labels, lengths.tolist(), text_lengths, BLANK, "none")  # type: ignore[arg-type]


def required_outputs(text: bytes) -> int:
    """Return the fewest outputs that can spell a text: one for each byte, and a blank between equal bytes."""
    return len(text) + sum(map(int.__eq__, text, text[1:]))


def greedy_texts(log_probs: Tensor) -> list[bytes]:
    """Return the bytes that each sample's likeliest classes spell, given (samples, outputs, 257)."""
    paths = log_probs.argmax(2).cpu()
    is_new_byte = (paths != BLANK) & (paths != F.pad(paths, (1, -1), value=BLANK))
    return [bytes(path[mask].tolist()) for path, mask in zip(paths, is_new_byte, strict=True)]
