"""Putting a job together, for a new run or from its checkpoint."""

import logging
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch

from semdec.batches.auto_settings import resolve_config
from semdec.batches.mixture import Mixture
from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import BatchReader
from semdec.batches.stream import BatchStream
from semdec.cluster.world import World, connected, find_world
from semdec.errors import SemdecError, counted
from semdec.frozen.tokens import Tokenizers
from semdec.frozen.vocabulary import Vocabulary, read_embedding_matrix
from semdec.models.joint import JointModel
from semdec.models.scaling import NO_SCALING
from semdec.saved.checkpoint import Header, Progress, State, begun_with, checkpoint_path, read_checkpoint, saved_steps
from semdec.saved.model_folder import ModelFolder
from semdec.settings.run import Config, TrainConfig
from semdec.settings.schema import defining_settings
from semdec.shards.manifest import Manifest
from semdec.training.ds_config import read_ds_config, with_precision
from semdec.training.engine import Engine
from semdec.training.execution_mode import EAGER, ExecutionMode, keep_compiled_code
from semdec.training.normalization import fit_feature_norms
from semdec.training.optimizer import warmup_steps
from semdec.training.parity_check import verified_mode
from semdec.training.run_folder import claim
from semdec.training.sampled_softmax import NegativeSampler, target_counts
from semdec.training.saver import Saver, remember_paths
from semdec.training.step import Objective
from semdec.training.tracking import Callback, Tracker
from semdec.training.validation import Validator

log = logging.getLogger("semdec")

_SIZES = "model.d_model", "model.nhead", "model.num_decoder_layers", "model.dim_feedforward", "model.block"
_Y_SIZES = "y_encoder.hidden_dim", "y_encoder.embed_dim", "y_encoder.num_heads", "y_encoder.num_blocks"


@dataclass(frozen=True)
class Job:
    """One process's part in a run."""

    config: Config
    world: World
    steps: int
    warmup_steps: int
    stream: BatchStream
    objective: Objective
    mode: ExecutionMode
    engine: Engine
    validator: Validator
    saver: Saver
    tracker: Tracker | None
    """Only rank 0 has one."""
    calls_back: bool
    """Whether a caller hears of each logged line, and may end the run there."""


def start_job(
    config: Config, ds_path: Path | None, trust_remote_code: bool, cleanup: ExitStack, callback: Callback | None = None
) -> tuple[Job, Progress]:
    """The job, which lasts until `cleanup` ends, and how far its run has come."""
    # Whatever a rank can refuse by itself comes first, before it waits for the others.
    data, world = Mixture(config.data, config.mix, config.aligns), find_world()
    asked, config = config, resolve_config(config, data, begun_with(Path(config.out)))
    manifest, train = data.manifest, config.train
    train.check_ranks(world.size)
    _check_fits(config, manifest)
    if (mode := ExecutionMode.asked(train, world.device)).compiles:
        keep_compiled_code()
    steps, ds_config = train.total_steps(data.epoch), read_ds_config(ds_path, train, world)
    if not saved_steps(Path(config.out)):
        train.check_patience(steps)
    prefetcher = Prefetcher.of(config.data, manifest, config.model, trust_remote_code, world.device)
    embedding_matrix, tokenizers = (
        read_embedding_matrix(config.data, manifest),
        Tokenizers.of_shards(config.data, manifest),
    )

    log.info("Starting DeepSpeed." if world.size == 1 else f"Waiting for {world.size} ranks, and starting DeepSpeed.")
    cleanup.enter_context(connected(world, train.timeout))
    ds_config = with_precision(ds_config, train, world)
    done = world.on_main(lambda: claim(config, manifest, steps, cleanup))
    world.on_main(lambda: remember_paths(Path(config.out), manifest, data.folders))
    with world.together():
        header, model, state = _resume(config, manifest, done) if done else _begin(config, manifest)
    if header.guarded and config.mix:
        data.leave_out(world.on_main(data.held_out_elsewhere))
    reader = BatchReader(data.train, config.model, config.aligner, train, world)
    count_targets = cache(lambda: target_counts(data, world, train.read_threads))
    if not state:
        fit_feature_norms(model.decoder, reader, prefetcher, data.spaced)
        with world.together():
            if config.init_from:
                _take_weights(config.init_from, model, header, manifest)
        if model.decoder.prior:
            model.decoder.prior.recount(torch.from_numpy(count_targets()))
    engine = cleanup.enter_context(closing(Engine(model.parameter_groups(train.optimizer), train, ds_config, world)))
    if state:
        engine.load(state, updates=done - header.progress.skipped)

    embedding_matrix, rows = embedding_matrix.to(world.device, engine.dtype), train.head_rows(len(embedding_matrix))
    model.to(world.device)
    negative_sampler = (
        NegativeSampler(count_targets(), rows, train.seed, world.device, header.draw)
        if rows < len(embedding_matrix)
        else None
    )
    objective = Objective(
        model,
        engine.flat,
        embedding_matrix,
        model.mask_bank(embedding_matrix),
        prefetcher,
        train,
        world,
        negative_sampler,
    )

    saver = cleanup.enter_context(closing(Saver(header, manifest, tokenizers, objective, engine, steps)))
    if state:  # the last job may have died before it wrote the model folders, or the checkpoint may be an older one
        world.on_main(lambda: saver.restore_models(header, state))
    order = data.order(train.seed, train.batch_size, header.shuffle)
    validator = Validator(reader, data, objective, Vocabulary(tokenizers.main, manifest.text), header.shuffle, steps)
    reader = reader if mode is EAGER or done == steps else reader.with_static_shapes(data.spaced)
    lead = int(world.device.type == "cuda")  # a CPU is its own host
    stream = cleanup.enter_context(closing(BatchStream(reader, order, range(done + 1, steps + 1), lead)))
    with world.together():
        first = stream.peek()
        trial = reader.within_static_shapes(first) if first else None
    mode = verified_mode(mode, objective, engine, trial) if trial else EAGER
    tracker = None
    if world.is_main:
        tracker = cleanup.enter_context(closing(Tracker(header, steps, world, engine.dtype, callback)))

    warmup, calls_back = warmup_steps(train, steps, header.guarded), bool(world.all_reduce_max(callback is not None))
    job = Job(config, world, steps, warmup, stream, objective, mode, engine, validator, saver, tracker, calls_back)
    _announce(job, asked, data, done)
    return job, header.progress


def _begin(config: Config, manifest: Manifest) -> tuple[Header, JointModel, State | None]:
    header = Header.of_new_run(config, manifest)
    torch.manual_seed(config.train.seed)
    return header, _model(config, header, manifest), None


def _resume(config: Config, manifest: Manifest, step: int) -> tuple[Header, JointModel, State | None]:
    header, state = read_checkpoint(checkpoint_path(Path(config.out), step))
    model = _model(config, header, manifest)
    model.load_weights(state.weights)
    return replace(header, config=replace(config, init_from=header.config.init_from)), model, state


def _model(config: Config, header: Header, manifest: Manifest) -> JointModel:
    return JointModel(config.model, config.aligner, header.shape, manifest.text.max_target_tokens, header.scale_factors)


def _take_weights(path: str, model: JointModel, header: Header, manifest: Manifest) -> None:
    """For `--init_from`: those that the other run has too. They give its function under this run's standards."""
    folder, config, wanted = ModelFolder(Path(path)), header.config, model.weights() | model.constants()
    info, limit = folder.info, manifest.text.max_target_tokens
    folder.check_suits(config.data, replace(manifest, text=info.text))  # its targets may be longer
    then, now = defining_settings(info.config), defining_settings(config)
    sizes = [flag for flag in now if flag in _SIZES or (flag in _Y_SIZES and config.aligns and info.config.aligns)]
    if changed := [f"--{flag} {then[flag]}" for flag in sizes if then[flag] != now[flag]]:
        raise SemdecError(f"--init_from {path} has other sizes.", f"Pass {' '.join(changed)}.")
    other = folder.load(torch.device("cpu"))
    theirs = NO_SCALING.fold(other.weights() | other.constants())
    theirs |= {name: x for name, x in wanted.items() if name.startswith("standard_")}
    weights = {name: weight.data for name, weight in theirs.items() if name in wanted}
    positions = weights["pos_embed.weight"][:limit]
    weights["pos_embed.weight"] = torch.cat([positions, wanted["pos_embed.weight"].data[len(positions) :]])
    model.load_weights(wanted | header.scale_factors.unfold(weights))
    new, old = model.weights().keys(), other.weights().keys()
    changes = {"with new": new - old, "without its": old - new}
    parts = {change: sorted({name.split(".")[0] for name in names}) for change, names in changes.items() if names}
    notes = "".join(f", {change} {', '.join(names)}" for change, names in parts.items())
    log.info(f"Starting from {path} at its step {info.step}{notes}.")


def _check_fits(config: Config, manifest: Manifest) -> None:
    """The weights are made on the host, and copied once. If that cannot fit, nothing can."""
    with torch.device("meta"):
        model = JointModel(config.model, config.aligner, manifest.encoder.shape, manifest.text.max_target_tokens)
    size, memory = sum(p.numel() for p in model.parameters()), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if 8 * size > memory:
        raise SemdecError(
            f"these sizes give {size:,} parameters, which do not fit in this machine's {memory / 2**30:,.0f} GiB.",
            "Pass a smaller --model.d_model, or lower the other --model and --y_encoder sizes.",
        )


def _announce(job: Job, asked: Config, data: Mixture, done: int) -> None:
    train, objective, dtype = job.config.train, job.objective, str(job.engine.dtype).removeprefix("torch.")
    log.info(
        f"Training {objective.model.trained_parameters():,} parameters with ZeRO-2 "
        f"on {counted(job.world.size, 'rank')} "
        f"({job.world.device.type}, {dtype}, {'live' if objective.prefetcher.encoder else 'stored'} features): "
        f"{counted(job.steps, 'step')} of {train.batch_size} from {len(data.train):,} samples."
    )
    if job.config.mix:
        parts = (f"{share:.1%} from {folder}" for share, folder in zip(data.shares, data.folders, strict=True))
        log.info(f"Each batch has {', '.join(parts)}.")
    if job.config.model.conditioning != asked.model.conditioning:
        log.info("The shards have Data A alone, so --model.conditioning is a_spread.")
    if job.config.model.head != asked.model.head:
        log.info("The problems have no ids of the vocabulary to copy, so --model.head is tied.")
    if asked.model.spans is None and job.config.model.spans is False and not done:
        log.info("The targets seldom repeat their problems, so --model.spans is false.")
    if None in (asked.model.dropout, asked.train.weight_decay):
        log.info(f"--model.dropout is {job.config.model.dropout}, and --train.weight_decay {train.weight_decay}.")
    if objective.negative_sampler:
        log.info(
            f"The softmax is over {train.sampled_rows:,} of {len(objective.embedding_matrix):,} rows, "
            "so the training loss is an estimate that reads low. Validation is exact."
        )
    if train.optimizer == "muon" and not job.config.model.is_modern:
        log.warning("Muon has trained the classic block worse than AdamW does. Pass --model.block modern with it.")
    if train.steps and train.epochs != TrainConfig.epochs:
        log.warning("train.steps beats train.epochs. To undo a --config file's steps, pass --train.steps null.")
    if done:
        log.info(f"Resuming {job.config.out} after step {done}.")
