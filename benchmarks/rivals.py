"""The usual alternative to semdec is to fine-tune the model with the Hugging Face Trainer, fully or with LoRA."""

import copy
import tempfile
import time

import peft
import torch
import transformers

from benchmarks.measure import DEVICE

BATCH, LORA_RANK = 32, 16

_IS_TRANSFORMERS_4 = hasattr(transformers.TrainingArguments, "group_by_length")
GROUPING = {"group_by_length": True} if _IS_TRANSFORMERS_4 else {"train_sampling_strategy": "group_by_length"}


class Baseline:
    """A `Baseline` is a pretrained model that is fine-tuned on the task.

    It is either an encoder-decoder such as T5, or a causal model that generates the solution on the line after the
    problem.
    """

    def __init__(self, name, prefix, lora, training_batch=BATCH):
        config = transformers.AutoConfig.from_pretrained(name)
        config.dropout_rate = 0.0  # T5's dropout does not help in about one epoch, and is slow on a CPU.
        self.is_causal = not config.is_encoder_decoder
        self.prefix = prefix
        self.training_batch = training_batch
        model_class = transformers.AutoModelForCausalLM if self.is_causal else transformers.AutoModelForSeq2SeqLM
        self.model = model_class.from_pretrained(name, config=config, dtype=torch.float32).to(DEVICE)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.collate = transformers.DataCollatorForSeq2Seq(self.tokenizer)
        if lora:
            adapters = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
            self.model = peft.get_peft_model(self.model, adapters)

    def tune(self, rows, lr, precision, started, snapshot_seconds):
        """Fine-tune until the last of `snapshot_seconds`, and return the actual time and the weights at each of them.

        Times count from `started`. The learning rate follows the clock, so that the schedule fits on any machine.
        """
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        snapshots = []

        def time_used():
            """Return the share of the time budget that has passed."""
            return (time.monotonic() - started) / snapshot_seconds[-1]

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if (seconds := time.monotonic() - started) >= snapshot_seconds[len(snapshots)]:
                    snapshots.append((seconds, {name: weight.detach().clone() for name, weight in trained.items()}))
                control.should_training_stop = len(snapshots) == len(snapshot_seconds)

        samples = [self._sample(row) for row in rows]
        setup_share = time_used()
        optimizer = torch.optim.AdamW(trained.values(), lr=lr, weight_decay=0.01, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda _: max(0, min((time_used() - setup_share) / 0.05, 1 - time_used()))
        )
        with tempfile.TemporaryDirectory() as out:
            arguments = transformers.TrainingArguments(
                out,
                per_device_train_batch_size=self.training_batch,
                **GROUPING,
                num_train_epochs=10_000,
                bf16=precision == "bf16",
                use_cpu=DEVICE.type == "cpu",
                remove_unused_columns=False,
                logging_steps=100,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            trainer = transformers.Trainer(
                self.model, arguments, self.collate, samples, callbacks=[Clock()], optimizers=(optimizer, schedule)
            )
            trainer.train()
        return snapshots

    def with_weights(self, weights):
        """Return a copy for inference with the given weights. LoRA adapters are merged, so that they cost nothing."""
        other = copy.copy(self)
        other.model = copy.deepcopy(self.model).eval()
        other.model.load_state_dict(weights, strict=False)
        if isinstance(other.model, peft.PeftModel):
            other.model = other.model.merge_and_unload()
        return other

    @torch.no_grad()
    def loss(self, rows):
        """Return the loss on the solutions, in nats per token."""
        samples = sorted(map(self._sample, rows), key=lambda sample: len(sample["input_ids"]))
        total = tokens = 0
        for start in range(0, len(samples), BATCH):
            batch = self.collate(samples[start : start + BATCH]).to(DEVICE)
            count = int((batch["labels"] != -100).sum())
            total += count * float(self.model(**batch).loss)
            tokens += count
        return total / tokens

    def answers(self, problems, beams, max_new_tokens):
        order = sorted(range(len(problems)), key=lambda i: len(problems[i]))
        answers = {}
        side = "left" if self.is_causal else "right"
        for start in range(0, len(order), BATCH):
            indices = order[start : start + BATCH]
            prompts = [self._prompt(problems[i]) for i in indices]
            batch = self.tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt").to(DEVICE)
            ids = self.model.generate(**batch, num_beams=beams, do_sample=False, max_new_tokens=max_new_tokens)
            ids = ids[:, batch["input_ids"].shape[1] :] if self.is_causal else ids
            answers |= zip(indices, self.tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
        return [answers[i] for i in range(len(problems))]

    def _prompt(self, problem):
        return self.prefix + problem + ("\n" if self.is_causal else "")

    def _sample(self, row):
        prompt = self.tokenizer(self._prompt(row["problem"]))["input_ids"]
        answer = [*self.tokenizer(row["solution"], add_special_tokens=False)["input_ids"], self.tokenizer.eos_token_id]
        if self.is_causal:
            return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
        return {"input_ids": prompt, "labels": answer}
