import json
import random
import re
import shutil
from types import SimpleNamespace

import pytest

from data_prep.y_tokenizer import train_y_tokenizer
from semdec.frozen.tokens import Tokenizers
from semdec.shards.manifest import Manifest
from tests.oracle.step import read_split
from tests.support import (
    AS_SHARDS,
    MINILM,
    WORD_PIECES,
    build,
    make_rows,
    prep,
    refusal,
    save_tiny_encoder,
    slow,
    snapshot,
    write_jsonl,
)


def texts(shards, split):
    return [sample["text.json"] for sample in read_split(shards, split)]


def test_every_row_is_kept_in_order_and_no_problem_is_in_both_splits(shards):
    rows, train, val = make_rows(48), texts(shards, "train"), texts(shards, "val")
    held_out = {row["problem"] for row in val}
    assert 5 < len(val) < 20
    assert val == [row for row in rows if row["problem"] in held_out]
    assert train == [row for row in rows if row["problem"] not in held_out]


def test_the_summary_counts_what_was_skipped_and_cut(encoder, tmp_path, capsys):
    rows = [
        {"problem": "fine", "solution": "fine"},
        {"problem": " ", "solution": "no problem"},
        {"problem": "no solution"},
        {"problem": "long " * 30, "solution": "fine"},
        {"problem": "fine", "thinking": "long " * 30, "solution": "fine"},
        {"problem": "fine", "solution": "long " * 600},
    ]
    limits = "--max_source_tokens=20", "--max_target_tokens=30", "--val_fraction=0"
    out = build(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "my shards", encoder, *limits)
    summary = capsys.readouterr().out
    assert "4 kept, 2 skipped (no problem or no solution), 3 cut" in summary
    assert f"--data '{out}'" in summary

    prep("inspect", out, "--json")
    facts, samples = json.loads(capsys.readouterr().out), read_split(out, "train")
    assert facts["counts"] == {
        "kept": 4,
        "skipped": 2,
        "repeated": 0,
        "dropped": 0,
        "cut": 3,
        "cut_source": 1,
        "cut_target": 2,
        "cut_y": 1,
    }
    assert facts["splits"]["train"]["target_tokens"] == sum(len(sample["target.npy"]) for sample in samples)
    assert [max(len(s[f"{ids}.npy"]) for s in samples) for ids in ("source", "target", "y")] == [20, 30, 512]


def test_a_build_is_reproducible_to_the_byte(shards, source, encoder, tmp_path):
    assert snapshot(build(source, tmp_path, encoder, *AS_SHARDS)) == snapshot(shards)


def test_the_fingerprint_follows_the_content_and_not_its_storage(shards, live_shards, source, encoder, tmp_path):
    def fingerprint(rows, encoder=encoder, *more):
        file = write_jsonl(tmp_path / "other name.jsonl", rows)
        return Manifest.read(
            build(file, tmp_path / "out", encoder, "--val_fraction=.25", "--overwrite", *more)
        ).fingerprint

    rows, original = make_rows(48), Manifest.read(shards).fingerprint
    renamed = [{"q": row["problem"], "thinking": row["thinking"], "solution": row["solution"]} for row in rows]
    assert Manifest.read(live_shards).fingerprint == original
    assert fingerprint(renamed, shutil.copytree(encoder, tmp_path / "moved"), "--columns.problem=q") == original
    others = {
        fingerprint(rows[::-1]),
        fingerprint([*rows[:-1], rows[-1] | {"thinking": "other"}]),
        fingerprint(rows, encoder, "--max_target_tokens=1000"),
        fingerprint(rows, save_tiny_encoder(tmp_path / "retrained", seed=1)),
    }
    assert len(others | {original}) == 5


def test_like_keeps_the_tokenizers_and_refuses_other_settings(shards, tmp_path, capsys):
    source = write_jsonl(tmp_path / "new.jsonl", [{"problem": "new", "solution": "quite other words"}])
    like = "build", source, "--like", shards, "--out", tmp_path / "new", "--trust_remote_code"
    assert "Leave out --pooling" in refusal(capsys, prep, *like, "--pooling=cls")
    prep(*like, "--val_fraction=1")
    new, old = Manifest.read(tmp_path / "new"), Manifest.read(shards)
    assert (new.encoder, new.text, new.shards["train"]) == (old.encoder, old.text, {})
    assert (tmp_path / "new/y_tokenizer.json").read_text() == (shards / "y_tokenizer.json").read_text()


def test_val_takes_its_rows_from_its_own_source(source, encoder, tmp_path):
    val = make_rows(3, seed=5)
    out = build(source, tmp_path / "out", encoder, "--val", write_jsonl(tmp_path / "val.jsonl", val))
    assert (texts(out, "train"), texts(out, "val")) == (make_rows(48), val)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ([], "--overwrite"),
        (["--overwrite", "--columns.problem=nothing"], "no column 'nothing'"),
        (["--overwrite", "--encoder=/no/such/model"], "/no/such/model"),
        (["--overwrite", "--overlong=drop", "--max_source_tokens=3"], "no row is left"),
        (["--overwrite", "--val_fraction=2"], "--val_fraction"),
        (["--overwrite", "--feature=none"], "Did you mean --features?"),
    ],
)
def test_a_refused_build_leaves_the_old_set_alone(shards, source, encoder, tmp_path, capsys, more, expected):
    out = shutil.copytree(shards, tmp_path / "out")
    assert expected in refusal(capsys, build, source, out, encoder, *more)
    assert snapshot(out) == snapshot(shards)


def test_a_folder_of_other_files_is_never_written_into(source, encoder, tmp_path, capsys):
    (tmp_path / "train").write_text("mine")
    assert "is not a shard set" in refusal(capsys, build, source, tmp_path, encoder, "--overwrite")
    assert [path.name for path in tmp_path.iterdir()] == ["train"]


def test_overwrite_names_a_foreign_manifest_and_a_disk_too_small_for_both_sets(
    shards, source, encoder, tmp_path, capsys, monkeypatch
):
    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    assert "Not even --overwrite" in refusal(capsys, build, source, tmp_path, encoder, "--overwrite")
    out = shutil.copytree(shards, tmp_path / "out")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=sum(map(len, snapshot(out).values())) // 2)
    )
    assert "cannot hold both" in refusal(capsys, build, source, out, encoder, "--overwrite")
    assert snapshot(out) == snapshot(shards)


def test_the_build_shows_what_it_reads_and_keeps_the_validation_file_out_of_training(encoder, tmp_path, capsys):
    rows = {name: make_rows(3, seed) for seed, name in enumerate(["test", "train", "val"])}
    rows["val"][1] = rows["train"][0] | {"solution": "other"}
    files = [write_jsonl(tmp_path / f"{n}.jsonl", [r | {"topic": "sums", "id": 7} for r in rows[n]]) for n in rows]
    prep("build", *files, "--val", files[2], "--out", tmp_path / "out", "--encoder", encoder, "--trust_remote_code")
    summary, log = capsys.readouterr()
    assert (texts(tmp_path / "out", "train"), texts(tmp_path / "out", "val")) == (
        rows["train"],
        rows["val"],
    )
    assert "1 validation rows have a problem that is also trained on" in summary
    shown = log.partition("Loading the encoder")[0]
    assert f"Reading: {files[1]}\nReading for validation: {files[2]}\n" in shown
    assert f"Leaving out as held-out data: {files[0]}" in shown
    assert "problem = 'problem'" in shown
    assert "Text columns left unused: 'topic'\n" in shown
    assert repr(rows["train"][0]["solution"]) in shown
    assert "cannot write" not in log


def test_training_on_a_test_file_alone_gets_a_warning(encoder, tmp_path, capsys):
    build(write_jsonl(tmp_path / "test.jsonl", make_rows(3)), tmp_path / "out", encoder)
    assert "test.jsonl will be trained on" in capsys.readouterr().err


def test_a_layer_that_would_not_be_stored_is_refused(source, tmp_path, capsys):
    assert "Leave out --layer" in refusal(capsys, prep, "build", source, "--out", tmp_path, "--layer=1", "--features=a")


def test_flags_may_be_meant_for_some_of_the_files_but_not_for_none(encoder, tmp_path, capsys):
    turns = [{"role": "user", "content": "P"}, {"role": "assistant", "content": "A"}]
    for name, row in (("a", {"q": "P", "a": "A"}), ("b", {"messages": turns}), ("c", {"messages": turns})):
        write_jsonl(tmp_path / f"{name}.jsonl", [row])
    flags = "--columns.problem=q", "--columns.solution=a", "--val_fraction=0"
    assert "no file was read by" in refusal(capsys, build, tmp_path / "[bc].jsonl", tmp_path / "out", encoder, *flags)
    out = build(tmp_path / "*.jsonl", tmp_path / "out", encoder, *flags)
    assert texts(out, "train") == [{"problem": "P", "thinking": "", "solution": "A"}] * 3


def test_a_long_conversation_keeps_its_last_question_and_tool_calls_are_counted(encoder, tmp_path, capsys):
    def chat(*texts, **last):
        *earlier, final = ({"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts))
        return {"messages": [*earlier, final | last]}

    call = {"tool_calls": [{"id": "1"}]}
    rows = [chat("fox " * 50, "hen " * 50, "red", "green", f"add {n}", "It is.") for n in range(2)]
    rows += [chat("red", "green", "add" + " 1" * 50, "Yes."), chat("add", "I will.", **call)]
    rows += [
        {
            "messages": [
                *chat("add", None, **call)["messages"],
                {"role": "tool", "content": "3"},
                {"role": "assistant", "content": "3"},
            ]
        }
    ]
    out = build(
        write_jsonl(tmp_path / "c.jsonl", rows), tmp_path / "out", encoder, "--max_source_tokens=20", "--val_fraction=0"
    )
    manifest = Manifest.read(out)
    sources = [
        Tokenizers.of_shards(out, manifest).main.decode(s["source.npy"].tolist()) for s in read_split(out, "train")
    ]
    assert sources[:2] + sources[3:] == ["red\n\ngreen\n\nadd 0", "red\n\ngreen\n\nadd 1", "add\n\n3"]
    assert sources[2].startswith("add 1 1")
    assert [manifest.counts[key] for key in ("cut_source", "skipped", "tool_answers", "tool_history")] == [3, 1, 1, 1]
    assert "1 of the skipped rows answer with a tool call" in capsys.readouterr().out


def test_no_unknown_token_is_trained_on(tmp_path, capsys):
    rows = [{"problem": f"p {n}", "solution": "fine" if n else "a 🙂"} for n in range(60)]
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    shards = build(source, tmp_path / "shards", MINILM, "--val", source, "--features=none")
    assert [len(texts(shards, "train")), len(texts(shards, "val")), Manifest.read(shards).counts["unwritable"]] == [
        59,
        60,
        1,
    ]
    error = refusal(capsys, build, write_jsonl(source, rows[:9]), tmp_path / "few", MINILM, WORD_PIECES)
    assert "'a 🙂' becomes 'a [UNK]'" in error
    assert "--vocabulary distilbert" in error


def test_the_build_and_inspect_warn_of_targets_that_the_tokenizer_changes(tmp_path, capsys):
    solution, written = "Männer", "manner"
    source = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "P", "solution": text} for text in ("fine", solution)])
    for command in (
        ("build", source, "--out", tmp_path / "out", "--encoder", MINILM, WORD_PIECES),
        ("inspect", tmp_path / "out"),
    ):
        prep(*command)
        log = capsys.readouterr().err
        assert "cannot write 1 of 2 sampled targets" in log
        assert f"{solution!r} becomes {written!r}" in log
        assert "--vocabulary distilbert" in log


def test_an_endless_word_is_cut_for_the_bpe_and_not_in_the_shards(encoder, tmp_path):
    word = "".join(random.Random(0).choices("abcdefgh", k=999_000))
    out = build(
        write_jsonl(tmp_path / "rows.jsonl", [{"problem": "P", "solution": word}]),
        tmp_path / "out",
        encoder,
        "--val_fraction=0",
    )
    assert texts(out, "train")[0]["solution"] == word
    assert Tokenizers.of_shards(out, Manifest.read(out)).y.get_vocab() == train_y_tokenizer([word[:10_000]]).get_vocab()


def test_overlong_rows_can_be_dropped_and_repeats_are_counted(encoder, tmp_path, capsys):
    fine, long = {"problem": "fine", "solution": "fine"}, "long " * 30
    rows = [fine, fine | {"problem": long}, fine, fine | {"thinking": long}, fine | {"solution": "other"}, fine]
    limits = "--max_source_tokens=20", "--max_target_tokens=30", "--val_fraction=0", "--overlong=drop"
    out = build(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out", encoder, *limits)
    summary = capsys.readouterr().out
    assert "4 kept, 0 skipped (no problem or no solution), 0 cut, 2 dropped" in summary
    assert "2 rows repeat" in summary
    assert [text["solution"] for text in texts(out, "train")] == ["fine", "fine", "other", "fine"]

    only_long = write_jsonl(tmp_path / "long.jsonl", rows[1:2])
    assert "1 were too long" in refusal(capsys, build, only_long, tmp_path / "none", encoder, *limits)


@pytest.mark.parametrize("storage", [slow("--features=none"), "--b_dtype=fp16", slow("--b_dtype=int8")])
def test_the_size_is_known_beforehand(encoder, tmp_path, capsys, storage):
    out = build(write_jsonl(tmp_path / "rows.jsonl", make_rows(1500)), tmp_path / "out", encoder, storage)
    estimate = re.search(r"will take about (\S+) MiB", capsys.readouterr().err)[1]
    assert float(estimate) == pytest.approx(sum(map(len, snapshot(out).values())) / 2**20, rel=0.1)


def test_inspect_shows_the_lengths_and_a_sample_as_the_model_sees_it(shards, capsys):
    samples = read_split(shards, "train")
    number, text = next((n, sample["text.json"]) for n, sample in enumerate(samples) if sample["text.json"]["thinking"])
    capsys.readouterr()
    prep("inspect", shards, "--sample", number)
    shown = capsys.readouterr().out
    assert repr(f"<s>{text['thinking']}\n[Solution]{text['solution']}</s>") in shown

    lengths = [len(sample["source.npy"]) for sample in samples + read_split(shards, "val")]
    bins = re.findall(r"(\d+) to (\d+) +(\d+)", shown.partition("\ntarget tokens")[0])
    assert [int(count) for *_, count in bins] == [sum(int(a) <= n <= int(b) for n in lengths) for a, b, _ in bins]
    assert sum(int(count) for *_, count in bins) == 48
    assert "--sample from 0" in refusal(capsys, prep, "inspect", shards, "--sample", 99)


def test_a_folder_gives_neither_its_hidden_files_nor_the_validation_file_nor_the_builds_own_output(encoder, tmp_path):
    (tmp_path / ".ipynb_checkpoints").mkdir()
    for seed, name in enumerate(["train.jsonl", "val.jsonl", ".ipynb_checkpoints/train.jsonl"]):
        write_jsonl(tmp_path / name, make_rows(3, seed))
    out = build(tmp_path, tmp_path / "shards", encoder, "--val", tmp_path / "val.jsonl")
    assert (texts(out, "train"), texts(out, "val")) == (make_rows(3, 0), make_rows(3, 1))


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        (["--val", "a.jsonl", "b.jsonl"], "would be trained on"),
        (["--pooling=cls"], "Data A itself"),
        (["--columns.messages", "messages"], "no column 'messages'"),
    ],
)
def test_flags_that_would_not_do_what_they_say_are_refused(source, encoder, tmp_path, capsys, more, expected):
    assert expected in refusal(capsys, build, source, tmp_path / "shards", encoder, *more)
