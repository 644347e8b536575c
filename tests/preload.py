"""What `tests.ranks` does once, so that no rank has to: the imports."""

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
import pytest  # noqa: F401
from transformers import AutoModel, AutoTokenizer, PreTrainedModel  # noqa: F401

import data_prep.build  # noqa: F401
import semdec.training.loop  # noqa: F401
