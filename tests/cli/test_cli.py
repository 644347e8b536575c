import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from data_prep.config import BuildConfig
from semdec import __version__
from semdec.cli.parser import Parser
from semdec.cluster.world import World
from semdec.settings.flags import from_flags
from semdec.settings.run import TrainConfig
from semdec.training.configure import PRESETS, build_run_config, merge_config_layers
from semdec.training.ds_config import read_ds_config
from tests.oracle.step import read_split
from tests.support import ROOT, TINY, curve, flags, metrics, prep, refusal, semdec, train, train_flags


@pytest.mark.parametrize("command", ["semdec train", "semdec eval", "semdec generate", "data_prep build", "data_prep"])
def test_help_imports_neither_torch_nor_deepspeed(command):
    args = [sys.executable, "-X", "importtime", "-m", *command.split(), "--help"]
    result = subprocess.run(args, capture_output=True, text=True, check=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "usage:" in result.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "deepspeed", "transformers"}


@pytest.mark.parametrize("program", [semdec, prep])
def test_the_version_is_that_of_the_changelogs_first_section(program, capsys):
    program("--version")
    assert capsys.readouterr().out == f"semdec {__version__}\n"
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == __version__


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"train.step": 3}, "Did you mean --train.steps?"),
        ({"train.ema": 1}, "unknown flag --train.ema.\n"),
        ({"lr": 1}, "Did you mean --train.lr?"),
        ({"wandb": "project"}, "Did you mean --wandb.project?"),
        ({"model.nhead": 5}, "--model.nhead 5 does not divide --model.d_model 32"),
        ({"y_encoder.num_heads": 5}, "Pass --y_encoder.num_heads 4"),
        ({"model.d_model": 1000000}, "do not fit in this machine"),
        ({"model.num_decoder_layers": 10**9}, "less than 4096"),
        ({"train.batch_size": -1}, "--train.batch_size is -1"),
        ({"model.block": "modern", "model.nhead": 32}, "a multiple of 64"),
        ({"train.lr": "fast"}, "train.lr"),
        ({"train.lr": "nan"}, "--train.lr is nan"),
        ({"model.conditioning": "all"}, "a_only"),
        ({"train.sampled_rows": -1}, "--train.sampled_rows is -1"),
        ({"train.sampled_rows": 9, "model.head": "untied"}, "Pass --train.sampled_rows 0"),
        ({"train.precision": "fp16"}, "bf16"),
        ({"data": "no/shards"}, "semdec-prep build"),
        ({"deepspeed": "no.json"}, "no.json"),
        ({"config": "no.yaml"}, "no.yaml"),
        ({"init_from": ""}, "--init_from is empty"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(shards, tmp_path, capsys, setting, expected):
    assert expected in refusal(capsys, train, shards, tmp_path / "run", setting)
    assert not (tmp_path / "run").exists()


def test_live_training_needs_the_trust_flag_of_its_own(live_shards, tmp_path, capsys):
    assert "--trust_remote_code" in refusal(capsys, train, live_shards, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_batch_smaller_than_the_number_of_ranks_is_refused(shards, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert "Pass --train.batch_size 8 or more" in refusal(capsys, train, shards, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("config_first", [True, False])
def test_flags_beat_the_config_file_in_any_order(shards, tmp_path, config_first):
    (tmp_path / "my.yaml").write_text("train: {steps: 5, weight_decay: 2e-2}")
    parts = ["--config", tmp_path / "my.yaml"], train_flags(shards, tmp_path / "run", {"train.steps": 1})
    semdec("train", *parts[not config_first], *parts[config_first])
    resolved = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["train"]
    assert (resolved["steps"], resolved["weight_decay"]) == (1, 0.02)


def test_a_config_file_may_use_a_tilde_and_its_steps_do_not_beat_epochs_in_silence(
    shards, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my.yaml").write_text("out: ~/run")
    semdec("train", "--data", shards, "--config", tmp_path / "my.yaml", *flags(TINY), "--train.epochs=9")
    assert len(metrics(tmp_path / "run")) == 6
    assert "warning: train.steps beats train.epochs" in capsys.readouterr().err
    semdec("train", "--config", tmp_path / "run/config.yaml", "--train.epochs=1.5")
    assert len(metrics(tmp_path / "run")) == math.ceil(1.5 * len(read_split(shards, "train")) / 7) > 6


def test_running_out_of_gpu_memory_names_the_flag_that_helps(shards, tmp_path, capsys):
    def fail(*_):
        raise torch.OutOfMemoryError

    with torch.nn.modules.module.register_module_forward_pre_hook(fail):
        assert "--train.micro_tokens 16384" in refusal(capsys, train, shards, tmp_path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train: {stepz: 5}", "Did you mean --train.steps?"),
        ("train: {steps: 1.5}", "must be a valid integer"),
        ("train: {steps: 5", "cannot read"),
        ("- small", "not a YAML mapping"),
        ("out: !!python/name:os.system", "cannot read"),
        ("train: {lr: 1}\ntrain: {lr: 2}", "sets train.lr twice"),
        ("train: schedule.yaml", "train is not a YAML mapping"),
        ("stepz:", "unknown flag --stepz"),
        ("train: {sampled_rows: true}", "--train.sampled_rows is"),
        ("config: my.yaml", "is no preset"),
        ("trust_remote_code: true", "Pass it as a flag"),
    ],
)
def test_a_bad_config_file_is_refused(tmp_path, capsys, text, expected):
    (tmp_path / "my.yaml").write_text(text)
    assert expected in refusal(capsys, semdec, "train", "--config", tmp_path / "my.yaml")


def test_a_config_file_may_build_on_a_preset_and_hold_a_commands_other_flags(shards, tmp_path, capsys):
    (tmp_path / "my.yaml").write_text("config: small\nwandb:\nmodel: {nhead: 2}\ncluster: {gpus_per_node: 2}")
    semdec("plan", "--data", shards, "--config", tmp_path / "my.yaml")
    semdec("plan", "--data", shards, "--config=small", "--model.nhead=2", "--cluster.gpus_per_node=2")
    lines = capsys.readouterr().out.splitlines()
    assert lines[: len(lines) // 2] == lines[len(lines) // 2 :]


@pytest.mark.parametrize("folder", ["1.10", "010", "2024_06_01", "2024-13-01", "no"])
def test_a_config_files_text_stays_text_and_its_repeated_sections_add_up(tmp_path, folder):
    (tmp_path / "my.yaml").write_text(f"out: {folder}\ntrain: {{lr: 1e-3}}\ntrain: {{compile: no}}")
    config = build_run_config(merge_config_layers({"config": tmp_path / "my.yaml"}))
    assert (config.out, config.train.lr, config.train.compile) == (folder, 0.001, False)


def test_a_preset_gives_way_to_the_run_that_init_from_names_and_a_file_does_not(run, tmp_path):
    (tmp_path / "my.yaml").write_text("config: small\nmodel: {dropout: 0.3}")
    config = build_run_config(merge_config_layers({"config": tmp_path / "my.yaml", "init_from": run, "out": tmp_path}))
    assert (config.model.d_model, config.model.head, config.train.infonce_weight) == (32, "tied", 0.5)
    assert (config.model.dropout, config.train.optimizer) == (0.3, "muon")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["generate", "run", "--best", "false", "fox"], "--best takes no value"),
        (["generate", "run", "-beams", "5", "fox"], "Write --beams"),
        (["generate", "run", "--file", ROOT / "LICENSE", ROOT / "README.md"], "several files follow --file"),
    ],
)
def test_a_stray_word_is_not_answered_as_a_problem(capsys, args, cause):
    assert cause in refusal(capsys, semdec, *args)


def test_a_bare_deepspeed_flag_keeps_the_file_before_it(shards, tmp_path, capsys):
    flags = "--deepspeed_config=no.json", *train_flags(shards, tmp_path), "--deepspeed"
    assert "no.json" in refusal(capsys, semdec, "train", *flags)


def test_the_checkouts_deepspeed_file_has_the_default_settings():
    world = World(0, 1, torch.device("cpu"))
    written, default = (read_ds_config(path, TrainConfig(), world) for path in (ROOT / "ds_configs/zero2.json", None))
    assert written["zero_optimization"].pop("contiguous_gradients")  # which is DeepSpeed's own default
    assert written == default


@pytest.mark.parametrize(
    "recipe", [*PRESETS, *sorted((ROOT / "launch/recipes").iterdir())], ids=lambda path: Path(path).stem
)
def test_every_recipe_is_a_valid_config(recipe, shards, capsys):
    semdec("plan", "--config", recipe, "--data", shards, "--json")
    assert json.loads(capsys.readouterr().out)["estimates"]["parameters"] > 0


@pytest.mark.parametrize("spelling", [["--config", "small"], ["--config=small"]])
def test_a_preset_trains_from_any_folder_and_gives_way_to_files_and_flags(shards, tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("train: {lr: 0.001, steps: 9}")
    semdec("train", "--train.steps=1", *spelling, "--config", "mine.yaml", "--data", shards)
    resolved = yaml.safe_load((tmp_path / "runs/default/config.yaml").read_text())
    assert resolved["model"]["block"] == "modern"
    assert [resolved["train"][key] for key in ("optimizer", "lr", "steps", "batch_size")] == ["muon", 0.001, 1, 8]


def test_blocks_that_are_all_auto_defer_to_the_flags(run, shards, tmp_path, capsys):
    blocks = {"optimizer": ("AdamW", "lr"), "scheduler": ("WarmupLR", "warmup_max_lr")}
    ds_config = {block: {"type": kind, "params": {key: "auto"}} for block, (kind, key) in blocks.items()}
    (tmp_path / "ds.json").write_text(
        json.dumps(ds_config | {"zero_optimization": {"stage": 2}, "fp16": {"enabled": "auto"}})
    )
    assert curve(train(shards, tmp_path / "run", {"deepspeed": tmp_path / "ds.json"})) == curve(run)
    assert "leaves its optimizer and scheduler to the flags" in capsys.readouterr().err


def test_a_refusal_names_every_offending_deepspeed_setting(shards, tmp_path, capsys):
    zero = {"stage": 3, "cpu_offload": True, "offload_param": {"device": "cpu"}}
    optimizer = {"type": "AdamW", "params": {"lr": 0.1, "eps": "auto"}}
    (tmp_path / "ds.json").write_text(
        json.dumps({"zero_optimization": zero, "optimizer": optimizer, "gradient_clipping": 9})
    )
    error = refusal(capsys, train, shards, tmp_path / "run", {"deepspeed": tmp_path / "ds.json"})
    assert all(
        name in error for name in ("stage 3", "cpu_offload", "offload_param", "an optimizer", "gradient_clipping")
    )


def test_a_runs_config_file_repeats_it(run, tmp_path):
    semdec("train", "--config", run / "config.yaml", "--out", tmp_path)
    assert curve(tmp_path) == curve(run)


def test_epochs_set_the_length_where_steps_are_not_given(shards, tmp_path):
    samples = sum(json.loads((shards / "manifest.json").read_text())["shards"]["train"].values())
    settings = {k: v for k, v in TINY.items() if k != "train.steps"} | {"train.batch_size": samples - 1}
    semdec("train", "--data", shards, "--out", tmp_path, *flags(settings), "--train.log_every=3")
    assert [line["step"] for line in metrics(tmp_path)] == [3, 4]


@pytest.mark.parametrize("spelling", [["--deepspeed"], ["--local_rank=0", "--deepspeed", "--deepspeed_config"]])
@pytest.mark.parametrize(
    ("ds_config", "remedy"),
    [
        ({"train_batch_size": 8}, "--train.batch_size 7"),
        ({"train_micro_batch_size_per_gpu": 2}, "--train.batch_size 7"),
        ({"gradient_accumulation_steps": 4}, "--train.micro_tokens"),
        ({"gradient_clipping": 0.5}, "--train.max_grad_norm 1.0"),
        ({"optimizer": {"type": "Lamb"}}, "AdamW"),
        ({"scheduler": {"type": "WarmupLR"}}, "--train.warmup_steps"),
        ({"torch_autocast": {"enabled": True}}, "--train.precision bf16"),
        ({"fp16": {"enabled": True}}, "bf16"),
        ({"zero_optimization": {"stage": 3}}, "stage to 2"),
    ],
)
def test_a_deepspeed_setting_that_contradicts_the_run_is_refused(shards, tmp_path, capsys, spelling, ds_config, remedy):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | ds_config))
    error = refusal(capsys, semdec, "train", *spelling, tmp_path / "ds.json", *train_flags(shards, tmp_path / "run"))
    assert next(iter(ds_config)) in error
    assert remedy in error


@pytest.mark.parametrize(
    ("args", "problems"),
    [
        (["run", "-x+3=0", "--json", "-5", "--a b", "-hello"], ["-x+3=0", "-5", "--a b", "-hello"]),
        (["--json", "run", "a", "--", "--json", "-h"], ["a", "--json", "-h"]),
        (["run", "h", "--json", "json"], ["h", "json"]),
    ],
)
def test_a_problem_may_look_like_a_flag(args, problems):
    parser = Parser("", None)
    parser.add_argument("run")
    parser.add_argument("problems", nargs="*")
    parser.add_switch("json", "")
    assert parser.parse(args) == {"run": "run", "problems": problems, "json": True}


@pytest.mark.parametrize(
    "text", ["### Question: ", "#", "a: b", "[x]", "{a}", "1", "true", "~", " ", "a #b\n", "-x", "50%"]
)
def test_a_text_flag_stays_text(text):
    parser = Parser("", None)
    parser.add_settings(BuildConfig)
    assert from_flags(BuildConfig, parser.parse(["--prefix", text])).prefix == text


def test_each_recipe_has_a_folder_of_its_own():
    folders = [yaml.safe_load(path.read_text()).get("out") for path in (ROOT / "launch/recipes").glob("*.yaml")]
    assert len(set(folders)) == len(folders) > 1
