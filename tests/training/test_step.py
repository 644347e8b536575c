"""The fast path, through the real engine, against the plain oracle."""

import json
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from semdec.batches.order import Order
from semdec.batches.reader import BatchReader
from semdec.cluster.world import World
from semdec.device import kernels
from semdec.frozen.vocabulary import read_embedding_matrix
from semdec.models.flops import Flops
from semdec.models.joint import JointModel
from semdec.saved.checkpoint import checkpoint_path
from semdec.settings.run import Config, ModelConfig, TrainConfig, YEncoderConfig
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split
from semdec.training import loop
from semdec.training.optimizer import learning_rate
from semdec.training.step import Objective
from tests.counting import Operations, Products
from tests.oracle.step import TWO_STEPS, assert_plain_gradients, plain_run
from tests.ranks import training
from tests.support import (
    BLOCKS,
    CONDITIONINGS,
    COVERING_VARIANTS,
    HEADS,
    MODERN,
    VARIANTS,
    assert_same_curve,
    build,
    curve,
    metrics,
    slow,
    train,
)


def one_batch(shards, conditioning="both"):
    config = Config(model=ModelConfig(32, 4, 2, 40, 0.0, conditioning), y_encoder=YEncoderConfig(24, 20, 2, 2, 0.0))
    manifest = Manifest.read(shards)
    reader = BatchReader(
        Split(shards, manifest, "train"), config.model, config.aligner, config.train, World(0, 1, torch.device("cpu"))
    )
    batch = reader.read(reader.split.entries(Order(len(reader.split), 0).batch_numbers(1, 16)))
    model = JointModel(config.model, config.aligner, manifest.encoder.shape, 256)
    return config, model, batch, model.decoder.head(read_embedding_matrix(shards, manifest), 0)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_loss_and_every_gradient_are_the_oracles(shards, tmp_path, variant):
    assert_plain_gradients(train(shards, tmp_path, TWO_STEPS, variant, {"train.micro_tokens": 200}), shards)


@pytest.mark.parametrize("variant", COVERING_VARIANTS, ids=str)
def test_a_single_micro_batch_gives_the_oracles_gradients(shards, tmp_path, variant):
    assert_plain_gradients(train(shards, tmp_path, TWO_STEPS, variant), shards)


@pytest.mark.parametrize(("key", "choices"), [("head", HEADS), ("block", BLOCKS), ("conditioning", CONDITIONINGS)])
def test_the_covering_variants_have_every_choice(key, choices):
    default = getattr(ModelConfig(), key)
    assert {variant.get(f"model.{key}", default) for variant in COVERING_VARIANTS} == set(choices)


def test_a_run_is_plain_adamw_with_two_rates_clipping_and_decay(shards, tmp_path):
    train(shards, tmp_path, {"train.steps": 15, "train.weight_decay": 0.3, "train.seed": 5})
    lines, model, _ = plain_run(tmp_path, shards)

    assert max(line["grad_norm"] for line in lines) > 1
    assert_same_curve(metrics(tmp_path), lines)
    assert all(line["lr_y"] == pytest.approx(0.05 * line["lr"]) for line in metrics(tmp_path))
    saved = load_file(checkpoint_path(tmp_path, 15))
    for name in ("y_encoder.proj.weight", "output_proj.weight", "pos_embed.weight"):
        torch.testing.assert_close(saved[name], model.get_parameter(name), rtol=0, atol=2e-5)


def test_live_features_give_the_curve_of_stored_ones(run, live_shards, tmp_path):
    train(live_shards, tmp_path, {"trust_remote_code": True})
    assert_same_curve(curve(tmp_path), curve(run), 5e-3)


def test_bf16_stays_close_to_fp32(run, shards, tmp_path):
    train(shards, tmp_path, {"train.precision": "bf16", "train.micro_tokens": 200})
    assert curve(tmp_path) != curve(run)
    assert_same_curve(curve(tmp_path), curve(run), 5e-2)
    assert {t.dtype for t in load_file(checkpoint_path(tmp_path, 6)).values()} == {torch.float32}


def count_waits():
    """Print how often each step turns a tensor into Python's numbers while it is launched, here or in DeepSpeed."""

    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("tolist", "numpy", "cpu")
            return function(*args, **(kwargs or {}))

    def counted(*args, step=loop.launch_step):
        with Reads() as reads, Operations() as seen:
            result = step(*args)
        print(reads.count + seen.counts[torch.ops.aten._local_scalar_dense.default], flush=True)
        return result

    loop.launch_step = counted


@pytest.mark.parametrize(("precision", "more"), [slow("fp32", {}), slow("bf16", {}), ("bf16", MODERN)])
def test_launching_a_step_on_several_ranks_never_waits_for_the_device(shards, tmp_path, precision, more):
    settings = {"train.steps": 3, "train.precision": precision, "train.micro_tokens": 150, "train.sampled_rows": 64}
    with training(2, shards, tmp_path, settings, more, prepare=count_waits) as job:
        codes, logs = job.finish()
    assert codes == [0, 0]
    for log in logs:
        assert [int(line) for line in log.splitlines() if line.isdigit()] == [0] * 3


def list_collectives():
    """Print each step's collectives with their sizes, semdec's and DeepSpeed's, and its number of backward passes."""

    class Collectives(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "c10d":
                sent.append([function.__name__, *(x.numel() for x in tree_leaves(args) if torch.is_tensor(x))])
            return function(*args, **(kwargs or {}))

    def listed(*args, step=loop.launch_step):
        sent.clear()
        with Collectives(), patch.object(torch.autograd, "grad", wraps=torch.autograd.grad) as backward:
            result = step(*args)
        print(json.dumps({"passes": backward.call_count, "sent": sent}), flush=True)
        return result

    sent, loop.launch_step = [], listed


def test_a_steps_collectives_do_not_depend_on_its_micro_batches(shards, tmp_path):
    def steps(micro_tokens):
        settings = {"train.steps": 2, "train.batch_size": 17, "train.micro_tokens": micro_tokens}
        with training(2, shards, tmp_path / str(micro_tokens), settings, prepare=list_collectives) as job:
            codes, logs = job.finish()
        assert codes == [0, 0], logs
        return [[json.loads(line) for line in log.splitlines() if line.startswith("{")] for log in logs]

    (whole, _), (cut, other_rank) = steps(10**6), steps(200)
    assert {step["passes"] for step in whole} == {1}
    assert min(step["passes"] for step in cut) >= 3
    assert [step["passes"] for step in cut] != [step["passes"] for step in other_rank]
    assert [step["sent"] for step in cut] == [step["sent"] for step in whole]
    weights = sum(map(torch.numel, load_file(tmp_path / "200/model/model.safetensors").values()))
    assert [name for name, size, *_ in whole[0]["sent"] if "allreduce" in name and size >= weights] == [
        "allreduce_.default"
    ]


def test_a_rank_sums_its_micro_batches_in_fp32(shards, tmp_path):
    """In bf16, 1 + 2**-9 is 1."""
    parts = iter([1, *[2**-9] * 32])

    def backward(self, *_):
        return [torch.eye(1, self.flat.size, dtype=torch.bfloat16)[0] * next(parts)]

    with patch.object(Objective, "_backward", backward):
        train(
            shards,
            tmp_path,
            {
                "train.precision": "bf16",
                "train.steps": 1,
                "train.batch_size": 33,
                "train.micro_tokens": 1,
                "train.infonce_weight": 0,
            },
        )
    assert metrics(tmp_path)[0]["grad_norm"] == 1 + 2**-4


@pytest.mark.parametrize(
    "variant", [{"train.sampled_rows": 0}, slow(MODERN), slow(MODERN | {"train.sampled_rows": 50})], ids=str
)
def test_micro_batches_add_no_arithmetic_since_the_table_is_folded_once(shards, tmp_path, variant):
    def flops(micro_tokens):
        settings = {"train.steps": 1, "train.infonce_weight": 0, "train.micro_tokens": micro_tokens}
        with patch.object(kernels, "_FEW_ROWS", 10**6), Products.in_steps() as products:  # which pads nothing
            train(shards, tmp_path / str(micro_tokens), settings, variant)
        return products.flops

    assert flops(1) == flops(10**6) > 0


@pytest.mark.slow
def test_muon_sends_little_more_than_adamw(shards, tmp_path):
    def gathered(optimizer):
        settings = MODERN | {
            "train.optimizer": optimizer,
            "train.steps": 1,
            "train.infonce_weight": 0,
            "model.num_decoder_layers": 12,
        }
        with training(3, shards, tmp_path / optimizer, settings, prepare=list_collectives) as job:
            (step,) = (json.loads(line) for line in job.finish()[1][0].splitlines() if line.startswith("{"))
        return sum(size for _, size, *_ in step["sent"])

    assert 1 < gathered("muon") / gathered("adamw") < 1.1


def test_deepspeeds_own_monitor_gets_the_runs_loss(shards, tmp_path):
    monitor = {"enabled": True, "output_path": str(tmp_path), "job_name": "monitor"}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, "csv_monitor": monitor}))
    train(shards, tmp_path / "run", {"deepspeed": tmp_path / "ds.json", "train.micro_tokens": 150})
    (file,) = (tmp_path / "monitor").glob("*train_loss.csv")
    logged = [float(line.split(",")[1]) for line in file.read_text().splitlines()[1:]]
    assert logged == pytest.approx([line["loss"] for line in metrics(tmp_path / "run")])


def test_no_padding_reaches_a_linear_layer(shards):
    _, model, batch, head = one_batch(shards)
    rows = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, x, name=name: rows.update({name: x[0].shape[:-1].numel()}))
    model(batch.packed_batches[0].unpack(), head)

    assert rows["decoder.proj_b"] == batch.entries["source"].sum()
    assert rows["decoder.decoder.layers.1.linear1"] == batch.tokens + 16  # and a prefix for each sample
    assert rows["aligner.y_encoder.blocks.1.linear1"] == batch.entries["y"].sum()
    assert batch.tokens < 0.7 * 16 * batch.entries["target"].max()


@pytest.mark.parametrize("conditioning", CONDITIONINGS)
def test_the_reported_parameters_are_those_that_get_a_gradient(shards, conditioning):
    _, model, batch, head = one_batch(shards, conditioning)
    token_losses, pairs, _ = model(batch.packed_batches[0].unpack(), head)
    (token_losses["ce"].sum() + (0 if pairs is None else (pairs * torch.randn_like(pairs)).sum())).backward()

    def trained(name, parameter):
        if "in_proj" not in name:
            return parameter.numel() * bool(parameter.grad.abs().max() > 1e-7)
        # Judged by the weights: a key's bias never matters to a softmax, in any transformer.
        weights = model.get_parameter(name.replace("bias", "weight")).grad.chunk(3)
        return sum(parameter.numel() // 3 for grad in weights if grad.abs().max() > 1e-5)

    assert model.count_trained_parameters() == sum(trained(*item) for item in model.named_parameters())


def test_the_flop_estimate_is_close_to_torchs_count(shards):
    config, model, batch, head = one_batch(shards)
    with FlopCounterMode(display=False) as counter:
        token_losses, pairs, _ = model(batch.packed_batches[0].unpack(), head)
        (token_losses["ce"].sum() + pairs.sum()).backward()
    estimate = (
        Flops(config.model, config.aligner, config.train, Manifest.read(shards).encoder.shape)
        .sample_flops(batch.entries)
        .sum()
    )
    assert estimate == pytest.approx(counter.get_total_flops(), rel=0.25)


def test_the_rate_warms_up_holds_and_decays_over_the_last_fifth():
    rates = [learning_rate(step, 20, 4, TrainConfig(lr=1)) for step in range(1, 21)]
    assert rates == pytest.approx([0.25, 0.5, 0.75] + [1] * 13 + [0.8, 0.6, 0.4, 0.2])
    assert learning_rate(1, 1, 0, TrainConfig(lr=1)) == 1


def test_a_short_run_reaches_its_rate_and_without_validation_rows_is_not_sent_to_eval(
    source, encoder, tmp_path, capsys
):
    run = train(
        build(source, tmp_path / "shards", encoder, "--val_fraction=0"), tmp_path / "a run", {"train.warmup_steps": 20}
    )
    assert [line["lr"] for line in metrics(run)][:3] == [0.0015, 0.003, 0.003]
    assert f"Next: semdec generate '{run}'" in capsys.readouterr().err
