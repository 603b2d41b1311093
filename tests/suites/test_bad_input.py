"""Whatever a flag or a file holds, a suite takes it or refuses it, and never shows a traceback."""

import dataclasses
import json
import random
import shutil
import tracemalloc

import pytest

from algoperf.cli import flags
from algoperf.cli.main import COMMANDS, main, module_of
from algoperf.errors import UsageError
from algoperf.fields import types_of
from algoperf.runner.settings import Settings
from algoperf.suites.file_formats import read_document
from algoperf.suites.options import SuiteOptions
from algoperf.workloads import registry
from tests import support

NUMBERS = ["0", "-1", "1000000000", "9" * 19, "9" * 99, "9" * 400, "9" * 5000, "1e308", "1e999"]
VALUES = [
    *NUMBERS,
    *("0x" + "f" * 5000, "0." + "1" * 5000, "nan", "NaN", "true", "null", "[]", "[[1]]", "{}"),
    *('""', '"x"', '"~nobody_has_this_name/x"', '"\\u0000"', '"\\ud800"', f'"{"x/" * 3000}"'),
    *(f'"{"x" * 300}"', "2024-01-01"),
]
TAGGED = [
    f"!!{tag} {value}"
    for tag in ("bool", "int", "float", "timestamp", "binary", "set", "omap", "map", "seq", "null")
    for value in ("maybe", '""', "[a: 1]", "{a: 1}")
]
OPTIONS, FLAGS = (list(types_of(settings)) for settings in (SuiteOptions, Settings))
# Each form is a file's name and its text, with the keys to try in the place of KEY.
YAML, TOML = "submissions: [nadamw]\nworkloads: [digits]\n", 'submissions = "nadamw"\n'
TOML += 'workloads = "digits"\n'
FORMS = [
    ("a.yaml", YAML + "KEY: VALUE", [*OPTIONS, "format_version", "flags", "env", "expect"]),
    ("a.toml", TOML + "KEY = VALUE", OPTIONS),
    ("a.toml", TOML + 'executor = "slurm"\nKEY = VALUE', OPTIONS),
    ("a.yaml", YAML + "flags:\n  KEY: VALUE", FLAGS),
    ("a.toml", TOML + "flags.workload_config.KEY = VALUE", [*registry.TASKS["digits"].settings()]),
    ("a.toml", TOML + "KEY = VALUE", ["expect.throughput", "env.A", "flags.hparams.rate"]),
    ("a.yaml", "workloads: [digits]\nsubmissions: [{KEY: VALUE}]", ["name", "path"]),
    ("a.yaml", "submissions: [nadamw]\nworkloads: [{KEY: VALUE}]", ["name", "path"]),
    ("a.json", '{"rate": {"KEY": VALUE, "max": 1e99, "scaling": "log"}}', ["min"]),
    ("a.json", '{"rate": {"KEY": VALUE, "min": 1, "scaling": "linear"}}', ["max"]),
    ("a.json", '{"rate": {"KEY": VALUE, "min": 1, "max": 2}}', ["scaling"]),
    ("a.json", '[{"KEY": VALUE}]', ["rate"]),
]


@pytest.mark.parametrize(
    "count",
    [pytest.param(10, marks=pytest.mark.slow), pytest.param(200, marks=pytest.mark.full)],
)
@pytest.mark.parametrize(("name", "text", "keys"), FORMS, ids=range(len(FORMS)))
def test_any_value_in_a_file_is_taken_or_refused(bench, name, text, keys, count):
    values = VALUES + TAGGED * name.endswith(".yaml")
    cases = [(key, value) for key in keys for value in values]
    for key, value in random.Random(0).sample(cases, min(count, len(cases))):
        path = support.write(bench.folder / name, text.replace("KEY", key).replace("VALUE", value))
        if name.endswith(".json"):
            arguments = bench.arguments(f"--tuning_search_space={path}", "--dry_run")
        else:
            bench.path = path
            arguments = bench.arguments("--dry_run")
        assert main(arguments) in (0, 2), (key, value[:40])


@pytest.mark.parametrize("command", COMMANDS)
def test_every_numeric_flag_refuses_hundreds_of_digits(command):
    settings = module_of(command).Settings
    forwarded = (field.metadata.get("of") for field in dataclasses.fields(settings))
    for owner in (settings, *filter(None, forwarded)):
        for field in dataclasses.fields(owner):
            if (field_type := types_of(owner)[field.name]) in (int, float):
                with pytest.raises(UsageError, match=f"--{field.name} .* limit of 100 digits"):
                    flags.from_text(field, field_type, "9" * 400)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cores=1000000000", "limit of 10,000"),
        ("--gpus=1000000000", "limit of 10,000"),
        ("--ranks=1000000000", "limit of 10,000"),
        ("--input_workers=1000000000", "limit of 10,000"),
        (f"--max_global_steps={2**63}", "outside the limit"),
        ('--workload_config={"step_hint": 1e30}', "step_hint is 1e+30"),
        ('--workload_config={"max_allowed_runtime_sec": 1e308}', "between 1e-100 and 1e+100"),
        ('--workload_config={"eval_period_time_sec": 1e-320}', "between 1e-100 and 1e+100"),
        (f'--hparams={{"rate": {"9" * 5000}}}', "limit of 100 digits"),
    ],
    ids=lambda value: value[:30],
)
def test_a_number_that_no_machine_could_use_is_refused(bench, flag, message):
    assert message in bench.run(flag, expect=2).err


def test_a_seed_may_be_longer_than_64_bits(bench):
    bench.path = support.write(bench.folder / "a.yaml", f"{YAML}seed: {2**128}")
    assert bench.commands() == bench.commands(f"--seed={2**128}") != bench.commands("--seed=0")


@pytest.mark.parametrize("part", ["a", '"a"', "'#'", ' "\\"=" '])
@pytest.mark.parametrize(
    "form", ["KEY = 1", "[KEY]", "[[KEY]]", "a = {KEY = 1}", "a = ['''x'''', {KEY = 1}]"]
)
def test_a_long_dotted_key_is_refused_before_it_is_parsed(tmp_path, form, part):
    path = support.write(tmp_path / "a.toml", form.replace("KEY", ".".join([part] * 3000)))
    read_document(support.write(tmp_path / "warm.toml", "a = 1"), "The suite")
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="limit of 16 levels"):
            read_document(path, "The suite")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_dots_and_digits_in_toml_text_and_comments_are_not_counted(tmp_path):
    text = "1." * 50 + "1" * 200
    lines = f'"{text}" = \'{text}\' # {text}\nb = """\n"{text}\\"""{text}"""\nc = [{"0.5, " * 50}]'
    content = read_document(support.write(tmp_path / "a.toml", lines), "The suite")
    assert content == {text: text, "b": f'"{text}"""{text}', "c": [0.5] * 50}


def test_a_yaml_tag_works_if_its_value_fits(tmp_path):
    path = support.write(tmp_path / "a.yaml", "a: [!!float 1e-3, !!str 1]")
    assert read_document(path, "The suite") == {"a": [0.001, "1"]}
    with pytest.raises(UsageError, match="line 2 is not a valid !!bool"):
        read_document(support.write(path, "a: 1\nb: !!bool maybe"), "The suite")


def places_in(table):
    for key, value in table.items():
        yield table, key
        if isinstance(value, dict):
            yield from places_in(value)


@pytest.mark.slow
def test_any_value_in_suite_json_is_taken_or_refused(bench, capsys):
    shutil.copytree(support.ROOT / "tests/formats/suite_1", bench.folder, dirs_exist_ok=True)
    path = bench.root / "_suite/suite.json"
    content, refused = json.loads(path.read_text()), set()
    for table, key in list(places_in(content)):
        stored = table[key]
        for table[key] in (None, "x", 1.5, 10**400, [1], {"a": 1}):
            path.write_text(json.dumps(content))
            status = main(["suite", "status", str(bench.root), "--json"])
            assert status in (0, 2), (key, table[key])
            if "suite.json is damaged" in capsys.readouterr().err and table[key] == "x":
                refused.add(key)
        table[key] = stored
    assert refused >= {"handle", "launches", "executor", "max_global_steps", "setup", "studies"}
