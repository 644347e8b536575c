"""The strongest baseline for a step is the Hugging Face Trainer with ZeRO-2, stored features and length grouping.

On a GPU, its model is compiled.
"""

import json
import os
import tempfile
from functools import partial

import torch
import torch.nn.functional as F
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.measure import ON_GPU, clock, reset_peak_memory
from benchmarks.rivals import GROUPING
from tests.oracle.step import pad
from tests.ranks import free_port
from tests.support import ROOT


class WithLoss(torch.nn.Module):
    """`WithLoss` wraps the decoder for the Trainer, and records the total loss and each batch's padded shape."""

    def __init__(self, decoder, embedding_matrix):
        super().__init__()
        self.decoder = decoder
        self.embedding_matrix = embedding_matrix
        # Compile only the loss. The Trainer's option would also compile the bookkeeping in `forward`.
        self.summed_nll = torch.compile(self.summed_nll, dynamic=True, disable=not ON_GPU)
        self.reset()

    def reset(self):
        self.nll, self.shapes = 0, []

    def summed_nll(self, a, b, source_mask, input_ids, labels):
        logits = self.decoder(a, b, source_mask, input_ids, self.embedding_matrix)
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")

    def forward(self, a, b, source_mask, input_ids, labels, num_items_in_batch=None, **_):
        nll = self.summed_nll(a, b, source_mask, input_ids, labels)
        self.nll += nll.detach()
        self.shapes.append((*source_mask.shape, labels.shape[1] + 1))
        return {"loss": nll / num_items_in_batch}


def collate(samples, dtype):
    a, _ = pad([sample["a.npy"] for sample in samples], dtype)
    b, source_mask = pad([sample["b.npy"] for sample in samples], dtype)
    target, target_mask = pad([sample["input_ids"] for sample in samples], torch.long)
    labels = target.masked_fill(~target_mask, -100)[:, 1:]
    return {"a": a, "b": b, "source_mask": source_mask, "input_ids": target[:, :-1], "labels": labels}


def run_trainer(decoder, embedding_matrix, samples, batch_size, micro_batch, epochs):
    """Train, and return the last epoch's seconds, its loss per token, and the shape of each of its padded batches.

    A shape is (samples, source length, target length).
    """
    model, times = WithLoss(decoder, embedding_matrix), {}

    class Stopwatch(TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            model.reset()
            reset_peak_memory()
            times["start"] = clock()

        def on_epoch_end(self, *_, **__):
            times["end"] = clock()

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    settings = json.loads((ROOT / "ds_configs/zero2.json").read_text()) | dict.fromkeys(automatic, "auto")
    settings["zero_optimization"] |= {"overlap_comm": True, "reduce_bucket_size": 16_000_000}
    settings["fp16"] = {"enabled": False}  # or transformers 4 casts the inputs to it
    with tempfile.TemporaryDirectory() as out:
        arguments = TrainingArguments(
            out,
            deepspeed=settings,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=batch_size // micro_batch,
            **GROUPING,
            num_train_epochs=epochs,
            learning_rate=0,
            optim="adamw_torch_fused",
            bf16=embedding_matrix.dtype == torch.bfloat16,
            use_cpu=not ON_GPU,
            dataloader_num_workers=4 * ON_GPU,
            dataloader_persistent_workers=ON_GPU,
            dataloader_pin_memory=ON_GPU,
            remove_unused_columns=False,
            logging_strategy="no",
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = [sample | {"input_ids": sample["target.npy"]} for sample in samples]
        trainer = Trainer(
            model, arguments, partial(collate, dtype=embedding_matrix.dtype), rows, callbacks=[Stopwatch()]
        )
        trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == 2
    assert decoder.output_proj.weight.dtype == embedding_matrix.dtype
    tokens = sum(len(row["input_ids"]) - 1 for row in rows)
    return times["end"] - times["start"], float(model.nll) / tokens, model.shapes
