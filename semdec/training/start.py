"""This module assembles a training job, either for a new run or from a run's newest checkpoint.

A run is one training from its first step to its last, stored in the folder `--out`. A job is one launch of the
training command. A run that is interrupted or extended takes several jobs.
"""

import logging
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from semdec.batches.auto_settings import resolve_config, restore_config
from semdec.batches.mixture import Mixture
from semdec.batches.order import Sampling
from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import BatchReader
from semdec.batches.stream import BatchStream
from semdec.cluster.process_group import find_world, join_process_group
from semdec.cluster.world import World
from semdec.errors import SemdecError, pluralize
from semdec.frozen.tokens import Tokenizers
from semdec.frozen.vocabulary import Vocabulary, read_embedding_matrix
from semdec.models.joint import JointModel
from semdec.saved.checkpoint import (
    CheckpointTensors,
    Header,
    Progress,
    checkpoint_path,
    peek_newest_header,
    read_checkpoint,
)
from semdec.saved.lineage import record_ancestors
from semdec.settings.run import DEFAULT_EPOCHS, Config
from semdec.shards.manifest import Manifest
from semdec.training.ctc_loss import CtcLoss
from semdec.training.ds_config import read_ds_config, resolve_precision
from semdec.training.engine import Engine
from semdec.training.execution_mode import EAGER, ExecutionMode, use_persistent_compile_cache
from semdec.training.init_from import load_initial_weights
from semdec.training.normalization import fit_feature_norms
from semdec.training.optimizer import warmup_steps
from semdec.training.parity_check import verified_mode
from semdec.training.run_folder import claim_run_folder, remember_input_paths
from semdec.training.sampled_softmax import NegativeSampler, count_target_tokens
from semdec.training.saver import Saver
from semdec.training.step import Objective
from semdec.training.tracking import Callback, Tracker
from semdec.training.validation import Validator

log = logging.getLogger("semdec")

_HOST_BYTES_PER_PARAMETER = 8  # The fp32 weights are created on the host, and copied once.


@dataclass(frozen=True)
class Job:
    """A `Job` holds everything that one rank needs to run the training loop."""

    config: Config
    """The run's settings, with the automatic ones resolved."""
    world: World
    steps: int
    """The total number of steps in the run, including those that earlier jobs have taken."""
    warmup_steps: int
    stream: BatchStream
    objective: Objective
    mode: ExecutionMode
    engine: Engine
    validator: Validator
    saver: Saver
    tracker: Tracker | None
    """The logger of metrics, which only rank 0 has."""
    has_callback: bool
    """Whether the user passed a callback, which receives each line of metrics and may stop the job."""


@dataclass(frozen=True)
class _Setup:
    """A `_Setup` holds the settings and inputs that a rank loads before it connects to the other ranks."""

    config: Config
    data: Mixture
    world: World
    steps: int
    requested_mode: ExecutionMode
    ds_config: dict[str, Any]
    prefetcher: Prefetcher
    embedding_matrix: Tensor
    tokenizers: Tokenizers
    sampling: Sampling = "random"
    """How the run picks the samples that it measures. A resumed run takes this from its checkpoint."""

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizers.main, self.data.manifest.text)

    @cached_property
    def token_counts(self) -> np.ndarray:
        """The frequency of each token id in the training targets. All ranks must make the first access together."""
        return count_target_tokens(self.data, self.world, self.config.train.read_threads, self.sampling)


def start_job(
    config: Config, ds_path: Path | None, trust_remote_code: bool, cleanup: ExitStack, callback: Callback | None = None
) -> tuple[Job, Progress]:
    """Build this rank's job, and return it with the run's progress so far. Closing `cleanup` releases the job."""
    setup = _load_and_check_inputs(config, ds_path, trust_remote_code)
    setup = _connect_ranks(setup, cleanup)
    header, model, checkpoint_state = _create_or_resume_run(setup, cleanup)
    setup = replace(setup, sampling=header.sampling)

    reader = _make_reader(setup, header)
    if checkpoint_state is None:
        _initialize_model(setup, header, model, reader)
    engine = _start_engine(setup, header, model, checkpoint_state, cleanup)
    objective = _make_objective(setup, header, model, engine)
    saver = _start_saver(setup, header, objective, engine, checkpoint_state, cleanup)
    validator = Validator(reader, setup.data, objective, setup.vocabulary, header.shuffle, setup.steps)
    stream, mode = _start_stream_and_verify_mode(setup, header, reader, objective, engine, cleanup)
    tracker = _start_tracker(setup, header, engine, callback, cleanup)

    job = Job(
        config=setup.config,
        world=setup.world,
        steps=setup.steps,
        warmup_steps=warmup_steps(setup.config.train, setup.steps, header.caps_warmup),
        stream=stream,
        objective=objective,
        mode=mode,
        engine=engine,
        validator=validator,
        saver=saver,
        tracker=tracker,
        has_callback=bool(setup.world.all_reduce_max(callback is not None)),
    )
    _log_job_summary(job, config, setup.data, header.progress.step)
    return job, header.progress


def _load_and_check_inputs(requested: Config, ds_path: Path | None, trust_remote_code: bool) -> _Setup:
    """Do everything that needs no other rank, so that a bad command fails at once and not after a wait for them."""
    data = Mixture.of(requested)
    world = find_world()
    # A resumed run loads its automatic settings from its checkpoint, and a new run chooses them from the data.
    header = peek_newest_header(Path(requested.out))
    config = restore_config(requested, data, header.config) if header else resolve_config(requested, data)

    config.train.check_ranks(world.size)
    _check_model_fits_in_memory(config, data.manifest)
    requested_mode = ExecutionMode.from_config(config.train, world.device)
    if requested_mode.uses_compiler:
        use_persistent_compile_cache()
    steps = config.train.total_steps(data.epoch_size)
    ds_config = read_ds_config(ds_path, config.train, world)
    if not header:
        config.train.check_patience(steps)
    return _Setup(
        config=config,
        data=data,
        world=world,
        steps=steps,
        requested_mode=requested_mode,
        ds_config=ds_config,
        prefetcher=Prefetcher.of(config.data, data.manifest, config.model, trust_remote_code, world.device),
        embedding_matrix=read_embedding_matrix(config.data, data.manifest),
        tokenizers=Tokenizers.of_shards(config.data, data.manifest),
    )


def _check_model_fits_in_memory(config: Config, manifest: Manifest) -> None:
    """Raise if the host's memory is too small even to create the weights."""
    with torch.device("meta"):
        model = JointModel(config.model, config.aligner, manifest.encoder.shape, manifest.text.max_target_tokens)
    num_parameters = sum(parameter.numel() for parameter in model.parameters())
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if num_parameters * _HOST_BYTES_PER_PARAMETER > host_bytes:
        raise SemdecError(
            f"these sizes give {num_parameters:,} parameters, "
            f"which do not fit in this machine's {host_bytes / 2**30:,.0f} GiB.",
            "Pass a smaller --model.d_model, or lower the other --model and --y_encoder sizes.",
        )


def _connect_ranks(setup: _Setup, cleanup: ExitStack) -> _Setup:
    """Join the process group, and add a precision that all ranks support to the DeepSpeed config."""
    world = setup.world
    log.info("Starting DeepSpeed." if world.size == 1 else f"Waiting for {world.size} ranks, and starting DeepSpeed.")
    cleanup.enter_context(join_process_group(world, setup.config.train.timeout))
    return replace(setup, ds_config=resolve_precision(setup.ds_config, setup.config.train, world))


def _create_or_resume_run(setup: _Setup, cleanup: ExitStack) -> tuple[Header, JointModel, CheckpointTensors | None]:
    """Lock the run's folder, and return the run's header, its model and its checkpoint's tensors.

    A new run gets a randomly initialized model, and None for the tensors.
    """
    config = setup.config
    manifest = setup.data.manifest
    run = Path(config.out)
    resume_step = setup.world.run_on_main(lambda: claim_run_folder(config, manifest, setup.steps, cleanup))
    setup.world.run_on_main(lambda: remember_input_paths(run, manifest, setup.data.folders))
    ancestors = None
    if resume_step == 0 and config.init_from:
        ancestors = setup.world.run_on_main(partial(record_ancestors, run, Path(config.init_from)))

    with setup.world.fail_together():
        if resume_step == 0:
            header = Header.for_new_run(config, manifest, ancestors)
            torch.manual_seed(config.train.seed)
            return header, _make_model(header, manifest), None

        header, state = read_checkpoint(checkpoint_path(run, resume_step))
        # Later checkpoints record this job's settings, such as a higher number of steps. `init_from` keeps its
        # original spelling, because that string is hashed into the run's id.
        header = replace(header, config=replace(config, init_from=header.config.init_from))
        model = _make_model(header, manifest)
        model.load_weights(state.weights)
        return header, model, state


def _make_model(header: Header, manifest: Manifest) -> JointModel:
    config = header.config
    return JointModel(config.model, config.aligner, header.shape, manifest.text.max_target_tokens, header.scale_factors)


def _make_reader(setup: _Setup, header: Header) -> BatchReader:
    """Return the reader of training batches, after excluding the samples that another shard set validates on."""
    config = setup.config
    if config.mix and header.excludes_held_out:
        setup.data.exclude(setup.world.run_on_main(setup.data.find_validation_leaks))
    return BatchReader(setup.data.train, config.model, config.aligner, config.train, setup.world)


def _initialize_model(setup: _Setup, header: Header, model: JointModel, reader: BatchReader) -> None:
    """Set the parts of a new run's model that are not random: feature norms, `--init_from` weights and token prior."""
    fit_feature_norms(model.decoder, reader, setup.prefetcher, setup.data.pick_samples)
    with setup.world.fail_together():
        if setup.config.init_from:
            load_initial_weights(model, setup.config.init_from, header, setup.data.manifest)
    if model.decoder.prior:
        model.decoder.prior.switch_counts(torch.from_numpy(setup.token_counts))


def _start_engine(
    setup: _Setup, header: Header, model: JointModel, checkpoint_state: CheckpointTensors | None, cleanup: ExitStack
) -> Engine:
    """Start the DeepSpeed engine, and restore the optimizer's state if the run is being resumed."""
    train = setup.config.train
    engine = Engine(model.parameter_groups(train.optimizer), train, setup.ds_config, setup.world)
    cleanup.enter_context(closing(engine))
    if checkpoint_state:
        engine.load_state(checkpoint_state, updates=header.progress.step - header.progress.skipped)
    return engine


def _make_objective(setup: _Setup, header: Header, model: JointModel, engine: Engine) -> Objective:
    """Move the model and the frozen embedding matrix to the device, and build the training loss on them."""
    train = setup.config.train
    device = setup.world.device
    embedding_matrix = setup.embedding_matrix.to(device, engine.dtype)
    model.to(device)

    vocab_size = len(embedding_matrix)
    softmax_size = train.softmax_size(vocab_size)
    negative_sampler = None
    if softmax_size < vocab_size:
        negative_sampler = NegativeSampler(setup.token_counts, softmax_size, train.seed, device, header.draw)
    mask_bank = model.mask_bank(embedding_matrix)
    ctc = CtcLoss(setup.config.model, setup.vocabulary) if setup.config.model.has_ctc_head else None
    return Objective(
        model, engine.flat, embedding_matrix, mask_bank, setup.prefetcher, train, setup.world, negative_sampler, ctc
    )


def _start_saver(
    setup: _Setup,
    header: Header,
    objective: Objective,
    engine: Engine,
    checkpoint_state: CheckpointTensors | None,
    cleanup: ExitStack,
) -> Saver:
    """Start the saver, and make the model folders match the checkpoint if the run is being resumed."""
    saver = Saver(header, setup.data.manifest, setup.tokenizers, objective, engine, setup.steps)
    cleanup.enter_context(closing(saver))
    if checkpoint_state:
        # The previous job may have died before it wrote the model folders, or its newest checkpoint may be lost.
        setup.world.run_on_main(lambda: saver.restore_models(checkpoint_state))
    return saver


def _start_stream_and_verify_mode(
    setup: _Setup, header: Header, reader: BatchReader, objective: Objective, engine: Engine, cleanup: ExitStack
) -> tuple[BatchStream, ExecutionMode]:
    """Start reading the batches of the remaining steps, and test the requested execution mode on the first batch.

    The returned mode is a slower one if the requested mode fails the parity check against eager execution.
    """
    train = setup.config.train
    remaining_steps = range(header.progress.step + 1, setup.steps + 1)
    if remaining_steps and setup.requested_mode is not EAGER:
        reader = reader.with_static_shapes(partial(setup.data.pick_samples, sampling=setup.sampling))
    order = setup.data.order(train.seed, train.batch_size, header.shuffle)
    # The host can launch one step ahead of a GPU. On a CPU, launching a step is the same as running it.
    steps_ahead = 1 if setup.world.device.type == "cuda" else 0
    stream = BatchStream(reader, order, remaining_steps, steps_ahead)
    cleanup.enter_context(closing(stream))

    with setup.world.fail_together():
        first_batch = stream.peek()
        test_batch = reader.replace_outliers(first_batch) if first_batch else None
    if not test_batch:
        return stream, EAGER
    return stream, verified_mode(setup.requested_mode, objective, engine, test_batch)


def _start_tracker(
    setup: _Setup, header: Header, engine: Engine, callback: Callback | None, cleanup: ExitStack
) -> Tracker | None:
    if not setup.world.is_main:
        return None
    return cleanup.enter_context(closing(Tracker(header, setup.steps, setup.world, engine.dtype, callback)))


def _log_job_summary(job: Job, requested: Config, data: Mixture, resume_step: int) -> None:
    """Log what the job will train, which settings were chosen automatically, and which look like mistakes."""
    model = job.config.model
    train = job.config.train
    dtype = str(job.engine.dtype).removeprefix("torch.")
    features = "live" if job.objective.prefetcher.encoder else "stored"
    log.info(
        f"Training {job.objective.model.count_trained_parameters():,} parameters with ZeRO-2 "
        f"on {pluralize(job.world.size, 'rank')} ({job.world.device.type}, {dtype}, {features} features): "
        f"{pluralize(job.steps, 'step')} of {train.batch_size} from {len(data.train):,} samples."
    )
    if job.config.mix:
        parts = (f"{share:.1%} from {folder}" for share, folder in zip(data.weights, data.folders, strict=True))
        log.info(f"Each batch has {', '.join(parts)}.")

    if model.conditioning != requested.model.conditioning:
        log.info("The shards have Data A alone, so --model.conditioning is a_spread.")
    if model.head != requested.model.head:
        log.info("The problems have no ids of the vocabulary to copy, so --model.head is tied.")
    if requested.model.spans is None and model.spans is False and not resume_step:
        log.info("The targets seldom repeat their problems, so --model.spans is false.")
    if model.has_ctc_head:
        log.info(
            f"There is a CTC head, with --train.ctc_weight {train.ctc_weight}, "
            f"--model.ctc_stride {model.ctc_stride} and --model.ctc_outputs {model.ctc_outputs}."
        )
    if requested.model.dropout is None or requested.train.weight_decay is None:
        log.info(f"--model.dropout is {model.dropout}, and --train.weight_decay {train.weight_decay}.")
    if job.objective.negative_sampler:
        log.info(
            f"The softmax is over {train.sampled_rows:,} of {len(job.objective.embedding_matrix):,} rows, "
            "so the training loss is an estimate that reads low. Validation is exact."
        )

    if model.has_ctc_head and not job.validator.has_validation_rows:
        log.warning(
            "there are no validation rows to choose the search on, so the model will answer by its CTC head.\n"
            "If the texts are translations or labels, pass --train.ctc_weight 0."
        )
    if train.optimizer == "muon" and not model.is_modern:
        log.warning("Muon has trained the classic block worse than AdamW does. Pass --model.block modern with it.")
    if train.steps and requested.train.epochs not in (None, DEFAULT_EPOCHS):
        log.warning("train.steps beats train.epochs. To undo a --config file's steps, pass --train.steps null.")
    if resume_step:
        log.info(f"Resuming {job.config.out} after step {resume_step}.")
