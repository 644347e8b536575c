"""Building, training and evaluating from Python, and using a model that has left its run."""

import inspect
import json
import logging
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import partial

import huggingface_hub
import nbclient
import nbformat
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

import semdec
from data_prep.config import BuildConfig
from semdec import terminal
from semdec.saved.checkpoint import checkpoint_steps
from semdec.settings.commands import CompareConfig, EvalConfig
from semdec.settings.run import Config
from semdec.training.engine import end_process_group
from tests import support
from tests.ranks import Ranks
from tests.support import AS_SHARDS, BIN, ROOT, TINY, curve, prep, refusal, scores, sections, signalled_in, slow


def process_state():
    log = logging.getLogger("semdec")
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    logs = log.handlers[:], log.level, log.propagate, logging.root.handlers[:]
    return handlers, logs, dist.is_initialized(), os.environ.get("RANK"), torch.get_rng_state().tolist()


def test_calls_from_any_thread_give_the_commands_results_and_leave_nothing(
    source, encoder, brief_run, tmp_path, capsys
):
    expected = scores(capsys, run := brief_run, "--beams=2")
    end_process_group()  # which a command keeps until its process ends
    before = process_state()
    limits = {"val_fraction": 0.25, "max_target_tokens": 80}
    facts = semdec.build(source, out=tmp_path / "shards", encoder=encoder, trust_remote_code=True, **limits)
    assert facts["counts"]["kept"] == 48

    def train(name):
        return semdec.train(data=tmp_path / "shards", out=tmp_path / name, **sections(TINY), wandb={"project": None})

    with ThreadPoolExecutor(2) as threads, torch.no_grad():
        results = [train("main"), *threads.map(train, ["one", "two"])]
        found = threads.submit(semdec.evaluate, results[1]["out"], beams=2, best=False).result()
    assert process_state() == before
    assert [curve(tmp_path / name) for name in ("main", "one", "two")] == [curve(run)] * 3
    assert (results[0]["step"], results[0]["val_nll"]) == (6, curve(run)[-1]["val_nll"])
    assert {name: found[name] for name in expected} == expected
    assert capsys.readouterr().out == ""


def test_bad_input_raises_and_does_not_exit(shards, source, tmp_path):
    for call, cause in (
        (lambda: semdec.train(data=shards, train={"step": 3}), "Did you mean --train.steps"),
        (lambda: semdec.train(data=shards, train={"lr": "high"}), "lr"),
        (lambda: semdec.train(data=[shards, tmp_path]), "--data is"),
        (lambda: semdec.train(data=shards, out=source / "run", **sections(TINY)), "Check the path"),
        (lambda: semdec.evaluate(tmp_path), "no trained model"),
        (lambda: semdec.train(data=shards, train=3), "Did you mean --train."),
        (lambda: semdec.build(source, columns={"answer": "a"}), "unknown flag --columns.answer"),
        (lambda: semdec.train(train={"sampled_rows": True}), "no switch"),
        (lambda: semdec.build(), "nothing to build from"),
        (lambda: semdec.evaluate({"out": "runs/default"}), "a dict is no run"),
        (lambda: semdec.evaluate(tmp_path, batch_size=0), "--batch_size is 0"),
        (lambda: semdec.compare(), "no run to compare"),
        (lambda: semdec.load(tmp_path, revision="v1"), "is no hub id"),
    ):
        with pytest.raises(semdec.SemdecError, match=cause):
            call()


def test_an_interrupt_saves_the_run_and_the_same_call_resumes(shards, run, tmp_path):
    with signalled_in(3, signal.SIGINT), pytest.raises(KeyboardInterrupt):
        semdec.train(data=shards, out=tmp_path, **sections(TINY))
    semdec.train(data=shards, out=tmp_path, **sections(TINY))
    assert curve(tmp_path) == curve(run)


@pytest.mark.parametrize(("key", "last"), [("loss", 3), slow("val_nll", 4), slow("loss", 6)])
def test_a_callback_hears_each_line_and_ends_the_run_at_its_step(shards, run, tmp_path, key, last):
    def callback(line):
        heard.append(line)
        return (line["step"] == last and key in line) or 17  # only True ends it

    heard, settings = [], sections(TINY, {"data": shards, "out": tmp_path, "train.eval_every": 4})
    result = semdec.train(**settings, callback=callback)
    assert (result["step"], result["metrics"]) == (last, heard)
    assert json.loads((tmp_path / "model/config.json").read_text())["step"] == last
    semdec.train(**settings)
    assert [line for line in curve(tmp_path) if "loss" in line] == curve(run)[:-1]


def test_a_callbacks_error_comes_after_a_save(shards, tmp_path):
    with pytest.raises(ZeroDivisionError):
        semdec.train(data=shards, out=tmp_path, **sections(TINY), callback=lambda line: 1 / (line["step"] - 2))
    assert checkpoint_steps(tmp_path) == [2]


def test_a_callback_that_calls_semdec_is_refused_and_does_not_wait_for_ever(shards, run, tmp_path):
    with pytest.raises(semdec.SemdecError, match="a callback cannot"):
        semdec.train(data=shards, out=tmp_path, **sections(TINY), callback=lambda _: semdec.evaluate(run))


def train_until_step_2(shards, out):
    callback = (lambda line: line["step"] == 2) if os.environ["RANK"] == "0" else None
    assert semdec.train(data=shards, out=out, **sections(TINY), callback=callback)["step"] == 2
    os._exit(0)


def test_rank_0s_callback_ends_the_run_on_all_ranks(shards, tmp_path):
    with Ranks(2, "train", prepare=partial(train_until_step_2, shards, tmp_path)) as job:
        codes, logs = job.finish()
    assert codes == [0, 0], logs
    assert checkpoint_steps(tmp_path) == [2]


def test_compare_returns_the_figures_of_its_table(shards, run, tmp_path, capsys, monkeypatch):
    other = support.train(shards, tmp_path / "other", {"train.lr": 0.01})
    monkeypatch.chdir(tmp_path)
    first, second = semdec.compare([run, other], trust_remote_code=True)
    assert not (tmp_path / "report.html").exists()
    losses = [semdec.evaluate(one)["nll"] for one in (run, other)]
    assert [first["nll"], second["nll"]] == pytest.approx(losses)
    assert (first["against_first"], second["against_first"]) == (None, pytest.approx(losses[1] - losses[0]))
    assert (second["arm"], second["runs"]) == ("train.lr=0.01", [str(other)])
    low, high = second["intervals"]["against_first"]
    assert support.compared(capsys, run, other)[0]["against the first"][1].endswith(f"[{low:+.3f}, {high:+.3f}]")


@pytest.mark.parametrize(
    ("function", "settings"),
    [("build", BuildConfig), ("train", Config), ("evaluate", EvalConfig), ("compare", CompareConfig)],
)
def test_a_function_names_every_setting_of_its_command(function, settings):
    named = inspect.getfullargspec(getattr(semdec, function)).kwonlyargs
    assert set(named) - {"trust_remote_code", "config", "deepspeed", "callback", "metrics"} == {
        f.name for f in fields(settings)
    }


def test_a_long_call_shows_progress_with_no_logging_set_up(run, monkeypatch, caplog, capsys):
    model = semdec.load(run, trust_remote_code=True)
    caplog.set_level(logging.NOTSET, "semdec")
    monkeypatch.setattr(terminal, "PROGRESS_LINE_SECONDS", 0)
    model.generate(["fox"] * 3, max_new_tokens=1), model.score(["fox"], ["hen"]), model.embed_solutions(["a", "b"])
    shown = capsys.readouterr().err
    assert all(line in shown for line in ("Answering: 3 of 3", "Scoring: 1 of 1", "Embedding: 2 of 2"))


@pytest.mark.slow
def test_the_example_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "examples/vectors.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell("print(found['whole_match'])"))
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    printed = "".join(output.text for output in notebook.cells[-1].outputs)  # the kernel may send a line in parts
    assert float(printed) > 0.5


def test_a_models_folder_alone_is_enough_to_score_it_and_tune_it(source, encoder, run, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    shards = support.build(source, tmp_path / "shards", shutil.copytree(encoder, tmp_path / "encoder"), *AS_SHARDS)
    model = (support.train(shards, tmp_path / "run") / "model").rename(tmp_path / "shared")
    (tmp_path / "encoder").rename(model / "encoder")
    shutil.rmtree(shards)
    assert f"--like {model}" in refusal(capsys, support.semdec, "eval", model)
    prep("build", source, "--like", model, "--out", tmp_path / "new", "--trust_remote_code", *AS_SHARDS)
    assert scores(capsys, model, "--data", tmp_path / "new") == scores(capsys, run)  # it is the same set again
    tuned = support.train(tmp_path / "new", tmp_path / "tuned", {"init_from": model, "train.lr": 0})
    answers = [semdec.load(one, trust_remote_code=True).generate("fox", max_new_tokens=5) for one in (tuned, run)]
    assert answers[0] == answers[1]


def test_a_hub_id_names_a_model_unless_a_folder_has_that_name(run, overfitted_run, tmp_path, monkeypatch, capsys):
    commit = "1" * 40
    for name, model in (("me--mine", run / "model"), ("me--bert", ROOT / "tests/saved/format1/encoder")):
        shutil.copytree(model, tmp_path / f"models--{name}/snapshots/{commit}")
        (tmp_path / f"models--{name}/refs").mkdir()
        (tmp_path / f"models--{name}/refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    assert scores(capsys, "me/mine") == scores(capsys, run)
    shutil.copytree(overfitted_run / "model", tmp_path / f"models--me--mine/snapshots/{'2' * 40}")
    (tmp_path / "models--me--mine/refs/v2").write_text("2" * 40)
    tagged, local = (
        semdec.load("me/mine", revision="v2", trust_remote_code=True),
        semdec.load(overfitted_run, trust_remote_code=True),
    )
    assert tagged.score("fox", "hen") == local.score("fox", "hen")
    for name, cause in (("me/bert", "not a semdec model"), ("me/none", "no folder here")):
        with pytest.raises(semdec.SemdecError, match=cause):
            semdec.load(name)
    shutil.copytree(overfitted_run / "model", tmp_path / "me/mine")
    assert scores(capsys, "me/mine") == scores(capsys, overfitted_run)


@pytest.mark.parametrize("kind", ["both", "none"])
def test_trained_weights_load_into_the_pytorch_modules(kind, source, encoder, tmp_path):
    shards = support.build(source, tmp_path / "shards", encoder, "--max_target_tokens=40")
    run = support.train(shards, tmp_path / "run", {"model.conditioning": kind})
    tokenizer = AutoTokenizer.from_pretrained(encoder, trust_remote_code=True)
    module = semdec.SemanticConditionedDecoder if kind == "both" else semdec.DecoderNoConditioning
    decoder = module(AutoModel.from_pretrained(encoder, trust_remote_code=True), tokenizer, 32, 4, 2, 40).eval()
    decoder.load_state_dict(load_file(run / "model/model.safetensors"))
    batch = tokenizer(["red fox"], return_tensors="pt")
    target = torch.tensor([decoder.bos_id, *tokenizer("It is 3.")["input_ids"], decoder.eos_id])
    logits = decoder(batch["input_ids"], batch["attention_mask"], target[None, :-1])[0]
    expected = semdec.load(run, trust_remote_code=True).score("red fox", "It is 3.")[0]
    assert logits.log_softmax(1).gather(1, target[1:, None]).sum().item() == pytest.approx(expected, rel=1e-5)


def test_the_default_encoder_names_its_transformers_before_any_download(source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("semdec.encoders.text.version", lambda _: "5.0.0")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "needs transformers 4" in refusal(capsys, prep, "build", source, "--out", tmp_path / "shards")


def test_the_word_problems_come_from_their_repositorys_own_files(tmp_path):
    for fold in range(5):
        (folder := tmp_path / f"cv_mawps/fold{fold}").mkdir(parents=True)
        record = f'"Take number0 , then number1 of {fold} .",7 2.5,- number0 number1,4.5,"[1, 2]"'
        (folder / "dev.csv").write_text(f"Question,Numbers,Equation,Answer,group_nums\n{record}\n")
    subprocess.run([BIN / "python", ROOT / "examples/equations.py", "split", tmp_path, folder.parent], check=True)
    texts = {"problem": "Take number0 , then number1 of 0 .", "solution": "- number0 number1"}
    row = json.loads((tmp_path / "mawps-test.jsonl").read_text())
    assert row == texts | {"numbers": [7, 2.5], "answer": 4.5, "fold": 0}
