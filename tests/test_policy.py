"""Reading a policy, which needs no framework."""

import itertools

import pytest

from unifops.policy import GEMMS, TENSORS, Policy, PolicyError

TEXT = """\
first:
  enabled: True
  layers:
    layer_name_regex_pattern: .*(fc1)  # déjà vu
  transformer_engine:
    DisableFP8GEMM: {enabled: True, gemms: [fprop]}
    PerTensorScaling: {enabled: True, gemms: [dgrad], tensors: [gradient]}
    FakeQuant:
      enabled: True
      gemms: [fprop]
      tensors_struct:
        - {tensor: activation, quant_format: FP8E4M3}
        - {tensor: weight, quant_format: MXFP8E5M2}
second:
  enabled: True
  layers: {layer_types: [fc2]}
  transformer_engine:
    DisableQuantizationLayer: {enabled: True}
    LogTensorStats: {enabled: False, stats: [min]}
third:
  enabled: False
  anything: goes
"""
FAKE = {"enabled": True, "gemms": ["fprop"], "tensors": ["weight"], "quant_format": "FP8E4M3"}


@pytest.fixture
def load(tmp_path):
    def load(content):
        (path := tmp_path / "policy.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return Policy.load(path)

    return load


def section(layers=None, **features):
    layers = {"layer_types": ["all"]} if layers is None else layers
    return {"enabled": True, "layers": layers, "transformer_engine": features or {"FakeQuant": FAKE}}


def selected(policy, layer, feature):
    found = {pair: policy.lookup(layer, feature, *pair) for pair in itertools.product(GEMMS, TENSORS)}
    return {pair: settings.get("quant_format") for pair, settings in found.items() if settings is not None}


@pytest.mark.parametrize(
    "saved",
    [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.encode("utf-16"), f"%YAML 1.1\n---\n{TEXT}...\n"],
    ids=["plain", "bom", "crlf", "utf-16", "markers"],
)
def test_a_lookup_gives_flat_settings_or_none(load, saved):
    policy, fc1, fc2 = load(saved), "decoder.1.mlp.fc1", "decoder.1.mlp.fc2"
    weight = {"gemm": "fprop", "tensor": "weight", "quant_format": "MXFP8E5M2"}
    policy.lookup(fc1, "FakeQuant", "fprop", "weight").clear()  # the caller's own copy
    assert policy.lookup(fc1, "FakeQuant", "fprop", "weight") == weight
    assert policy.lookup(fc1, "PerTensorScaling", "dgrad", "gradient") == {"gemm": "dgrad", "tensor": "gradient"}
    assert selected(policy, fc1, "PerTensorScaling").keys() == {("dgrad", "gradient")}
    assert policy.lookup(fc1, "DisableQuantizationGEMM", "fprop") == {"gemm": "fprop"}
    assert policy.lookup(fc1, "DisableFP8GEMM", "wgrad") is None
    assert policy.lookup(fc2, "DisableFP8Layer") == {}
    assert policy.lookup(fc1, "DisableFP8Layer") is None
    assert selected(policy, fc2, "FakeQuant") == selected(policy, "head", "FakeQuant") == {}


@pytest.mark.parametrize("question", [("Fake", "fprop", "weight"), ("FakeQuant", "fprop"), ("DisableFP8GEMM", "fwd")])
def test_a_wrong_question_is_an_error(load, question):
    with pytest.raises(PolicyError, match="lookup: unknown"):
        load(TEXT).lookup("fc1", *question)


NAMES = ["blocks.0.fc1", "blocks.1.fc1", "blocks.1.fc2", "blocks.12.w1", "gpt2.3.experts.1.up", "Layer_2", "fc12"]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ({"exact_layer_names": ["blocks.1.fc1", "fc1"]}, [1]),
        ({"exact_layer_names": "fc12", "layer_name_regex_pattern": "blocks"}, [6]),
        ({"layer_name_regex_pattern": r"1\.fc", "layer_types": ["w1"]}, [1, 2]),
        ({"layer_types": ["fc2", "s.1."], "layer_numbers": None}, [1, 2, 4]),
        ({"layer_types": ["fc.", "w1"]}, [3]),
        ({"layer_types": "fc1"}, [0, 1, 6]),
        ({"layer_types": ["all"], "layer_numbers": [1]}, [1, 2]),
        ({"layer_numbers": 0}, [0]),
        ({"layer_numbers": [0, "2-12"]}, [0, 3, 4, 5]),
        ({"layer_numbers": "3-999999999"}, [3, 4]),
        ({"layer_numbers": [1], "layer_types": ["fc1"]}, [1]),
        ({"layer_numbers": "ALL"}, range(7)),
        ({"layer_numbers": [5, "all"], "layer_types": ["fc2"]}, [2]),
    ],
)
def test_selectors(layers, expected):
    policy = Policy({"s": section(layers)})
    assert [name for name in NAMES if policy.section_for(name)] == [NAMES[at] for at in expected]


def test_a_layer_whose_number_is_unclear_is_not_guessed():
    with pytest.raises(PolicyError, match=r"section 's'.*which number in 'stage1_block2'"):
        Policy({"s": section({"layer_numbers": [1]})}).section_for("stage1_block2")


def test_structs_beat_lists_first_entries_win_and_inner_keys_override():
    inner = [{"tensor": "weight", "quant_format": "MXFP8E4M3"}, {"tensor": "weight"}, {"tensor": "gradient"}]
    entries = [
        {"gemm": "dgrad", "quant_format": "FP8E5M2", "tensors": ["dgrad"], "tensors_struct": inner},
        {"gemm": "dgrad", "tensors": ["dgrad"]},
        {"gemm": "wgrad"},
    ]
    policy = Policy({"s": section(FakeQuant=FAKE | {"gemms_struct": entries, "tensors": "activation"})})
    assert selected(policy, "any", "FakeQuant") == {
        ("dgrad", "weight"): "MXFP8E4M3",
        ("dgrad", "gradient"): "FP8E5M2",
        ("wgrad", "activation"): "FP8E4M3",
    }


def test_anchors_and_merge_keys(load):
    policy = load("""
        a: &a
          enabled: yes
          layers: {layer_types: [a]}
          transformer_engine:
            FakeQuant: &fake {enabled: on, gemms: [fprop], tensors: [weight], quant_format: FP8E4M3}
        b:
          <<: *a
          layers: {layer_types: [b]}
          transformer_engine: {FakeQuant: {<<: *fake, quant_format: FP8E5M2}}
    """)
    assert [selected(policy, name, "FakeQuant")["fprop", "weight"] for name in "ab"] == ["FP8E4M3", "FP8E5M2"]


def without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (None, "must be a mapping, got nothing"),
        (without(section(), "enabled") | {"Enabled": True}, "lacks the key 'enabled', which 'Enabled' is not"),
        (section() | {"enabled": "false"}, "must be True or False"),
        (without(section(), "layers"), "lacks the key 'layers'"),
        (section() | {"transformer-engine": {}}, "did you mean transformer_engine"),
        (section() | {"FakeQuant": FAKE}, "must be under the key 'transformer_engine'"),
        (section({}), "needs exact_layer_names"),
        (section({"layer_type": ["a"]}), "unknown key 'layer_type'"),
        (section({"layer_types": [1.1]}), "in quotes"),
        (section({"layer_name_regex_pattern": "*.fc1"}), "is not a regular expression"),
        (section({"layer_name_regex_pattern": "(" * 5000}), "is not a regular expression"),
        *((section({"layer_numbers": [bad]}), "rising ranges") for bad in (-1, "5-2", True, 1.5, "1-2-3")),
        (section(DisableFp8Gemm={"enabled": False}), "unknown feature 'DisableFp8Gemm'; did you mean DisableFP8GEMM"),
        (section(LogTensorStats={"enabled": True}), "only records tensors"),
        (section(FakeQuant=without(FAKE, "enabled")), "FakeQuant: lacks the key 'enabled'"),
        (section(FakeQuant=without(FAKE, "gemms")), "needs gemms or gemms_struct"),
        (section(FakeQuant=without(FAKE, "tensors")), "needs tensors or tensors_struct"),
        (section(FakeQuant=without(FAKE, "quant_format")), "lacks the key 'quant_format' for the weight of fprop"),
        (section(FakeQuant=FAKE | {"quant_format": "fp8e4m3"}), "did you mean FP8E4M3"),
        (section(FakeQuant=FAKE | {"gemms": ["fprop", ["dgrad"]]}), "unknown gemm"),
        (section(FakeQuant=FAKE | {"tensors": ["input"]}), "unknown tensor 'input'"),
        (section(FakeQuant=FAKE | {"margin": 1}), "unknown key 'margin'"),
        (section(FakeQuant=FAKE | {"tensors_struct": [{"tensor": "weight", "margin": 1}]}), "entry 1.*'margin'"),
        (section(FakeQuant=FAKE | {"gemms_struct": [{"gemm": "fprop", "enabled": True}]}), "unknown key 'enabled'"),
        (section(FakeQuant=FAKE | {"gemms_struct": ["fprop"]}), "entry 1 of gemms_struct: must be a mapping"),
        (section(PerTensorScaling=FAKE), "unknown key 'quant_format'"),
        (section(DisableFP8GEMM=without(FAKE, "quant_format")), "unknown key 'tensors'"),
        (section(DisableFP8Layer={"enabled": True, "gemms": ["fprop"]}), "unknown key 'gemms'"),
        (section(FakeQuant=FAKE, PerTensorScaling=without(FAKE, "quant_format")), "both FakeQuant and PerTensor"),
    ],
)
def test_a_fault_names_its_section(body, cause):
    with pytest.raises(PolicyError, match=f"section 'faulty': .*{cause}"):
        Policy({"fine": section(), "faulty": body})


def explosion(form):
    levels = (f"l{at + 1}: &l{at + 1} " + form.format(", ".join([f"*l{at}"] * 9)) for at in range(30))
    return "\n".join(("l0: &l0 {a: b}", *levels))


BAD_FILES = {
    "empty": ("# nothing\n", "must be a mapping from names to sections, got nothing"),
    "list": ("- a", "must be a mapping from names to sections"),
    "same section": (TEXT + "first: {enabled: False}", "line 23.*'first' is given twice"),
    "same key": (TEXT.replace("[fprop]}", "[fprop], gemms: []}"), "line 6.*section 'first'.*'gemms' is given twice"),
    "tab": (TEXT.replace("  layers", "\tlayers"), "line 3"),
    "two documents": (f"{TEXT}---\n{TEXT}", "single document"),
    "latin-1": (TEXT.encode("latin-1"), "is not text in UTF-8"),
    "code": ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    "date": ("a: 2025-13-01", "does not fit its YAML type"),
    "tag": ("a: !!bool perhaps", "does not fit its YAML type"),
    "list as key": ("[a]: b", "unhashable key"),
    "oversized": ("#" * (2**20 + 1), "the limit is 1 MiB"),
    "long value": ("a: 1" + ":1" * 400_000, "characters, and the limit"),
    "deep": ("- " * 500_000, "nested deeper"),
    "deep by aliases": ("l0: &l0 {}\n" + "".join(f"l{at + 1}: &l{at + 1} [*l{at}]\n" for at in range(99)), "deeper"),
    "aliases": (explosion("[{}]"), "aliases expanded"),
    "merges": (explosion("{{<<: [{}]}}"), "aliases expanded"),
    "aliases of text": (f"a: &a {'x' * 9000}\nb: [{'*a, ' * 900}]", "aliases expanded"),
    "cycle": ("a: &a [*a]", r"alias \*a must come after"),
    "escape codes": ('"\\e[2J": 1', r"section '\\x1b\[2J'"),
}


@pytest.mark.parametrize(("content", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(load, content, cause):
    with pytest.raises(PolicyError, match=rf"policy\.yaml: .*{cause}"):
        load(content)


def test_what_is_no_file(tmp_path):
    for path, cause in ((tmp_path / "absent.yaml", "no such file"), (tmp_path, "is not a plain file")):
        with pytest.raises(PolicyError, match=cause):
            Policy.load(path)


def test_reading_imports_no_framework(python):
    assert python("import sys, unifops.policy; print({'torch', 'jax', 'paddle', 'mlx'} & {*sys.modules})") == "set()"
