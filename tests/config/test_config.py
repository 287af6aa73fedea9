import dataclasses
import json
import pickle
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtp_ops import SpeculativeConfig

OPTIONS_FILE = """\
# Notes, café
cuda_graph_config:
  batch_sizes: [1, 2]
  max_draft_len: 9
odd: !!python/tuple [1, 2]
speculative_config:
    decoding_type: mtp   # any case
    num_nextn_predict_layers: 4

    use_relaxed_acceptance_for_thinking: True
    relaxed_topk: 10
    relaxed_delta: 6e-1
    speculative_model: null
kv_cache_config: {free_gpu_memory_fraction: 0.8}
"""
EXPECTED = SpeculativeConfig(
    max_draft_len=4, use_relaxed_acceptance_for_thinking=True, relaxed_topk=10, relaxed_delta=0.6
)


def read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "options.yaml"
    path.write_bytes(text.encode(encoding))
    return SpeculativeConfig.from_yaml(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_as_people_keep_it(tmp_path, encoding, ending):
    assert read(tmp_path, OPTIONS_FILE.replace("\n", ending), encoding) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "speculative_config:\n max_draft_len: 2",
        "speculative_config: {max_draft_len: 2, verify_screen: none, eagle_choices: None}",
        "speculative_config:\n # a note\n max_draft_len:\t2\t# another",
        "speculative_config: {max_draft_len: '2', use_mtp_vanilla: 'False', relaxed_delta: '0e0'}",
        "%YAML 1.1\n---\n'speculative_config':\n  \"max_draft_len\": 2\n  verify_screen: ~\n...\n",
        "---\n   speculative_config:\n      num_speculative_tokens: 2\n      method: Mtp\n",
        '{"speculative_config": {"max_draft_len": 2, "num_nextn_predict_layers": 2}}',
        '{\n\t"speculative_config": {\n\t\t"max_draft_len": 2\n\t}\n}\n',
        "speculative_config: {max_draft_len: 2, verify_screen:}",
        "speculative_config: {max_draft_len: 2, speculative_model: None}",
        '{"// a": "note", "other": 1, "other": 2, "speculative_config": {"max_draft_len": 2}}',
        "speculative_config: {max_draft_len: 2, decoding_type: MTP, method: mtp}",
        "base: &b {max_draft_len: 5}\nspeculative_config:\n  <<: *b\n  max_draft_len: 2",
        "base: &b {speculative_config: {max_draft_len: 2, mtp_eagle_one_model: true}}\n<<: *b",
    ],
)
def test_other_spellings(tmp_path, text):
    assert read(tmp_path, text) == SpeculativeConfig(max_draft_len=2)


@pytest.mark.parametrize(
    ("block", "screen"),
    [
        ("{}", "auto"),
        ("{draft_screen: Auto, use_dynamic_tree: true}", "auto"),
        *(
            (f"{{draft_screen: {none}}}", None)
            for none in ("null", "none", "'None'", "~", "", "off")
        ),
    ],
)
def test_the_draft_screen_is_off_only_if_a_file_says_so(tmp_path, block, screen):
    config = read(tmp_path, f"speculative_config: {block}")
    assert config.draft_screen == screen
    assert (
        read(tmp_path, config.to_yaml()) == SpeculativeConfig.from_dict(config.to_dict()) == config
    )


@pytest.mark.parametrize(("text", "value"), [("010", 10), ("08", 8), ("'010'", 10), ("0x10", 16)])
def test_zero_padded_numbers_are_decimal(tmp_path, text, value):
    assert read(tmp_path, f"speculative_config: {{relaxed_topk: {text}}}").relaxed_topk == value


def test_vllms_drafter_key_beside_its_target(tmp_path):
    config = read(tmp_path, "model: target\nspeculative_config: {method: eagle3, model: '08'}")
    assert config == SpeculativeConfig(decoding_type="Eagle3", speculative_model="08")
    assert read(tmp_path, config.to_yaml()) == config


def test_text_in_place_of_a_path():
    with pytest.raises(ValueError, match="a file's path, not its text"):
        SpeculativeConfig.from_yaml(EXPECTED.to_yaml())


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("null", "For no drafts, give max_draft_len: 0"),
        ("{max_draft_length: 3}", "'max_draft_length'; did you mean 'max_draft_len'"),
        ("{relaxed_top_k: null}", "'relaxed_top_k'; did you mean 'relaxed_topk'"),
        (
            "{num_speculative_tokens: three}",
            "num_speculative_tokens must be an integer, got 'three'",
        ),
        ("{max_draft_len: -1}", "max_draft_len must be at least 0, got -1"),
        ("{max_draft_len: 65}", "max_draft_len must be at most 64"),
        ("{max_draft_len: true}", "max_draft_len must be an integer, got True"),
        (
            "{max_draft_len: 2, num_speculative_tokens: 3}",
            "max_draft_len and num_speculative_tokens",
        ),
        ("{max_draft_len: 2, max_draft_len: 3}", "max_draft_len is given 2 times"),
        ("{decoding_type: Medusa}", "decoding_type must be 'MTP'.*'Medusa'"),
        ("{decoding_type: Eagle3}", "'Eagle3' needs a speculative_model"),
        (
            "{eagle_choices: [[0, 0]]}",
            r"eagle_choices .* has \[0, 0\], but its prefix \[0\] is missing",
        ),
        ("{eagle_choices: [0, 1]}", r"eagle_choices .*\[0\] must be a list of integers"),
        ("{eagle_choices: '[[0]'}", "eagle_choices must be a tree such as"),
        ("{eagle_choices: []}", "eagle_choices must be from 1 to 64 deep"),
        ("{eagle_choices: [[64]]}", "ranks below 64"),
        ("{eagle_choices: [[0]], use_dynamic_tree: true}", "use_dynamic_tree must be off"),
        ("{eagle_choices: [[0]], max_total_draft_tokens: 2}", "eagle_choices has 1 drafts"),
        ("{max_total_draft_tokens: 9}", "only with use_dynamic_tree"),
        ("{dynamic_tree_max_topK: 4}", "no effect without use_dynamic_tree"),
        ("{dynamic_tree_max_topk: 4}", "did you mean 'dynamic_tree_max_topK'"),
        ("{use_dynamic_tree: true, max_total_draft_tokens: 2}", "too few for a max_draft_len of 3"),
        ("{use_dynamic_tree: true, max_total_draft_tokens: 1024}", "at most 1023"),
        ("{use_dynamic_tree: true, dynamic_tree_max_topK: 64}", "8256 candidates"),
        (
            "{use_dynamic_tree: true, use_mtp_vanilla: true}",
            "use_mtp_vanilla works only on a chain",
        ),
        ("{use_dynamic_tree: true, draft_screen: int4}", "draft_screen works only on a chain"),
        ("{eagle3_layers_to_capture: [1, 0, 0]}", "must name each layer once"),
        ("{posterior_threshold: 0.1}", "posterior_threshold needs eagle_choices"),
        ("{relaxed_delta: .nan}", "relaxed_delta .* got nan"),
        ("{relaxed_delta: 1.2.3e4}", "relaxed_delta must be a number"),
        ("{relaxed_topk: 0}", "relaxed_topk must be at least 1"),
        ("{use_mtp_vanilla: maybe}", "use_mtp_vanilla must be True or False"),
        ("{end_thinking_phase_token: 128798}", "must differ"),
        ("{speculative_model: !!python/name:os.getcwd ''}", "not valid YAML"),
        ("{use_dynamic_tree: !!bool x}", "use_dynamic_tree is not valid YAML"),
        ("{max_draft_len: !!int ''}", "max_draft_len is not valid YAML"),
        ("{speculative_model: !!timestamp x}", "speculative_model is not valid YAML"),
        ("{speculative_model: 2025-13-01}", "speculative_model is not valid YAML"),
        ("{}\n/* one each */ enable_attention_dp: true", "a comment that needs a #"),
        ("{}\n// one each: enable_attention_dp", "a comment that needs a #"),
        ("{}\n\ufeffenable_attention_dp: true", "stray BOM"),
        ("{}\nspeculative_config: {}", "speculative_config is given 2 times"),
        ("{}\n---\nenable_attention_dp: true", "expected a single document"),
        ("{eagle3_layers_to_capture: {9: 1}}", "must be a list of layers"),
        ("{draft_screen: int2}", "draft_screen must be 'int8' or 'int4' or 'auto', .* got 'int2'"),
        ("{draft_screen: on}", "got True: None turns it off"),
        ("\n decoding_type: MTP\n\tmax_draft_len: 3", "(?s)not valid YAML.*line 3"),
        ("\nmax_draft_len: 3", "must be a block of keys"),
        ("\n max_draft_len:3", "after its colon; see line 2"),
        ("\n decoding_type: MTP\nmax_draft_len: 5", "max_draft_len stands outside"),
        ("\n\tmax_draft_len: 3", "(?s)not valid YAML.*line 2"),
    ],
)
def test_faults_are_named(tmp_path, block, message):
    with pytest.raises(ValueError, match=message) as raised:
        read(tmp_path, f"speculative_config: {block}")
    assert "options.yaml" in str(raised.value)


@pytest.mark.parametrize(
    ("block", "depth", "nodes"),
    [
        ("{eagle_choices: [[0], [1], [0, 0]], max_total_draft_tokens: 3}", 2, 4),
        ("{eagle_choices: '[[0], [0, 0], [0, 0, 0], [0, 0, 0, 0]]'}", 4, 5),
        ("{eagle_choices: [[0]], max_draft_len: 0}", 0, 1),
        ("{use_dynamic_tree: true}", 3, 25),
        ("{use_dynamic_tree: true, dynamic_tree_max_topK: 2, max_total_draft_tokens: 60}", 3, 11),
        ("{decoding_type: EAGLE3, speculative_model_dir: x, eagle3_one_model: true}", 3, 4),
    ],
)
def test_the_size_of_a_tree(tmp_path, block, depth, nodes):
    config = read(tmp_path, f"speculative_config: {block}")
    assert (config.max_draft_len, config.num_nodes) == (depth, nodes)


DOUBLING = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(60)
)
# Each anchor is shallow enough to parse, but holds the one before it.
TOWER = "a0: &a0 1\n" + "".join(
    f"a{i + 1}: &a{i + 1} {'[' * 100}*a{i}{']' * 100}\n" for i in range(30)
)
HOSTILE = {
    "size": ("#" * 2**20 + "\nspeculative_config: {}", "larger than 1 MiB"),
    "nesting": ("other: " + "[" * 50000, "nested too deep"),
    "nested aliases": (TOWER + "speculative_config: {max_draft_len: *a30}", "deep|an integer"),
    "aliases": (DOUBLING + "speculative_config: *a60", "aliases written out"),
    "long aliases": (f"a: &a {'x' * 2**18}\nb: [*a, *a, *a, *a]", "aliases written out"),
    "no anchor": ("speculative_config: *a", "(?s)not valid YAML.*undefined alias"),
    "cycle": ("speculative_config: &a {<<: *a}", "aliases written out"),
    "wide cycle": (f"speculative_config: &a [{'*a, ' * 5000}]", "aliases written out"),
    "encoding": ("speculative_config: {speculative_model: café}", "not valid YAML in UTF-8"),
    "encoding of a comment": ("speculative_config: {} # café!", "not valid YAML in UTF-8"),
}


@pytest.mark.parametrize(("text", "message"), HOSTILE.values(), ids=HOSTILE)
def test_limits(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text, "cp1252")


@pytest.mark.parametrize("start", ["", "0.", ".", "1e", "0x"])
def test_a_long_run_of_digits_is_read(tmp_path, start):
    """A pattern that backtracks over these would take an hour."""
    text = f"{start}{'1' * 500_000}z"
    config = read(tmp_path, f"speculative_config: {{speculative_model: {text}}}")
    assert config.speculative_model == text


def test_layers_may_be_written_as_a_set(tmp_path):
    config = read(tmp_path, "speculative_config: {eagle3_layers_to_capture: {09, 1, 4}}")
    assert config.eagle3_layers_to_capture == (1, 4, 9)


@pytest.mark.slow
def test_the_largest_tree_is_within_the_limits(tmp_path):
    choices = [[0] * depth for depth in range(1, 49)]
    choices += [[0] * 48 + [rank] + [0] * below for rank in range(61) for below in range(16)]
    config = SpeculativeConfig(eagle_choices=choices[:1023])
    assert read(tmp_path, config.to_yaml()) == config


@pytest.mark.parametrize("text", ["", "- a list", "speculative_cfg: {}"])
def test_the_block_must_be_there(tmp_path, text):
    with pytest.raises(ValueError, match="no top-level speculative_config block"):
        read(tmp_path, text)


@pytest.mark.parametrize("key", ["enable_lm_head_tp_in_adp", "enable_lm_tp_in_adp"])
def test_the_parallel_keys_stand_beside_the_block_or_in_it(tmp_path, key):
    keys = f"enable_attention_dp: true\n{key}: true\n"
    expected = SpeculativeConfig(enable_attention_dp=True, enable_lm_head_tp_in_adp=True)
    assert read(tmp_path, keys + "speculative_config: {}") == expected
    assert read(tmp_path, "speculative_config:\n" + textwrap.indent(keys, " ")) == expected
    assert len({expected, SpeculativeConfig(enable_attention_dp=True), SpeculativeConfig()}) == 3
    with pytest.raises(ValueError, match=f"{key} is given 2 times"):
        read(tmp_path, f"{keys}speculative_config: {{{key}: false}}")
    with pytest.raises(ValueError, match=f"{key} must be True or False, got 2"):
        read(tmp_path, f"{key}: 2\nspeculative_config: {{}}")
    with pytest.warns(RuntimeWarning, match="does nothing without enable_attention_dp"):
        SpeculativeConfig.from_dict({key: True})


@given(
    st.builds(
        SpeculativeConfig,
        max_draft_len=st.integers(0, 64),
        speculative_model=st.none()
        | st.text(min_size=1)
        | st.sampled_from(["1e3", "null", "None", "no", "7", "a\tb", "\N{EAGLE}"]),
        use_mtp_vanilla=st.booleans(),
        enable_attention_dp=st.booleans(),
        relaxed_delta=st.floats(0, 1),
    )
    | st.builds(
        SpeculativeConfig,
        eagle_choices=st.permutations([[0], [2], [0, 0], [0, 0, 1]]),
        eagle3_layers_to_capture=st.none() | st.lists(st.integers(0, 9), min_size=1, unique=True),
        posterior_threshold=st.floats(0, 1),
        enable_attention_dp=st.just(True),
        enable_lm_head_tp_in_adp=st.booleans(),
    )
)
def test_round_trips(tmp_path_factory, config):
    copies = [
        read(tmp_path_factory.getbasetemp(), config.to_yaml()),
        read(tmp_path_factory.getbasetemp(), json.dumps({"speculative_config": config.to_dict()})),
        SpeculativeConfig.from_dict(config.to_dict()),
        pickle.loads(pickle.dumps(config)),
    ]
    assert set(copies) == {config}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.max_draft_len = 1


@pytest.mark.parametrize(
    "keys",
    [
        "method: deepseek_mtp",
        "method: mimo_mtp, decoding_type: MTP",
        "method: glm4_moe_mtp, draft_tensor_parallel_size: 1",
        "method: qwen3_5_mtp, use_local_argmax_reduction: true",
        "method: step3p5_mtp, draft_sample_method: greedy, rejection_sample_method: standard",
        "eagle3_model_arch: llama3, allow_advanced_sampling: true",
        "allow_advanced_sampling: false, draft_tensor_parallel_size: null",
    ],
)
def test_other_engines_options_that_change_nothing(tmp_path, keys):
    config = read(tmp_path, f"speculative_config: {{max_draft_len: 2, {keys}}}")
    assert config == SpeculativeConfig(max_draft_len=2)


@pytest.mark.parametrize(
    ("keys", "depth"),
    [
        ("max_draft_len: 3, num_nextn_predict_layers: 1", 3),
        ("num_nextn_predict_layers: 1, max_draft_len: 5", 5),
        ("num_nextn_predict_layers: 4, num_speculative_tokens: 0", 0),
        ("num_nextn_predict_layers: 1, max_draft_len: null", 1),
    ],
)
def test_a_depth_outranks_the_count_of_layers(tmp_path, keys, depth):
    assert read(tmp_path, f"speculative_config: {{{keys}}}").max_draft_len == depth


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("method: medusa", "method must be 'MTP'.*'medusa'"),
        ("draft_len_schedule: {1: 3}", "draft_len_schedule is not supported; set adaptive"),
        ("method: mimo_mtp, decoding_type: Eagle3", "method and decoding_type are the same"),
        ("draft_tensor_parallel_size: 2", "draft_tensor_parallel_size must be 1, got 2"),
        ("draft_tensor_parallel_size: true", "draft_tensor_parallel_size must be 1, got True"),
        ("eagle3_model_arch: mistral_large3", "eagle3_model_arch must be 'llama3', got 'mistral"),
        ("allow_advanced_sampling: 1", "allow_advanced_sampling must be True or False, got 1"),
        ("rejection_sample_method: fly", "rejection_sample_method must be 'standard', got 'fly'"),
        ("draft_sample_method: probabilistic", "draft_sample_method must be 'greedy'"),
        ("max_draft_len: 3, num_nextn_predict_layers: one", "num_nextn_predict_layers .*'one'"),
    ],
)
def test_other_engines_options_that_we_cannot_honour(tmp_path, keys, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, f"speculative_config: {{{keys}}}")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "decoding_type: NGram, max_draft_len: 4, max_matching_ngram_size: 2, is_keep_all: true,"
            " is_use_oldest: true, is_public_pool: false",
            {"decoding_type": "NGram", "max_draft_len": 4, "max_matching_ngram_size": 2},
        ),
        (
            "method: ngram, prompt_lookup_max: 4, prompt_lookup_min: 2",
            {"decoding_type": "NGram", "max_matching_ngram_size": 4, "min_matching_ngram_size": 2},
        ),
        (
            "model: '[ngram]', prompt_lookup_min: 12",
            {
                "decoding_type": "NGram",
                "max_matching_ngram_size": 12,
                "min_matching_ngram_size": 12,
            },
        ),
        (
            "method: ngram_gpu, model: ngram, prompt_lookup_max: 3",
            {"decoding_type": "NGram", "max_matching_ngram_size": 3, "min_matching_ngram_size": 3},
        ),
        (
            "decoding_type: Draft_Target, speculative_model_dir: small",
            {"decoding_type": "DraftTarget", "speculative_model": "small"},
        ),
        (
            "method: draft_model, model: small, num_speculative_tokens: 5",
            {"decoding_type": "DraftTarget", "speculative_model": "small", "max_draft_len": 5},
        ),
        (
            "method: dspark, model: block, enable_adaptive_verification: true",
            {"decoding_type": "DFlash", "speculative_model": "block", "adaptive_draft_len": True},
        ),
    ],
)
def test_other_engines_keys_for_each_drafter(tmp_path, theirs, ours):
    assert read(tmp_path, f"speculative_config: {{{theirs}}}") == SpeculativeConfig(**ours)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decoding_type": "DraftTarget"}, "needs a speculative_model"),
        ({"decoding_type": "DFlash"}, "needs a speculative_model"),
        ({"decoding_type": "NGram", "speculative_model": "x"}, "speculative_model has no place"),
        ({"decoding_type": "NGram", "use_dynamic_tree": True}, "not n-gram lookup"),
        ({"adaptive_draft_len": True, "use_dynamic_tree": True}, "only on a chain"),
        ({"min_matching_ngram_size": 9}, "more than the max_matching_ngram_size of 8"),
        ({"max_matching_ngram_size": 0}, "max_matching_ngram_size must be"),
    ],
)
def test_drafters_keys_that_do_not_go_together(settings, message):
    with pytest.raises(ValueError, match=message):
        SpeculativeConfig(**settings)


@pytest.mark.parametrize("given", [{}, {"max_draft_len": 3}])
def test_copies_know_whether_the_length_was_given(tmp_path, given):
    config = SpeculativeConfig(**given)
    copies = [
        pickle.loads(pickle.dumps(config)),
        dataclasses.replace(config, relaxed_topk=2),
        SpeculativeConfig(**config.to_dict()),
        read(tmp_path, config.to_yaml()),
    ]
    assert [(each.max_draft_len, each.adapts) for each in copies] == [(3, not given)] * 4
    assert not dataclasses.replace(config, max_draft_len=3).adapts
    assert not SpeculativeConfig(use_relaxed_acceptance_for_thinking=True).adapts
