"""What a user would do in place of the Multi30k recipe: fine-tune all of t5-small with the Hugging Face Trainer.

    python -m tests.benchmarks.fine_tune_t5 train.jsonl.gz test2016.jsonl.gz --minutes 30

With `--minutes 0` it scores t5-small as it is, which has been trained to translate news.
"""

import argparse
import gzip
import json
import tempfile
import time

import sacrebleu
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

NAME, PREFIX = "google-t5/t5-small", "translate English to German: "


def read(path):
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def fine_tune(model, tokenizer, rows, seconds, precision):
    """The rate warms up and decays by the clock, so that the schedule fits the time on any machine."""
    samples = [tokenizer(PREFIX + row["problem"], text_target=row["solution"]) for row in rows]
    started = time.monotonic()

    def spent():
        return (time.monotonic() - started) / seconds

    class Deadline(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = spent() >= 1

    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: max(0, min(spent() / 0.03, 1 - spent())))
    with tempfile.TemporaryDirectory() as out:
        arguments = TrainingArguments(
            out,
            per_device_train_batch_size=32,
            train_sampling_strategy="group_by_length",
            num_train_epochs=100,
            bf16=precision == "bf16",
            use_cpu=not torch.cuda.is_available(),
            logging_steps=100,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        collate = DataCollatorForSeq2Seq(tokenizer, model)
        trainer = Trainer(model, arguments, collate, samples, callbacks=[Deadline()], optimizers=(optimizer, schedule))
        trainer.train()
    print(f"{trainer.state.global_step} steps, {trainer.state.epoch:.2f} epochs")


def translate(model, tokenizer, problems):
    order, answers = sorted(range(len(problems)), key=lambda at: len(problems[at])), {}
    for start in range(0, len(order), 25):
        part = order[start : start + 25]
        batch = tokenizer([PREFIX + problems[at] for at in part], padding=True, return_tensors="pt").to(model.device)
        ids = model.eval().generate(**batch, num_beams=5, max_new_tokens=80)
        answers |= zip(part, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
    return [answers[at] for at in range(len(problems))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    args = parser.parse_args()
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    if args.minutes:
        fine_tune(model, tokenizer, read(args.train), 60 * args.minutes, args.precision)
    rows = read(args.test)
    answers = translate(model, tokenizer, [row["problem"] for row in rows])
    for metric in (sacrebleu.BLEU(), sacrebleu.CHRF()):
        print(metric.corpus_score(answers, [[row["solution"] for row in rows]], n_bootstrap=1000))


if __name__ == "__main__":
    main()
