"""`semdec ablate` and `semdec compare`."""

import json
import os
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import pytest

from tests.support import build, curve, make_rows, refusal, scores, semdec, train, train_flags, write_jsonl

HOSTILE = '</td><script>document.title = "taken"</script><img src=x onerror="document.title = 1"> $\\frac$ &amp;'
GRID = "--vary", "model.conditioning=both,none", "--vary=train.seed=0,1"


@pytest.fixture(scope="module")
def ablation(tmp_path_factory, source, encoder):
    folder = tmp_path_factory.mktemp("ablation")
    rows = [row | {"solution": f"It is {number}."} for number, row in enumerate(make_rows(24, 1))]
    val = write_jsonl(folder / "val.jsonl", [dict.fromkeys(("problem", "thinking", "solution"), HOSTILE), *rows])
    shards, out = build(source, folder / "shards", encoder, "--val", val), folder / "<b>runs"
    semdec("ablate", *train_flags(shards, out), *GRID, "--workers=2", "--worker=1")
    assert not (out / "report.html").exists()
    semdec("ablate", *train_flags(shards, out), *GRID)
    return out


def runs(ablation, conditioning):
    return [ablation / f"model.conditioning={conditioning},train.seed={seed}" for seed in (0, 1)]


def test_each_run_of_an_ablation_is_the_one_that_train_gives(ablation, tmp_path):
    alone = train(ablation.parent / "shards", tmp_path, {"model.conditioning": "none", "train.seed": 1})
    assert curve(runs(ablation, "none")[1]) == curve(alone)


@pytest.mark.slow
def test_an_ablation_varies_the_data_and_the_length(shards, source, encoder, tmp_path, capsys):
    half = write_jsonl(tmp_path / "half.jsonl", make_rows(48)[:20])
    val = write_jsonl(tmp_path / "val.jsonl", make_rows(4, 1))
    sets = [build(rows, tmp_path / rows.stem, encoder, "--val", val) for rows in (half, source)]
    grid = f"--vary=data={sets[0]},{sets[1]}", "--vary=train.epochs=0.3,0.6"
    capsys.readouterr()
    semdec("ablate", *train_flags(shards, tmp_path / "runs"), *grid)
    variants = [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()[1:5]]
    assert variants == [f"steps={steps} data={sets[at]}" for at, steps in ((0, 1), (0, 2), (1, 3), (1, 5))]
    assert "typo holds no" in refusal(capsys, semdec, "ablate", "--out", tmp_path / "new", f"--vary=data={shards},typo")
    assert not (tmp_path / "new").exists()


def test_the_table_groups_seeds_and_sets_variants_against_each_other_as_eval_scores_them(ablation, tmp_path, capsys):
    none, both = runs(ablation, "none"), runs(ablation, "both")
    third = [train(ablation.parent / "shards", tmp_path / "a", {"model.conditioning": "a_only", "train.lr": 0.01})]
    capsys.readouterr()
    semdec("compare", none[0], *both, none[1], *third, "--out", tmp_path / "page.html")
    header, *lines = capsys.readouterr().out.splitlines()[:4]
    starts = {cell[0]: cell.start() for cell in re.finditer(r"\S+( \S+)*", header)}

    def column(name):
        cells = (line[starts[name] :].split(" ")[0] for line in lines)
        return pytest.approx(
            [float(cell.strip("%")) if cell else None for cell in cells], abs=0.06 if "10" in name else 6e-4
        )

    def means(key):
        return [np.mean([scores(capsys, run).get(key, np.nan) for run in seeds]) for seeds in (none, both, third)]

    nll, recall = means("nll"), means("recall_at_10")
    assert lines[2].startswith("train.lr=0.01 model.conditioning=a_only ")
    assert column("seeds") == [2, 2, 1]
    assert column("nats per token") == nll
    assert column("against the first") == [None, nll[1] - nll[0], nll[2] - nll[0]]
    assert column("against the one above") == [None, None, nll[2] - nll[1]]
    assert column("with another problem") == means("nll_gap")
    assert column("recall at 10") == [None, 100 * recall[1], 100 * recall[2]]
    assert 0 < recall[1] < 1


@pytest.mark.slow
def test_a_repeat_of_a_run_is_set_against_it_and_not_counted_as_a_seed(ablation, tmp_path, capsys):
    repeat = train(ablation.parent / "shards", tmp_path / "repeat", {"train.micro_tokens": 100})
    capsys.readouterr()
    semdec("compare", runs(ablation, "both")[0], repeat, "--out", tmp_path / "page.html")
    first, second = (line.split() for line in capsys.readouterr().out.splitlines()[1:3])
    assert [first[:2], second[:2]] == [["repeat=1", "1"], ["repeat=2", "1"]]
    assert float(second[4]) == 0


def test_other_validation_data_and_a_bad_grid_are_refused(ablation, run, shards, tmp_path, capsys):
    one, out = runs(ablation, "both")[0], ("--out", tmp_path / "page.html")
    assert "different validation samples" in refusal(capsys, semdec, "compare", one, run, *out)
    assert "--vary model.width=1" in refusal(capsys, semdec, "ablate", "--vary=model.width=1")
    assert "does not divide" in refusal(
        capsys, semdec, "ablate", *train_flags(shards, tmp_path), "--vary=model.nhead=2,5"
    )
    assert not list(tmp_path.iterdir())


def test_the_page_replaces_only_an_earlier_comparison(run, tmp_path, capsys):
    for _ in range(2):
        semdec("compare", run, *tmp_path.iterdir(), "--out", tmp_path / "page.html")
    (tmp_path / "mine.html").write_text("<!doctype html>")
    assert "holds something else" in refusal(capsys, semdec, "compare", run, "--out", tmp_path / "mine.html")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium, which .ci/run installs")
@pytest.mark.slow
def test_a_browser_shows_users_text_as_text_and_draws_every_run(ablation, tmp_path, no_shortcuts):
    semdec("ablate", *train_flags(ablation.parent / "shards", ablation), *GRID)  # for answers of their full length
    probe = """<script>document.title = JSON.stringify({
        title: document.title, problem: document.querySelector("blockquote").textContent,
        foreign: document.querySelectorAll("img, b, script, link").length - 1,
        lines: [...document.querySelectorAll("svg path")].filter(p => /#1f77b4|#ff7f0e/.test(p.getAttribute("style"))
            && p.getBoundingClientRect().width > 100).length,
        overflows: document.documentElement.scrollWidth > innerWidth})</script>"""
    # Without the page's policy, which would stop the probe and also hide a failure to escape.
    html = re.sub(r"<meta http-equiv.*", "", (ablation / "report.html").read_text())
    (tmp_path / "page.html").write_text(html + probe)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
    quiet += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", "--headless", "--disable-gpu", f"--user-data-dir={tmp_path}/profile", *quiet, "--dump-dom"]
    dom = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=90
    ).stdout
    seen = json.loads(unescape(re.search(r"<title>(.*?)</title>", dom)[1]))
    assert seen == {"title": "semdec compare", "problem": HOSTILE, "foreign": 0, "lines": 6, "overflows": False}
