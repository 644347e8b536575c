"""`semdec ablate` and `semdec compare`."""

import json
import os
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import pytest

from tests.support import build, curve, make_rows, metrics, refusal, semdec, train, train_flags, write_jsonl

HOSTILE = '</td><script>document.title = "taken"</script><img src=x onerror="document.title = 1"> $\\frac$ &amp;'
GRID = "--vary", "model.conditioning=both,none", "--vary=train.seed=0,1"


@pytest.fixture(scope="module")
def ablation(tmp_path_factory, source, encoder):
    folder = tmp_path_factory.mktemp("ablation")
    val = write_jsonl(
        folder / "val.jsonl", [dict.fromkeys(("problem", "thinking", "solution"), HOSTILE), *make_rows(6, 1)]
    )
    shards, out = build(source, folder / "shards", encoder, "--val", val), folder / "<b>runs"
    semdec("ablate", *train_flags(shards, out), *GRID, "--workers=2", "--worker=1")
    assert not (out / "report.html").exists()
    semdec("ablate", *train_flags(shards, out), *GRID)
    return out


def runs(ablation, arm):
    return [ablation / f"model.conditioning={arm},train.seed={seed}" for seed in (0, 1)]


def test_each_run_of_an_ablation_is_the_one_that_train_gives(ablation, tmp_path):
    alone = train(ablation.parent / "shards", tmp_path, {"model.conditioning": "none", "train.seed": 1})
    assert curve(runs(ablation, "none")[1]) == curve(alone)


def test_the_table_groups_seeds_and_sets_each_arm_against_the_first(ablation, tmp_path, capsys):
    none, both = runs(ablation, "none"), runs(ablation, "both")
    capsys.readouterr()
    semdec("compare", none[0], *both, none[1], "--out", tmp_path / "page.html")
    first, second = (re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()[1:3])

    means = [np.mean([metrics(run, "val_nll")[-1]["val_nll"] for run in arm]) for arm in (none, both)]
    assert [row[:2] for row in (first, second)] == [["model.conditioning=none", "2"], ["model.conditioning=both", "2"]]
    assert [float(first[3]), float(second[3])] == pytest.approx(means, abs=6e-4)
    assert float(second[5].split()[0]) == pytest.approx(means[1] - means[0], abs=6e-4)
    assert [abs(float(number)) for number in re.findall(r"[-+][\d.]+", first[-1])] == [0, 0, 0]


def test_other_validation_data_a_repeated_seed_and_a_bad_grid_are_refused(ablation, run, shards, tmp_path, capsys):
    one, out = runs(ablation, "both")[0], ("--out", tmp_path / "page.html")
    assert "different validation samples" in refusal(capsys, semdec, "compare", one, run, *out)
    assert "the seed of" in refusal(capsys, semdec, "compare", one, one, *out)
    assert "--vary model.width=1" in refusal(capsys, semdec, "ablate", "--vary=model.width=1")
    assert "does not divide" in refusal(
        capsys, semdec, "ablate", *train_flags(shards, tmp_path), "--vary=model.nhead=2,5"
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium, which .ci/run installs")
def test_a_browser_shows_users_text_as_text_and_draws_every_run(ablation, tmp_path):
    probe = """<script>document.title = JSON.stringify({
        title: document.title, problem: document.querySelector("blockquote").textContent,
        foreign: document.querySelectorAll("img, b, script, link").length - 1,
        lines: [...document.querySelectorAll("svg path")].filter(p => /#1f77b4|#ff7f0e/.test(p.getAttribute("style"))
            && p.getBoundingClientRect().width > 200).length,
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
    assert seen == {"title": "semdec compare", "problem": HOSTILE, "foreign": 0, "lines": 4, "overflows": False}
