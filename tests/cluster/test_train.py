"""Training across two nodes."""

import os
import shutil
import signal
import subprocess

import pytest

from semdec.saved.checkpoint import checkpoint_path, checkpoint_steps
from tests.cluster.network import ADDRESSES, NODES
from tests.ranks import logged_steps, training, wait_until
from tests.support import BIN, DROPOUT, ROOT, assert_same_curve, curve, metrics, snapshot, train, train_flags

pytestmark = pytest.mark.cluster
SCRIPT = "launch/train.sbatch"
ENDLESS = {"train.steps": 10**6, "train.save_every": 5}


def test_sbatch_runs_a_task_per_gpu_and_does_not_requeue_a_finished_job(slurm, run, shards, tmp_path):
    out = tmp_path / "a name with spaces"
    job = slurm.submit("--nodes=2", "--gres=gpu:2", "--job-name=mine", SCRIPT, *train_flags(shards, out))
    assert (job.wait(), job["Restarts"], job["JobName"]) == ("COMPLETED", "0", "mine"), job.log
    assert "ZeRO-2 on 4 ranks" in job.log
    assert_same_curve(curve(out), curve(run))


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ([], "1 rank"),
        (["--nodes=2", "--cpus-per-task=3"], "2 ranks"),
        (["--gres=none", "--ntasks-per-node=3"], "3 ranks"),
    ],
)
def test_flags_given_to_sbatch_beat_the_scripts(slurm, shards, tmp_path, flags, ranks):
    job = slurm.submit(*flags, SCRIPT, *train_flags(shards, tmp_path))
    assert job.wait() == "COMPLETED", job.log
    assert f"ZeRO-2 on {ranks}" in job.log


def test_an_error_is_not_requeued_and_the_users_deepspeed_file_is_the_one_used(slurm, shards, tmp_path):
    (tmp_path / "mine.json").write_text('{"zero_optimization": {"stage": 3}}')
    job = slurm.submit(SCRIPT, "--deepspeed", tmp_path / "mine.json", *train_flags(shards, tmp_path / "run"))
    assert (job.wait(), job["Restarts"]) == ("FAILED", "0")
    assert "mine.json asks for ZeRO stage 3" in job.log


def test_usr1_saves_requeues_repeats_no_step_and_leaves_no_trace(slurm, shards, tmp_path):
    settings, out = DROPOUT | {"train.steps": 150, "train.eval_every": 50}, tmp_path / "warned"
    whole = slurm.submit("--nodes=2", SCRIPT, *train_flags(shards, tmp_path / "whole", settings))
    job = slurm.submit("--nodes=2", SCRIPT, *train_flags(shards, out, settings))
    for restarts, to_whom in enumerate(([], ["--batch"])):
        wait_until(lambda: logged_steps(out) and job.log.count("Training") > restarts)  # noqa: B023
        slurm.run("scancel", "--signal=USR1", *to_whom, job.number)
        wait_until(lambda: job.log.count("Stopped by SIGUSR1") > restarts)  # noqa: B023
        so_far = metrics(out)

    assert (job.wait(), job["Restarts"], whole.wait()) == ("COMPLETED", "2", "COMPLETED"), job.log
    assert metrics(out)[: len(so_far)] == so_far  # with their timings, so none of these steps ran again
    assert curve(out) == curve(tmp_path / "whole")


@pytest.mark.parametrize(
    "script", [["--nodes=2", SCRIPT], ["--array=0", "launch/ablate.sbatch", "--vary=train.seed=0"]]
)
def test_a_preempted_job_saves_comes_back_and_finishes(slurm, shards, tmp_path, script):
    job = slurm.submit(*script, *train_flags(shards, tmp_path, {"train.steps": 200, "train.save_every": 0}))
    out = tmp_path if SCRIPT in script else tmp_path / "train.seed=0"
    wait_until(lambda: logged_steps(out))
    urgent = slurm.submit("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    assert urgent.wait() == "COMPLETED"
    so_far = metrics(out)
    assert checkpoint_steps(out) == [len(so_far)], job.log

    assert (job.wait(), job["Restarts"]) == ("COMPLETED", "1"), job.log
    assert "Stopped by SIGTERM" in job.log
    assert (metrics(out)[: len(so_far)], logged_steps(out)) == (so_far, 200)


def test_the_time_limit_warns_the_ranks(slurm, shards, tmp_path):
    job = slurm.submit("--time=3", SCRIPT, *train_flags(shards, tmp_path, ENDLESS))
    wait_until(lambda: job["Restarts"] != "0" and checkpoint_steps(tmp_path), pause=0.5)
    assert "Stopped by SIGUSR1" in job.log


def test_scancel_saves_and_ends_the_job(slurm, shards, tmp_path):
    job = slurm.submit("--nodes=2", SCRIPT, *train_flags(shards, tmp_path, ENDLESS, {"train.save_every": 0}))
    wait_until(lambda: logged_steps(tmp_path))
    slurm.run("scancel", job.number)
    assert (job.wait(), job["Restarts"]) == ("CANCELLED", "0")
    assert checkpoint_steps(tmp_path)[-1:] == [logged_steps(tmp_path)], job.log


@pytest.mark.parametrize("fault", ["dead link", "dead rank"])
def test_both_nodes_exit_after_a_fault_and_the_run_resumes(slurm, shards, tmp_path, fault):
    out, flat = tmp_path / "run", {"train.timeout": 10, "train.lr": 1e-4}
    job = slurm.submit("--nodes=2", SCRIPT, *train_flags(shards, out, ENDLESS, flat))
    wait_until(lambda: checkpoint_steps(out))
    assert all(job.ranks(node) for node in NODES)
    if fault == "dead link":
        slurm.network.set_link("down")
    else:
        os.kill(job.ranks("node2")[0], signal.SIGKILL)
    wait_until(lambda: not any(job.ranks(node) for node in NODES), timeout=25, pause=0.2)  # before srun would step in
    slurm.network.set_link("up")
    assert (job.wait(), job["Restarts"]) == ("FAILED", "0")
    assert "rank 0 lost contact with the other ranks" in job.log

    longer = flat | {"train.steps": 2 * logged_steps(out) + 5}
    again = slurm.submit("--nodes=2", SCRIPT, *train_flags(shards, out, longer))
    assert again.wait() == "COMPLETED"
    assert "Resuming" in again.log
    assert_same_curve(metrics(out), curve(train(shards, tmp_path / "whole", longer))[:-1])


def test_plain_srun_gives_the_same_run(slurm, run, shards, tmp_path):
    slurm.run("srun", "--nodes=2", "--ntasks=3", "semdec", "train", *train_flags(shards, tmp_path))
    assert_same_curve(curve(tmp_path), curve(run))


def test_the_doctor_reports_the_ranks_of_both_nodes(slurm, tmp_path):
    report = slurm.run("srun", "--nodes=2", "--ntasks=3", "semdec", "doctor", "--out", tmp_path / "run")
    assert [line.split()[0] for line in report.splitlines()] == ["ok"] * 6
    assert "rank 2" in report


def test_deepspeed_with_a_hostfile_gives_the_same_run(slurm, run, shards, tmp_path):
    (tmp_path / "hostfile").write_text("node1 slots=2\nnode2 slots=1\n")
    launcher = [BIN / "deepspeed", "--hostfile", tmp_path / "hostfile", "--no_ssh", "--master_addr", ADDRESSES["node1"]]
    script = ["launch/train.py", "--deepspeed", "ds_configs/zero2.json", *train_flags(shards, tmp_path / "run")]
    lines = [slurm.network.on(node, *launcher, "--node_rank", rank, *script) for rank, node in enumerate(NODES)]
    nodes = [subprocess.Popen(line, cwd=ROOT, stderr=subprocess.PIPE, text=True) for line in lines]
    logs = [node.communicate(timeout=200)[1] for node in nodes]

    assert [node.returncode for node in nodes] == [0, 0], logs
    assert "ZeRO-2 on 3 ranks" in logs[0]
    assert_same_curve(curve(tmp_path / "run"), curve(run))


def test_a_full_disk_stops_all_ranks_and_spares_the_checkpoints(shards, run, tmp_path):
    size = sum(map(len, snapshot(run).values())) + checkpoint_path(run, 6).stat().st_size // 2
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "small", tmp_path], check=True)
    try:
        out = shutil.copytree(run, tmp_path / "run")
        with training(2, shards, out, {"train.steps": 8}) as job:
            codes, logs = job.finish()
        assert codes == [1, 1]
        assert all(f"No space left on device: '{checkpoint_path(out, 8)}'" in log for log in logs)
        assert snapshot(out / "checkpoints") == snapshot(run / "checkpoints")

        subprocess.run(["mount", "-o", f"remount,size={2 * size}", tmp_path], check=True)
        assert logged_steps(train(shards, out, {"train.steps": 8})) == 8
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_an_array_runs_an_ablation_through_a_requeue_and_ends_in_the_comparison(slurm, shards, tmp_path):
    flags = *train_flags(shards, tmp_path, {"train.steps": 80}), "--vary", "model.conditioning=both,none"
    job = slurm.submit("--array=0-1", "launch/ablate.sbatch", *flags)
    wait_until(lambda: logged_steps(tmp_path / "model.conditioning=both"))
    slurm.run("scancel", "--signal=USR1", f"{job.number}_0")
    job.wait()
    assert "Stopped by SIGUSR1" in job.log
    assert "model.conditioning=none" in (tmp_path / "report.html").read_text()
