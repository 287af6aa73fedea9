"""EAGLE drafters whose layers slide, against a plain masked pass."""

import pytest
from blocks import UNEQUAL_PROMPTS, drafts_by_step
from checkpoints import checkpoint, edited, load, plain
from eagles import LAYERS, NaiveDrafter, eagle
from engines import Detour

from mtp_ops import DraftTree, SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.drafters.eagle_weights import save_eagle

TYPES = ["sliding_attention", "full_attention"]
CHOICES = [[0], [1], [3], [0, 0], [1, 0], [1, 2], [1, 2, 0], [1, 2, 1], [1, 2, 1, 0], [1, 2, 1, 1]]


def along(naive, text, tree):
    paths = [[]]
    for parent, rank in list(zip(tree.parents, tree.ranks, strict=True))[1:]:
        paths.append([*paths[parent], naive.children(text, paths[parent])[rank][1]])
    return [path[-1] for path in paths[1:]]


@pytest.mark.parametrize("chunk", [16, pytest.param(2048, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("version", "layers"), [(3, 1), (1, 2)])
def test_chains(device, version, layers, chunk):
    """The second layer's entries come from the first one's attention during the prefill."""
    folder = eagle(version, layers, sliding_window=5)
    decoder = load(checkpoint("llama"), device, speculative_model=folder, chunk=chunk)
    naive = NaiveDrafter(decoder.model, folder, dict.fromkeys(range(layers), 5))
    whole, chain = (
        NaiveDrafter(decoder.model, folder),
        DraftTree.from_choices([[0], [0, 0], [0] * 3]),
    )
    seen = list(drafts_by_step(decoder))
    assert [drafts for _, drafts in seen] == [along(naive, text, chain) for text, _ in seen]
    assert any(drafts != along(whole, text, chain) for text, drafts in seen)


@pytest.mark.parametrize(("layers", "window"), [(2, 2), (1, 1), (1, 6), (2, 20)])
@pytest.mark.many_cases
def test_trees(device, layers, window):
    folder = eagle(3, layers, sliding_window=window)
    decoder = load(checkpoint("llama"), device, 4, speculative_model=folder, eagle_choices=CHOICES)
    naive = NaiveDrafter(decoder.model, folder, dict.fromkeys(range(layers), window))
    replies = [plain(decoder.model, prompt, 26) for prompt in UNEQUAL_PROMPTS]
    script = Detour(decoder).follow(UNEQUAL_PROMPTS, replies)
    stream = decoder.stream(UNEQUAL_PROMPTS, 26)
    for row in (2, 0, 1, 2):
        next(stream)
        text = UNEQUAL_PROMPTS[row] + stream.result.tokens[row]
        assert script.real_drafts[row].tolist() == along(
            naive, text, DraftTree.from_choices(CHOICES)
        )
    assert stream.result.stats.tokens_per_step > 2


def test_a_full_layer_beside_a_sliding_one(device):
    folder = eagle(3, 2, sliding_window=4, layer_types=tuple(TYPES))
    decoder = load(checkpoint("llama"), device, 1, speculative_model=folder)
    naive = NaiveDrafter(decoder.model, folder, {0: 4})
    for text, [draft] in drafts_by_step(decoder):
        assert draft == naive.children(text, [])[0][1]


@pytest.fixture(scope="module")
def model():
    return load(checkpoint("llama"), drafts=0).model


def module_of(model, folder):
    config = SpeculativeConfig(speculative_model=folder)
    return SpeculativeDecoder(model, config, compile=False).mtp_modules[0]


def of_speculators(**layers):
    nested = LAYERS | {"sliding_window": 4} | layers
    return {"speculators_model_type": "eagle3", "transformer_layer_config": nested}


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"model_type": "mistral"}, (4, 4)),
        ({"sliding_window": None, "layer_types": TYPES}, (None, None)),
        ({"layer_types": TYPES[::-1]}, (None, 4)),
        ({"layer_types": TYPES * 12}, (None, None)),
        ({"use_sliding_window": True}, (4, 4)),
        ({"model_type": "qwen2"}, (None, None)),
        (
            {"model_type": "qwen2", "use_sliding_window": False, "max_window_layers": 0},
            (None, None),
        ),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, (None, 4)),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 28},
            (None, None),
        ),
        (of_speculators(), (None, None)),
        (of_speculators(layer_types=TYPES), (4, None)),
    ],
)
def test_the_config_gives_the_windows_and_saving_keeps_them(tmp_path, model, settings, windows):
    module = module_of(model, edited(eagle(3, 2), tmp_path, **{"sliding_window": 4} | settings))
    assert module.layout.windows == windows
    save_eagle(module, tmp_path / "saved")
    assert module_of(model, tmp_path / "saved").layout.windows == windows


@pytest.mark.parametrize("window", [0, "4"])
def test_a_faulty_window_is_named(tmp_path, model, window):
    with pytest.raises(ValueError, match="sliding_window in"):
        module_of(model, edited(eagle(3), tmp_path, sliding_window=window))
