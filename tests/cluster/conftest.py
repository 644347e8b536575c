import tempfile
from pathlib import Path

import pytest

from tests.cluster.network import Network
from tests.cluster.slurm import Slurm


@pytest.fixture(scope="session")
def cluster():
    with tempfile.TemporaryDirectory() as folder, Network(Path(folder)) as network:
        yield Slurm(network, Path(folder))


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.network.set_link("up")
    cluster.run("scancel", "--me")
    cluster.wait_until_idle()
