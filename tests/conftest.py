import gc
import logging
import os
import sys
import tempfile

import pytest
from hypothesis import settings

from semdec.files import user_cache_dir

_CACHE = tempfile.TemporaryDirectory()  # or a model would find the encoders that earlier tests have left
os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HOME": os.environ.get("HF_HOME") or f"{user_cache_dir().parent}/huggingface",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",  # the models are tiny, and idle threads spin
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # so that no CPU encodes in bf16 by itself: the tests have fp32's tolerances
    "TORCHINDUCTOR_CACHE_DIR": os.environ.get(
        "TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/semdec-{os.getuid()}"
    ),
    "WANDB_DATA_DIR": tempfile.gettempdir(),
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "XDG_CACHE_HOME": _CACHE.name,
}
pytest.register_assert_rewrite("tests.support", "tests.oracle.step")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

from tests import support  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=7, help="How many faults test_saving.py injects for each seed.")


def pytest_configure(config):
    if config.getoption("markexpr") != "gpu":  # all other tests have fp32's tolerances
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Import the test modules without garbage collection: their libraries make millions of objects and no garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _freeze_survivors():
    """Hide what earlier modules have imported from the garbage collector, which would scan it for half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _shortcuts():
    from tests import shortcuts  # here, because it imports torch, which must see the environment of `pytest_configure`

    shortcuts.start()
    yield shortcuts
    shortcuts.stop()


@pytest.fixture
def no_shortcuts(_shortcuts):
    """Undo `tests.shortcuts` in this process during the test."""
    _shortcuts.stop()
    yield
    _shortcuts.start()


@pytest.fixture
def warnings(monkeypatch):
    """The warnings that semdec logs during the test."""
    lines = []
    monkeypatch.setattr(logging.getLogger("semdec"), "warning", lines.append)
    return lines


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a tiny random model with Semantic-Lite-2's interface."""
    return support.save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """A tiny encoder with MiniLM's tokenizer, which has no capitals."""
    import torch
    import transformers as T

    folder = tmp_path_factory.mktemp("models") / "bert"
    T.AutoTokenizer.from_pretrained(support.MINILM).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    T.BertModel(T.BertConfig(**sizes)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return support.write_jsonl(tmp_path_factory.mktemp("source") / "rows.jsonl", support.make_rows(48))


@pytest.fixture(scope="session")
def shards(tmp_path_factory, source, encoder):
    """Stored features, in several tars."""
    out = tmp_path_factory.mktemp("stored")
    return support.build(source, out, encoder, *support.AS_SHARDS)


@pytest.fixture(scope="session")
def live_shards(tmp_path_factory, source, encoder):
    return support.build(source, tmp_path_factory.mktemp("live"), encoder, "--val_fraction=0.25", "--features=none")


@pytest.fixture(scope="session")
def run(tmp_path_factory, shards):
    """A finished run, with a checkpoint every two steps. Copy it before changing it."""
    return support.train(shards, tmp_path_factory.mktemp("run"), {"train.save_every": 2})


@pytest.fixture(scope="session")
def brief_run(tmp_path_factory, source, encoder):
    """One whose answers have a low limit, since an untrained model writes up to it."""
    folder = tmp_path_factory.mktemp("brief")
    return support.train(support.build(source, folder / "shards", encoder, *support.AS_BRIEF), folder / "run")


@pytest.fixture(scope="session")
def overfitted_run(tmp_path_factory, source, encoder):
    """Its validation text is unlike its training text, so its best step is an early one."""
    folder = tmp_path_factory.mktemp("overfitted")
    val = support.write_jsonl(folder / "val.jsonl", [{"problem": "Q", "solution": "@#%&*()[]{}<>~^|/="}])
    every_step = {"train.steps": 12, "train.eval_every": 1, "train.save_every": 1, "train.keep_checkpoints": 2}
    return support.train(support.build(source, folder / "shards", encoder, "--val", val), folder / "run", every_step)
