"""The fork server of `tests.ranks` imports this module once, so that no rank has to import these libraries."""

import gc

gc.disable()  # importing makes millions of objects and no garbage

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: E402, F401
import pytest  # noqa: E402, F401
from transformers import AutoModel, AutoTokenizer, PreTrainedModel  # noqa: E402, F401

import data_prep.build  # noqa: E402, F401
import semdec.training.loop  # noqa: E402, F401
from tests import shortcuts  # noqa: E402

shortcuts.start()
gc.freeze()  # or a collection in a rank would touch, and so copy, every page that it shares with the server
gc.enable()
