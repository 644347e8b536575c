"""A real Slurm on a `Network`: two nodes, each with two make-believe GPUs. Needs slurm-wlm and munge."""

import os
import subprocess
from pathlib import Path

from tests.cluster.network import NODES
from tests.ranks import wait_until
from tests.support import BIN, ROOT


class Slurm:
    """`folder` must have a short path, because it holds sockets. The daemons end with the network."""

    def __init__(self, network, folder):
        self.network, self.folder = network, folder
        self._env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{BIN}:{os.environ['PATH']}"}
        self._configure()
        secrets = {f"--{name}": folder / f"munge.{name}" for name in ("key-file", "socket", "pid-file", "seed-file")}
        self.run("mungekey", "--create", "--keyfile", secrets["--key-file"])
        self._daemon(
            "node1", "munged", "--foreground", "--force", *(f"{flag}={path}" for flag, path in secrets.items())
        )
        wait_until(secrets["--socket"].exists)
        self._daemon("node1", "slurmctld", "-D")
        for node in NODES:
            self._daemon(node, "slurmd", "-D")
        self.wait_until_idle()

    def run(self, *command, check=True):
        """Run a command on the login node, from the checkout, and return its output."""
        line, env = self.network.on("node1", *command), os.environ | self._env
        result = subprocess.run(line, env=env, cwd=ROOT, capture_output=True, text=True, timeout=300)
        assert not check or result.returncode == 0, result.stderr
        return result.stdout

    def submit(self, *args):
        return Job(self, self.run("sbatch", "--parsable", f"--output={self.folder}/%A.out", *args).strip())

    def wait_until_idle(self):
        idle = ("sinfo", "--noheader", "--states=idle", "--format=%D")
        wait_until(lambda: self.run(*idle, check=False).strip() == "2" and not self.run("squeue", "-h"), pause=0.5)

    def _daemon(self, node, *command):
        with (self.folder / f"{command[0]}-{node}.log").open("w") as log:
            subprocess.Popen(self.network.on(node, *command), env=os.environ | self._env, stdout=log, stderr=log)

    def _configure(self):
        folder = self.folder
        settings = {
            "ClusterName": "tests",
            "SlurmctldHost": "node1",
            "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",  # a requeued job waits this out
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "ProctrackType": "proctrack/pgid",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "%n",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "SlurmdParameters": "config_overrides",  # claim more CPUs than the machine has
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "GresTypes": "gpu",
            "NodeName": "node[1-2] CPUs=16 Gres=gpu:2",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "PartitionName": "all Nodes=ALL Default=YES GraceTime=120\nPartitionName=urgent Nodes=ALL PriorityTier=2",
        }
        (folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/card[0-1]\n")
        for name in ("state", *NODES):
            (folder / name).mkdir()
        for card in range(2):
            (folder / f"card{card}").touch()


class Job:
    def __init__(self, slurm, number):
        self.slurm, self.number = slurm, number

    def __getitem__(self, field):
        words = self.slurm.run("scontrol", "show", "job", "--oneliner", self.number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)[field]

    @property
    def log(self):
        return (self.slurm.folder / f"{self.number}.out").read_text()

    def wait(self):
        """Its final state."""
        wait_until(lambda: not self.slurm.run("squeue", "-h", "--jobs", self.number), timeout=400, pause=0.5)
        return self["JobState"]

    def ranks(self, node):
        """The ids of its processes on a node."""

        def is_rank(pid):
            try:
                command, env = (Path(f"/proc/{pid}/{name}").read_text().split("\0") for name in ("cmdline", "environ"))
            except OSError:
                return False
            return "python" in command[0] and f"SLURM_JOB_ID={self.number}" in env

        return [pid for pid in self.slurm.network.pids(node) if is_rank(pid)]
