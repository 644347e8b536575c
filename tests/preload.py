"""The fork server of `tests.ranks` imports this module once, so that no rank has to repeat its work."""

# ruff: noqa: E402, F401
import gc

gc.disable()  # importing makes millions of objects and no garbage

import deepspeed.runtime.zero.muon.muon_optimizer
import pytest
from pydantic import TypeAdapter
from transformers import AutoModel, AutoTokenizer, PreTrainedModel

import data_prep.build
import semdec.training.loop
from semdec.cli.parser import Parser
from semdec.settings.run import Config
from tests import shortcuts

shortcuts.start()
Parser("", None).add_settings(Config)  # fills the cache of help texts
gc.freeze()  # or a collection in a rank would touch, and so copy, every page that it shares with the server
gc.enable()
