"""Putting a job together, for a new run or from its checkpoint."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from semdec.config import Config, TrainConfig
from semdec.data.candidates import Proposal, target_counts
from semdec.data.feeder import Feeder
from semdec.data.manifest import Manifest
from semdec.data.order import Order
from semdec.data.reader import read_table
from semdec.data.shards import Split
from semdec.data.stream import SampleStream
from semdec.models.flops import head_rows
from semdec.models.joint import JointModel
from semdec.saved.checkpoint import Header, checkpoint_path, read_checkpoint
from semdec.training.ds_config import read_ds_config, with_precision
from semdec.training.engine import Engine
from semdec.training.fast_paths import FastPaths
from semdec.training.feeding import live_encoder, make_reader
from semdec.training.init_from import initial_weights
from semdec.training.job import Job
from semdec.training.memory import check_fits
from semdec.training.run_folder import RunFolder
from semdec.training.tracking import Tracker
from semdec.training.validation import Validator
from semdec.world import World, connected, find_world

log = logging.getLogger("semdec")


def start_job(config: Config, ds_path: Path, trust_remote_code: bool, cleanup: ExitStack) -> Job:
    """This process's part in the run. It lasts until `cleanup` ends."""
    # Whatever a rank can refuse by itself comes first, before it waits for the others.
    data, train = config.data, config.train
    manifest, world = Manifest.read(data), find_world()
    train_split, val_split = Split(data, manifest, "train"), Split(data, manifest, "val")
    train.check_ranks(world.size)
    check_fits(config, manifest)
    steps, ds_config = train.total_steps(len(train_split)), read_ds_config(ds_path, train, world)
    feeder = Feeder(world.device, live_encoder(data, manifest, config, trust_remote_code, world))
    table, folder = read_table(data, manifest), RunFolder(config, manifest)

    log.info("Starting DeepSpeed." if world.size == 1 else f"Waiting for {world.size} ranks, and starting DeepSpeed.")
    cleanup.enter_context(connected(world, train.timeout))
    ds_config = with_precision(ds_config, train, world)
    done = world.on_main(lambda: folder.claim(steps, cleanup))
    header, model, engine = (
        _resume(config, manifest, ds_config, world, folder, done)
        if done
        else _begin(config, manifest, ds_config, world)
    )
    cleanup.callback(engine.close)

    table, rows = table.to(world.device, engine.dtype), head_rows(config, manifest.encoder.shape)
    proposal = None
    if rows < len(table):
        proposal = Proposal(target_counts(train_split, world, train.read_threads), rows, train.seed)
    fast = FastPaths.check(config, rows, table, world)
    reader, val_reader = (make_reader(split, config, world, fast.pattern) for split in (train_split, val_split))
    validator = Validator(val_reader, feeder, train.eval_samples, header.shuffle) if val_split else None
    order, remaining = Order(len(train_split), train.seed, header.shuffle), range(done + 1, steps + 1)
    stream = cleanup.enter_context(closing(SampleStream(reader, order, train.batch_size, remaining)))
    tracker = cleanup.enter_context(closing(Tracker(config, done, steps))) if world.is_main else None

    job = Job(
        config=config,
        world=world,
        steps=steps,
        header=header,
        model=model,
        engine=engine,
        table=table,
        proposal=proposal,
        fast=fast,
        stream=stream,
        feeder=feeder,
        validator=validator,
        folder=folder,
        tracker=tracker,
    )
    _announce(job, len(train_split))
    return job


def _begin(
    config: Config, manifest: Manifest, ds_config: dict[str, Any], world: World
) -> tuple[Header, JointModel, Engine]:
    header = Header.of_new_run(config, manifest)
    torch.manual_seed(config.train.seed)
    model = JointModel(config, header.shape, manifest.text.max_target_tokens, header.gains)
    if config.init_from:
        with world.together():
            theirs = initial_weights(config.init_from, model.weights().keys(), config, manifest)
            model.load_weights(model.weights() | header.gains.unfold(theirs))
    return header, model, Engine(model.parameter_groups(), config.train, ds_config, world)


def _resume(
    config: Config, manifest: Manifest, ds_config: dict[str, Any], world: World, folder: RunFolder, step: int
) -> tuple[Header, JointModel, Engine]:
    with world.together():
        header, state = read_checkpoint(checkpoint_path(folder.path, step))
    # The last job may have died before it wrote the model folders, or the checkpoint may be an older one.
    world.on_main(lambda: folder.save_models(header, state))
    model = JointModel(config, header.shape, manifest.text.max_target_tokens, header.gains)
    engine = Engine(model.parameter_groups(), config.train, ds_config, world)
    engine.load(state, updates=step - header.progress.skipped)
    return header, model, engine


def _announce(job: Job, samples: int) -> None:
    train, ranks, features = job.config.train, job.world.size, "live" if job.feeder.encoder else "stored"
    log.info(
        f"Training {job.model.trained_parameters():,} parameters with ZeRO-2 on {ranks} rank{'s' * (ranks > 1)} "
        f"({job.world.device.type}, {str(job.engine.dtype).removeprefix('torch.')}, {features} features): "
        f"{job.steps:,} steps of {train.batch_size} from {samples:,} samples."
    )
    if job.proposal:
        log.info(
            f"The softmax is over {train.sampled_rows:,} of {len(job.table):,} rows, "
            "so the training loss is an estimate that reads low. Validation is exact."
        )
    if train.steps and train.epochs != TrainConfig.epochs:
        log.warning("train.steps beats train.epochs. To undo a --config file's steps, pass --train.steps null.")
    if job.progress.step:
        log.info(f"Resuming {job.config.out} after step {job.progress.step}.")
