"""Reading and judging configs. Nothing here starts an engine."""

import base64
import copy
import inspect
import json
import logging
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise import ConfigError
from shardwise.config import foreign
from shardwise.config.auto import Caller, auto_keys, fill_auto
from shardwise.config.batch import BatchSizes, solve_batch_sizes
from shardwise.config.named import ARGUMENTS
from shardwise.config.reading import MAX_BYTES, read_config
from shardwise.config.schema import FIELDS
from shardwise.config.validation import review_config, validate_config
from shardwise.optim.schedules import SCHEDULES

CLEAN = {
    "train_batch_size": 8,
    "fp16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.0001, "betas": [0.9, 0.95]}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10}},
    "zero_optimization": {"stage": 3, "stage3_max_live_parameters": 500000000},
}
TEXT = json.dumps(CLEAN, indent=2)


@pytest.fixture
def written(tmp_path):
    def write(content):
        path = tmp_path / "ds_config.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def nested(name, value):
    for key in reversed(name.split(".")):
        value = {key: value}
    return value


def said(raw, *levels, **options):
    return [str(finding) for finding in review_config(raw, **options).findings.at(*levels)]


SPELLINGS = {
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 with no bom": TEXT.encode("utf-16-be"),
    "cp1252": f"// r\xe9glages\n{TEXT}".encode("cp1252"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "comments": "# a\n" + TEXT.replace("8,", "8, // b\n /* c */"),
    "comment keys": TEXT.replace('"lr"', '"_comment": "auto", "lr"').replace('"stage"', '"comment": 1, "stage"'),
    "fenced": f"```json\n{TEXT}\n```\n",
    "trailing commas": TEXT.replace("true", "true,"),
    "missing commas": TEXT.replace(",\n", "\n"),
    "python": repr(CLEAN),
    "exponent": TEXT.replace("500000000", "5e8"),
    "fraction": TEXT.replace("500000000", "499999999.6"),
    "quoted": TEXT.replace("8", '"8"').replace("true", '"true"').replace("0.0001", '"1e-4"').replace("10", '"1e1"'),
    "letter case": TEXT.replace("AdamW", "ADAMW").replace("WarmupLR", "warmuplr"),
    "unprefixed": TEXT.replace("stage3_", ""),
    "null": TEXT.replace('"fp16"', '"bf16": null, "steps_per_print": null, "fp16"'),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_settings(written, spelling):
    review = review_config(read_config(written(SPELLINGS[spelling])))
    assert (review.config, review.findings) == (validate_config(CLEAN), [])
    assert review.config.optimizer.params == {"lr": 1e-4, "betas": (0.9, 0.95)}


def test_base64_and_dicts_are_read_and_left_alone():
    encoded = base64.urlsafe_b64encode(TEXT.encode()).decode()
    assert read_config(encoded) == read_config(encoded.rstrip("=")) == CLEAN
    original = copy.deepcopy(CLEAN)
    read_config(original)["optimizer"]["params"]["betas"].clear()
    validate_config(original)
    assert original == CLEAN


def test_the_infinity_that_accelerate_writes(written):
    raw = read_config(written(json.dumps({"steps_per_print": math.inf, "train_batch_size": 2})))
    assert validate_config(raw).steps_per_print == math.inf


def test_old_names():
    zero = {"stage": 3, "cpu_offload": "true", "cpu_offload_params": True, "cpu_offload_use_pin_memory": True}
    zero["stage3_gather_fp16_weights_on_model_save"] = True
    config = review_config({"bfloat16": {"enabled": True}, "zero_optimization": zero}).config
    assert config.bf16.enabled and config.zero_optimization.stage3_gather_16bit_weights_on_model_save
    for offload in (config.zero_optimization.offload_optimizer, config.zero_optimization.offload_param):
        assert (offload.device, offload.pin_memory) == ("cpu", True)
    assert validate_config({"zero_optimization": True}).zero_optimization.stage == 1
    assert validate_config({"zero_optimization": {"cpu_offload": "false"}}) == validate_config({})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("[1]", "must hold a JSON object"),
        ('{\n"a": 1,\n"b": ,\n}', "line 3: a value is missing"),
        ('{"a": 1 /* open', "ends in the middle"),
        ('{"a": [1', "brackets are closed"),
        ('{"a": 1e999}', "too large"),
        ('{"a": 1,\n\n"a": 2}', "'a' is given twice: 1 on line 1 and 2 on line 3"),
        (b"\x81\x8d\xff", "is not text"),
        (" " * MAX_BYTES + "{}", "over 256 KiB"),
        ('{"a":' * 40 + "1" + "}" * 40, "nested over 32 deep"),
        ('{"a":' + "[" * 100_000, "nested over 32 deep"),
        ('{"a": [' + "1," * 20_000 + "]}", "over 10,000 values"),
        ('{"a": ' + "1" * 100_000 + "x" + "," * 100_000, "over 1024 characters"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_broken_or_oversized_file_is_refused_with_the_cause(written, content, message):
    with pytest.raises(ConfigError, match=message):
        read_config(written(content))


def test_sources_that_are_no_config(tmp_path):
    cycle = {}
    cycle["again"] = cycle
    for source, message in [(cycle, "nested"), ({1: 2}, "not text"), (7, "not int"), (tmp_path / "no", "No such file")]:
        with pytest.raises(ConfigError, match=message):
            read_config(source)


def test_every_known_key_is_in_exactly_one_class():
    tables = [FIELDS, foreign.RENAMED, foreign.OLD_OFFLOAD, foreign.HINTS, foreign.DONE_WITHOUT, foreign.REFUSED]
    names = [name for table in tables for name in table]
    assert len(names) == len(set(names))
    assert set(foreign.RENAMED.values()) <= set(names)
    for table, level in ((foreign.HINTS, "hint"), (foreign.DONE_WITHOUT, "notice"), (foreign.REFUSED, "error")):
        for name in table:
            findings = review_config(nested(name, {"enabled": True})).findings
            assert [finding.level for finding in findings if finding.key == name] == [level]


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("sparse_attention", {"mode": "fixed"}, None),
        ("quantize_training", {"quantize_groups": 8}, {"enabled": "false", "quantize_groups": 8}),
        ("zero_optimization.zenflow", {"topk_ratio": 0.1}, None),
        (
            "compression_training",
            {"weight_quantization": {"shared_parameters": {"enabled": True}}},
            {"weight_quantization": {"shared_parameters": {"enabled": False}, "different_groups": {"a": 1}}},
        ),
    ],
)
def test_an_unsupported_feature_is_refused_only_if_switched_on(name, on, off):
    with pytest.raises(ConfigError, match=f"{name}: is not supported; {foreign.REFUSED[name]}"):
        validate_config(nested(name, on))
    assert validate_config(nested(name, off)) == validate_config({})


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("gradient_cliping", "did you mean gradient_clipping?"),
        ("Gradient-Clipping", "did you mean gradient_clipping?"),
        ("max_grad_norm", "did you mean gradient_clipping?"),
        ("offload_optimizer", "did you mean zero_optimization.offload_optimizer?"),
        ("ofload_optimizer", "did you mean zero_optimization.offload_optimizer?"),
        ("optimizer.scheduler", "did you mean scheduler, at the top level?"),
        ("optimizer.weight_decay", "did you mean optimizer.params.weight_decay?"),
        ("fp16.enable", "did you mean enabled?"),
        ("fused_step", "did you mean shardwise.fused_step?"),
    ],
)
def test_a_stray_key_gets_a_warning_with_its_line_and_is_an_error_under_strict(written, caplog, name, advice):
    raw = copy.deepcopy(CLEAN)
    block, _, key = name.rpartition(".")
    (raw[block] if block else raw)[key] = 12345
    text = json.dumps(raw, indent=2).replace(": 12345", ":\n12345")
    line = 1 + text[: text.index(f'"{key}"')].count("\n")
    with caplog.at_level(logging.WARNING):
        assert validate_config(read_config(written(text))) == validate_config(CLEAN)
    assert caplog.messages == [f"config: {name} (line {line}): has no effect; {advice}"]
    with pytest.raises(ConfigError, match="did you mean"):
        validate_config({**raw, "shardwise": {"strict": True}})


def test_all_problems_are_reported_together(written):
    text = """{
        "train_batch_size": 10, "train_micro_batch_size_per_gpu": 4,
        "fp16": {"enabled": true, "hysteresis": "two"},
        "bf16": {"enabled": true},
        "steps_per_print": 1,
        "steps_per_print": 2,
        "elasticity": {"enabled": true},
        "gradient_cliping": 3,
        "optimizer": {"type": "Adam", "params": {"lr": "auto", "weight_decai": 0.1}}
    }"""
    with pytest.raises(ConfigError) as caught:
        review_config(read_config(written(text), allow_repeats=True), Caller(world_size=2)).accept()
    assert str(caught.value).splitlines() == [
        "the config has 8 problems:",
        "- train_batch_size is 10, but train_micro_batch_size_per_gpu 4 x gradient_accumulation_steps 1 "
        "x 2 rank(s) is 8",
        "- fp16.hysteresis (line 3): must be a number (got 'two')",
        "- bf16.enabled (line 4): fp16.enabled and bf16.enabled are both true; choose one",
        "- steps_per_print (line 5): is given twice: 1 on line 5 and 2 on line 6",
        "- elasticity (line 7): is not supported; set train_batch_size; a checkpoint resumes on any number of ranks",
        "- gradient_cliping (line 8): has no effect; did you mean gradient_clipping?",
        "- optimizer.params.weight_decai (line 9): is not an argument of Adam; did you mean weight_decay?",
        '- nothing supplies a value for "auto" at optimizer.params.lr; write the values in the config, '
        'or call initialize(..., auto={"lr": ...})',
    ]


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"train_batch_size": 2.5}, "train_batch_size: must be a valid integer"),
        ({"train_batch_size": True}, "must be a number"),
        ({"gradient_clipping": None}, "write 0 for no clipping"),
        ({"gradient_clipping": math.nan}, "gradient_clipping: must be"),
        ({"fp16": True}, r"fp16: must be an object \(got True\)"),
        ({"bf16": {"enabled": True}, "bfloat16": {"enabled": False}}, "under its old and its new name"),
        ({"bf16": {"bf16_optimizer_states": True}}, "needs bf16_master_weights_and_grads"),
        ({"amp": {"enabled": True}, "fp16": {"enabled": True}}, "amp.enabled and fp16.enabled"),
        ({"zero_optimization": {"stage": 4}}, "less than or equal to 3"),
        ({"zero_optimization": {"cpu_offload": "maybe"}}, "must be true or false"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "needs nvme_path"),
        ({"tensorboard": {"output_path": "C:\temp"}}, "control character"),
        ({"optimizer": {"params": {"lr": 1}}}, "optimizer.type: is missing"),
        ({"optimizer": {"type": "onebitadam"}}, "OneBitAdam is not supported; use Adam"),
        ({"optimizer": {"type": "AdamWW"}}, "did you mean AdamW"),
        ({"optimizer": {"type": "Adam", "params": {"betas": [0.9, 1]}}}, "betas: must be less than 1"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 5}}}, "gradient_clipping.* That is 1"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "WarmupDecayLR needs total_num_steps"),
    ],
)
def test_a_wrong_value_is_named(raw, message):
    with pytest.raises(ConfigError, match=message):
        validate_config(raw)


def test_a_path_may_hold_any_visible_text():
    assert validate_config({"tensorboard": {"job_name": "caf\xe9\xa0run"}}).tensorboard.job_name == "caf\xe9\xa0run"


def test_quoted_false_in_params_is_false():
    spec = {"type": "adam", "params": {"adam_w_mode": "false", "eps": "1e-6", "betas": ["0.8", "0.9"]}}
    params = validate_config({"optimizer": spec}).optimizer.params
    assert params == {"adam_w_mode": False, "eps": 1e-6, "betas": (0.8, 0.9)}


def test_the_table_of_arguments_agrees_with_the_real_classes():
    ours = {schedule.__name__: schedule for schedule in SCHEDULES}
    classes = {"optimizer": vars(torch.optim), "scheduler": {**vars(torch.optim.lr_scheduler), **ours}}
    for block, kinds in ARGUMENTS.items():
        for kind in kinds.keys() - {"Lion", "Lamb", "Muon"}:
            real = list(inspect.signature(classes[block][kind]).parameters.values())[1:]
            expected = {p.name: p.default is p.empty for p in real if p.name != "scale_fn"}
            if kind in ("Adam", "AdamW"):
                expected.pop("decoupled_weight_decay", None)
                expected |= dict.fromkeys(["adam_w_mode", "torch_adam", "bias_correction"], False)
            assert kinds[kind] == expected, kind


@pytest.mark.parametrize(
    ("total", "micro", "accumulation", "expected"),
    [
        (12, 2, 3, (12, 2, 3)),
        (12, 2, None, (12, 2, 3)),
        (12, None, 3, (12, 2, 3)),
        (None, 2, 3, (12, 2, 3)),
        (12, None, None, (12, 6, 1)),
        (None, 2, None, (4, 2, 1)),
        (12, "auto", "auto", (12, 6, 1)),
        ("auto", 2, "3", (12, 2, 3)),
        (5, 1, None, "is 5, but .* 1 x .* 2 x 2 rank.* is 4"),
        (12, 2, 2, "is 12, but .* is 8"),
        (1, None, None, "is 1, but .* is 2"),
        (None, None, 3, "needs train_batch_size or"),
        ("auto", "auto", 3, '"auto" at train_micro_batch_size_per_gpu'),
    ],
)
def test_the_batch_triangle(total, micro, accumulation, expected):
    raw = {"train_batch_size": total, "train_micro_batch_size_per_gpu": micro}
    raw["gradient_accumulation_steps"] = accumulation
    if isinstance(expected, str):
        with pytest.raises(ConfigError, match=expected):
            solve_batch_sizes(validate_config(raw), 2)
    else:
        assert solve_batch_sizes(validate_config(raw), 2) == BatchSizes(*expected)


def test_fill_auto_knows_old_names_and_leaves_other_values():
    raw = {"bfloat16": {"enabled": "auto"}, "gradient_clipping": 2, "steps_per_print": "AUTO"}
    filled = fill_auto(raw, {"bf16.enabled": True, "gradient_clipping": 5})
    assert filled == {"bfloat16": {"enabled": True}, "gradient_clipping": 2, "steps_per_print": "AUTO"}
    assert list(auto_keys(filled)) == ["steps_per_print"]


def test_a_supplied_value_that_goes_unused_is_reported():
    raw = {"gradient_clipping": 2, "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}}
    assert said(raw, "warning", caller=Caller({"gradient_clipping": 3, "warmup_steps": 5})) == [
        "auto['gradient_clipping']: 3 is not used: the config says 2",
        "auto['warmup_steps']: 5 is not used: the config has no \"auto\" of that name; did you mean warmup_num_steps?",
    ]


def test_auto_precision_never_contradicts_a_chosen_one():
    raw = {"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}
    for caller, expected in [
        (Caller(dtype="float32"), (False, False)),
        (Caller(dtype="bfloat16"), (False, True)),
        (Caller({"fp16": True}, dtype="bfloat16"), (True, False)),
    ]:
        config = review_config(raw, caller).accept()
        assert (config.fp16.enabled, config.bf16.enabled) == expected


def test_misplaced_keys_in_real_configs(shared):
    warnings = [text for path in (shared / "configs").glob("*.json") for text in said(read_config(path), "warning")]
    assert {
        "offload_optimizer (line 16): has no effect; did you mean zero_optimization.offload_optimizer?",
        "max_grad_norm (line 6): has no effect; did you mean gradient_clipping?",
        "optimizer.scheduler (line 27): has no effect; did you mean scheduler, at the top level?",
    } <= set(warnings)
    assert not [text for text in warnings if "comment" in text]


NAMES = sorted({*FIELDS, *foreign.RENAMED, *foreign.OLD_OFFLOAD, *foreign.REFUSED})
NAMES += sorted({f"{block}.params.{name}" for block in ARGUMENTS for a in ARGUMENTS[block].values() for name in a})
WORDS = st.sampled_from(["auto", "true", "5e8", "nan", "cpu", "nvme", "Adam", "enabled", "type", "params", "a.b", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=5) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS | st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
SEEDED = settings(max_examples=400, derandomize=True, deadline=None, database=None)


def assert_config_or_our_error(source):
    try:
        config = review_config(read_config(source, allow_repeats=True), Caller(world_size=2)).accept(quiet=True)
    except ConfigError as error:
        assert str(error).replace("\n", "").isprintable()
    else:
        assert solve_batch_sizes(config, 2).total > 0
        assert not (config.fp16.enabled and config.bf16.enabled)


@SEEDED
@given(st.lists(st.tuples(st.sampled_from(NAMES), VALUES), min_size=1, max_size=3))
def test_any_change_of_values_gives_a_config_or_our_error(changes):
    raw = copy.deepcopy(CLEAN)
    for name, value in changes:
        *path, last = name.split(".")
        block = raw
        for key in path:
            if not isinstance(block.get(key), dict):
                block[key] = {}
            block = block[key]
        block[last] = copy.deepcopy(value)
    assert_config_or_our_error(raw)


PIECES = st.sampled_from([*(bytes([byte]) for byte in b"{}[],:\"'\\\n#-e."), b"/*", b"'''", b"\\u"]) | st.binary(
    max_size=3
)


@SEEDED
@given(st.lists(st.tuples(st.integers(0, len(TEXT)), st.integers(0, 40), PIECES), min_size=1, max_size=3))
def test_any_change_of_bytes_gives_a_config_or_our_error(tmp_path_factory, edits):
    content = TEXT.encode()
    for start, length, piece in edits:
        content = content[:start] + piece + content[start + length :]
    path = tmp_path_factory.getbasetemp() / "mutated.json"
    path.write_bytes(content)
    assert_config_or_our_error(path)
