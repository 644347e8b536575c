import json

import pytest

from tests.cluster.network import CARD
from tests.support import MODERN, semdec, train_flags

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("settings", [{}, {"train.micro_tokens": 150}, MODERN], ids=str)
def test_the_planned_traffic_is_what_crosses_the_cable(slurm, shards, tmp_path, capsys, settings):
    def bytes_sent(steps):
        flags = train_flags(shards, tmp_path / str(steps), {"train.steps": steps}, settings)
        capsys.readouterr()
        semdec("plan", *flags, "--cluster.nodes=2", "--cluster.gpus_per_node=1", "--cluster.precision=fp32", "--json")
        planned = steps * json.loads(capsys.readouterr().out)["estimates"]["sent_bytes_per_step"]
        before = int(slurm.run("cat", f"/sys/class/net/{CARD}/statistics/tx_bytes"))
        slurm.run("srun", "--nodes=2", "semdec", "train", *flags)
        return planned, int(slurm.run("cat", f"/sys/class/net/{CARD}/statistics/tx_bytes")) - before

    # The difference leaves out what starting and saving send.
    planned, real = (long - short for long, short in zip(bytes_sent(8), bytes_sent(1), strict=True))
    assert planned == pytest.approx(real, rel=0.05)
