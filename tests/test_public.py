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

PROGRAMS = {"semdec": semdec.cli.commands, "semdec-prep": data_prep.cli}
INTERNAL_METHODS = {
    "TrainedModel.__init__",
    "Answer.__init__",
    "SemdecError.__init__",
    "YEncoder.embed_packed",
}
"""The methods of public classes that only semdec itself calls."""


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])


def public_methods(cls):
    """Yield each method that is defined in the class's module and has no leading underscore, and the constructor."""
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        is_public = name == "__init__" or not name.startswith("_")
        qualified_name = f"{cls.__name__}.{name}"
        if is_public and method.__module__ == cls.__module__ and qualified_name not in INTERNAL_METHODS:
            yield f"{qualified_name}{signature(method)}"


def python_interface():
    """Yield a line for each public name, function, method and dataclass field."""
    for name in semdec.__all__:
        yield f"semdec.{name}"
        value = getattr(semdec, name)
        if inspect.isclass(value):
            yield from public_methods(value)
        else:
            yield f"{name}{signature(value)}"
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))


def arguments():
    """Yield each command with each of its arguments, from the parser as it is when the help is printed."""
    for program, cli in PROGRAMS.items():
        for name, command in cli.COMMANDS.items():
            parser = Parser("", None)
            with pytest.raises(SystemExit):
                command(parser, ["--help"])
            yield from ((f"{program} {name}", action) for action in parser.actions if action.dest != "help")


def command_line_interface(capsys):
    """Yield a line for each flag of the two programs, and for each flag of a command that the user docs show."""
    for program, cli in PROGRAMS.items():
        cli.main(["--help"])
        yield from re.findall(rf"{program} --\w+", capsys.readouterr().out)
    docs = "".join(page.read_text() for page in (support.ROOT / "README.md", *support.ROOT.glob("docs/*.md")))
    documented_flags = set(re.findall(r"--[\w.]*\w", docs))
    for command, action in arguments():
        default = "".join(re.findall(r" \(default: .*\)$", action.help))
        yield from (f"{command} {flag}{default}" for flag in documented_flags.intersection(action.option_strings))


def test_the_public_names_signatures_and_flags_are_the_pinned_ones(capsys):
    lines = sorted([*python_interface(), *command_line_interface(capsys)])
    capsys.readouterr()  # pages of help
    assert lines == Path(__file__).with_name("public.txt").read_text().splitlines()


def paths(prefix, value):
    """Return the dotted path of each value in nested objects. Keys that are numbers are data, so they are left out."""
    if not isinstance(value, dict) or all(key.isdigit() for key in value):
        return {prefix}
    return {path for key, inner in value.items() for path in paths(f"{prefix}.{key}", inner)}


def test_the_keys_of_all_json_output_are_the_pinned_ones(run, brief_run, shards, tmp_path, capsys):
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
            brief_run,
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
    keys = {p for name, text in outputs.items() for line in text.splitlines() for p in paths(name, json.loads(line))}
    assert sorted(keys) == Path(__file__).with_name("public_keys.txt").read_text().splitlines()


def test_every_argument_has_help():
    assert [(command, action.dest) for command, action in arguments() if not action.help] == []
