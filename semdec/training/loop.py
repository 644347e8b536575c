"""The training loop."""

import signal
from contextlib import ExitStack
from pathlib import Path

from semdec.config import Config
from semdec.stopping import StopRequest
from semdec.training.ds_config import PACKAGED
from semdec.training.memory import out_of_memory_explained
from semdec.training.start import start_job


def train(config: Config, ds_config: Path | None, trust_remote_code: bool, stop: StopRequest) -> int:
    """Train to the end and return 0, or until a signal comes and return its number."""
    with out_of_memory_explained(config), ExitStack() as cleanup:
        job = start_job(config, ds_config or PACKAGED, trust_remote_code, cleanup)
        cleanup.enter_context(stop.on(signal.SIGTERM, signal.SIGINT))  # until here, there was nothing to save

        for step in range(job.progress.step + 1, job.steps + 1):
            stopping = job.step(step, stop)
            is_best = job.due(config.train.eval_every) and job.validate()
            if stopping or is_best or job.due(config.train.save_every):
                job.save()
            if stopping:
                name = signal.Signals(stopping).name
                job.leave(f"Stopped by {name}, and saved step {step}. The same command resumes.")
                return stopping

        job.leave(f"Finished at step {job.steps}. Next: semdec eval {config.out}")
        job.warn_if_useless()
        return 0
