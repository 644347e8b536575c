"""What users' programs may rely on. A line of public*.txt changes only with an upgrade step in CHANGELOG.md."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest

import data_prep.cli
import semdec
import semdec.cli.commands
from semdec.cli.parser import Parser
from tests import support

DECODER_METHODS = "__init__", "encode", "forward", "generate"
METHODS = {
    semdec.SemanticConditionedDecoder: DECODER_METHODS,
    semdec.DecoderNoConditioning: DECODER_METHODS,
    semdec.YEncoder: ("__init__", "forward"),
    semdec.TrainedModel: (
        "generate",
        "encode",
        "decode",
        "score",
        "score_features",
        "embed_problems",
        "embed_solutions",
    ),
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])


def arguments():
    """Each command with each of its arguments, from the parser as it is when the help is printed."""
    for program, cli in (("semdec", semdec.cli.commands), ("semdec-prep", data_prep.cli)):
        for name, command in cli.COMMANDS.items():
            parser = Parser("", None)
            with pytest.raises(SystemExit):
                command(parser, ["--help"])
            yield from ((f"{program} {name}", action) for action in parser._actions if action.dest != "help")


def surface():
    """A flag belongs to it if the user docs show it."""
    functions = semdec.build, semdec.compare, semdec.evaluate, semdec.load, semdec.train
    yield from (f"semdec.{name}" for name in semdec.__all__)
    yield from (f"{function.__name__}{signature(function)}" for function in functions)
    yield from (f"{cls.__name__}.{m}{signature(getattr(cls, m))}" for cls, names in METHODS.items() for m in names)
    yield from (f"Answer.{field.name}" for field in dataclasses.fields(semdec.Answer))
    docs = "".join(page.read_text() for page in (support.ROOT / "README.md", *support.ROOT.glob("docs/*.md")))
    shown = set(re.findall(r"--[\w.]*\w", docs))
    for command, action in arguments():
        default = "".join(re.findall(r" \(default: .*\)$", action.help))
        yield from (f"{command} {flag}{default}" for flag in shown.intersection(action.option_strings))


def test_the_public_names_signatures_and_flags_are_the_pinned_ones(capsys):
    found = sorted(surface())
    capsys.readouterr()  # pages of help
    assert found == Path(__file__).with_name("public.txt").read_text().splitlines()


def paths(prefix, value):
    """The name of each value in nested objects. Keys that are numbers are data, and not names."""
    if not isinstance(value, dict) or all(key.isdigit() for key in value):
        return {prefix}
    return {path for key, inner in value.items() for path in paths(f"{prefix}.{key}", inner)}


def test_the_keys_of_all_json_output_are_the_pinned_ones(run, shards, tmp_path, capsys):
    def printed(program, *args):
        capsys.readouterr()
        program(*args, "--json")
        return capsys.readouterr().out

    sampled = support.train(shards, tmp_path / "sampled", {"train.sampled_rows": 8, "train.steps": 1})
    outputs = {
        "inspect": printed(support.prep, "inspect", shards),
        "plan": printed(support.semdec, "plan", "--data", shards),
        "eval": printed(
            support.semdec,
            "eval",
            run,
            "--exact_match",
            "--beams=2",
            "--num_answers=2",
            "--samples",
            tmp_path / "samples.jsonl",
        ),
        "generate": printed(support.semdec, "generate", run, "fox", "--trust_remote_code", "--max_new_tokens=1"),
        "samples": (tmp_path / "samples.jsonl").read_text(),
        "metrics": "".join((folder / "metrics.jsonl").read_text() for folder in (run, sampled)),
    }
    found = {p for name, text in outputs.items() for line in text.splitlines() for p in paths(name, json.loads(line))}
    assert sorted(found) == Path(__file__).with_name("public_keys.txt").read_text().splitlines()


def test_every_argument_has_help():
    assert [(command, action.dest) for command, action in arguments() if not action.help] == []
