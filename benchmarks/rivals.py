"""What a user would do in place of semdec: tune the model itself with the Hugging Face Trainer, whole or with LoRA."""

import copy
import tempfile
import time

import peft
import torch
import transformers

from benchmarks.measure import DEVICE

BATCH, LORA_RANK = 32, 16

_IS_OLD = hasattr(transformers.TrainingArguments, "group_by_length")  # transformers 4
GROUPING = {"group_by_length": True} if _IS_OLD else {"train_sampling_strategy": "group_by_length"}


class Rival:
    """An encoder-decoder such as T5, or a causal model, which gets the solution on the line after the problem."""

    def __init__(self, name, prefix, lora, training_batch=BATCH):
        config = transformers.AutoConfig.from_pretrained(name)
        config.dropout_rate = 0.0  # T5's. A run of about one epoch has no use for it, and on a CPU it is slow
        self.is_causal, self.prefix, self.training_batch = not config.is_encoder_decoder, prefix, training_batch
        kind = transformers.AutoModelForCausalLM if self.is_causal else transformers.AutoModelForSeq2SeqLM
        self.model = kind.from_pretrained(name, config=config, dtype=torch.float32).to(DEVICE)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.collate = transformers.DataCollatorForSeq2Seq(self.tokenizer)
        if lora:
            adapters = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
            self.model = peft.get_peft_model(self.model, adapters)

    def tune(self, rows, lr, precision, started, moments):
        """Until the last of these seconds after `started`. Returns the seconds and the trained weights at each.

        The rate warms up and decays by the clock, so that the schedule fits the time on any machine.
        """
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        snapshots = []

        def spent():
            return (time.monotonic() - started) / moments[-1]

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if (seconds := time.monotonic() - started) >= moments[len(snapshots)]:
                    snapshots.append((seconds, {name: weight.detach().clone() for name, weight in trained.items()}))
                control.should_training_stop = len(snapshots) == len(moments)

        samples, first = [self._sample(row) for row in rows], spent()
        optimizer = torch.optim.AdamW(trained.values(), lr=lr, weight_decay=0.01, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda _: max(0, min((spent() - first) / 0.05, 1 - spent()))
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
        """A rival of its own for answering, with any adapters merged so that they cost nothing."""
        other = copy.copy(self)
        other.model = copy.deepcopy(self.model).eval()
        other.model.load_state_dict(weights, strict=False)
        if isinstance(other.model, peft.PeftModel):
            other.model = other.model.merge_and_unload()
        return other

    @torch.no_grad()
    def loss(self, rows):
        """In nats per token of the solutions."""
        samples = sorted(map(self._sample, rows), key=lambda sample: len(sample["input_ids"]))
        total = tokens = 0
        for start in range(0, len(samples), BATCH):
            batch = self.collate(samples[start : start + BATCH]).to(DEVICE)
            count = int((batch["labels"] != -100).sum())
            total, tokens = total + count * float(self.model(**batch).loss), tokens + count
        return total / tokens

    def answers(self, problems, beams, max_new_tokens):
        order, found = sorted(range(len(problems)), key=lambda at: len(problems[at])), {}
        side = "left" if self.is_causal else "right"
        for start in range(0, len(order), BATCH):
            part = order[start : start + BATCH]
            prompts = [self._prompt(problems[at]) for at in part]
            batch = self.tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt").to(DEVICE)
            ids = self.model.generate(**batch, num_beams=beams, do_sample=False, max_new_tokens=max_new_tokens)
            ids = ids[:, batch["input_ids"].shape[1] :] if self.is_causal else ids
            found |= zip(part, self.tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
        return [found[at] for at in range(len(problems))]

    def _prompt(self, problem):
        return self.prefix + problem + "\n" * self.is_causal

    def _sample(self, row):
        prompt = self.tokenizer(self._prompt(row["problem"]))["input_ids"]
        answer = [*self.tokenizer(row["solution"], add_special_tokens=False)["input_ids"], self.tokenizer.eos_token_id]
        if self.is_causal:
            return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
        return {"input_ids": prompt, "labels": answer}
