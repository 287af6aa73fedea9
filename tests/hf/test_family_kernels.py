"""Which of our kernels each family's layers run, at the head sizes of its releases."""

import collections
import contextlib
import json
import warnings
from unittest import mock

import gemmas
import pytest
import releases
import shared_files
from checkpoints import PROMPTS, checkpoint, load
from eagles import eagle

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.hf.adapting import adapter
from mtp_ops.hf.families import families
from mtp_ops.runtime import bindings, registry

DRAFTS = 3
LAYER_OPS = {
    "_CachedAttention": "cached_attention",
    "_LatentAttention": "portable_latent_attention",
    "_IndexerTopk": "indexer_topk",
    "_RouteTokens": "choose_experts",
    "_FusedExperts": "sum_experts",
    "_GatedDelta": "gated_delta",
    "_GatedDeltaCommit": "gated_delta_commit",
}
# A step goes through the model's two layers, and through the MTP layer for each draft.
ATTENTION = {"cached_attention": 2 + DRAFTS}
HYBRID = {"cached_attention": 1 + DRAFTS, "gated_delta": 1, "gated_delta_commit": 1}
# The first layer is dense, except in the hybrids.
EXPERTS = dict.fromkeys(("choose_experts", "sum_experts"), 1 + DRAFTS)
ROUTED_HYBRID = HYBRID | dict.fromkeys(EXPERTS, 2 + DRAFTS)
LATENT = {"portable_latent_attention": 2 + DRAFTS} | EXPERTS
SPARSE = LATENT | {"indexer_topk": 2 + DRAFTS}
SHARED_PICKS = LATENT | {"indexer_topk": 1 + DRAFTS}


def heads(queries, keys, size):
    return {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": size}


def hybrid(queries, keys, value_heads):
    return heads(queries, keys, 256) | {
        "linear_num_key_heads": 16, "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    }  # fmt: skip


def latent(plain, value):
    sizes = {"qk_nope_head_dim": plain, "qk_rope_head_dim": 64, "v_head_dim": value}
    return sizes | {"kv_lora_rank": 512}


FAMILIES = {
    "llama": (heads(32, 8, 64), ATTENTION),  # Llama-3.2-1B
    "mistral": (heads(32, 8, 128), ATTENTION),  # Mistral-7B
    "qwen2": (heads(28, 4, 128), ATTENTION),  # Qwen2.5-7B
    "qwen3": (heads(32, 8, 128), ATTENTION),  # Qwen3-8B
    "qwen3_moe": (heads(32, 4, 128), ATTENTION | EXPERTS),  # Qwen3-30B-A3B
    "smollm3": (heads(16, 4, 128), ATTENTION),  # SmolLM3-3B
    "mimo": (heads(32, 8, 128), ATTENTION),  # MiMo-7B
    "glm4_moe": (heads(96, 8, 128), ATTENTION | EXPERTS),  # GLM-4.5
    "qwen3_5": (hybrid(24, 4, 48), HYBRID),  # Qwen3.5-27B
    "qwen3_5_text": (hybrid(8, 2, 16), HYBRID),  # Qwen3.5-0.8B
    "qwen3_5_moe": (hybrid(16, 2, 32), ROUTED_HYBRID),  # Qwen3.5-35B-A3B
    "qwen3_5_moe_text": (hybrid(16, 2, 32), ROUTED_HYBRID),
    "qwen3_next": (hybrid(16, 2, 32), ROUTED_HYBRID),  # Qwen3-Next-80B-A3B
    "deepseek_v3": (latent(128, 128), LATENT),  # DeepSeek-V3
    "glm4_moe_lite": (latent(192, 256), LATENT),  # GLM-4.7-Flash
    "deepseek_v32": (latent(128, 128) | {"index_head_dim": 128}, SPARSE),  # DeepSeek-V3.2
    "glm_moe_dsa": (latent(192, 256) | {"index_head_dim": 128}, SHARED_PICKS),  # GLM-5.2
}


def tiny_decoder(folder, family, sizes, device):
    config = releases.CONFIGS[family]
    # transformers wants a width that the heads divide.
    width = 16 * sizes.get("num_attention_heads", 4)
    sizes = sizes | {"hidden_size": width, "moe_intermediate_size": 32}
    own = {"text_config": config["text_config"] | sizes} if "text_config" in config else sizes
    (folder / "config.json").write_text(json.dumps(config | own))
    return SpeculativeDecoder.from_pretrained(
        folder,
        SpeculativeConfig(max_draft_len=DRAFTS),
        "bf16",
        device,
        compile=False,
        load_format="dummy",
    )


class Watch:
    """Counts the launches of the layers' kernels, and the ops that ran their references.

    On the CPU, a layer's op first goes through its GPU code with a mock for the extension. So the
    kernel's own conditions decide there too.
    """

    def __init__(self, monkeypatch, device):
        self.launches, self.references = collections.Counter(), set()
        if device == "cpu":
            hopper = bindings.Device(0, 132, 227 << 10, hopper=True, overlaps_launches=True)
            monkeypatch.setattr(bindings, "extension", mock.Mock())
            monkeypatch.setattr(bindings, "device_of", lambda tensor: hopper)
            monkeypatch.setattr(bindings, "launching", contextlib.nullcontext)
        for name in LAYER_OPS.values():
            monkeypatch.setattr(bindings.extension, name, self._counting(name))
        for op in registry.Op.__subclasses__():
            if device == "cuda":
                monkeypatch.setattr(op, "reference", self._noting(op))
            elif op.__name__ in LAYER_OPS:
                monkeypatch.setattr(op, "reference", self._rehearsing(op))

    def _counting(self, name):
        launch = getattr(bindings.extension, name)
        return lambda *args: self.launches.update([name]) or launch(*args)

    def _noting(self, op):
        reference = op.reference
        return lambda call: self.references.add(op.__name__) or reference(call)

    def _rehearsing(self, op):
        reference = op.reference

        def run(call):
            call.reference = lambda: self.references.add(op.__name__)
            call.kernel()
            return reference(call)

        return run


def watch_a_step(decoder, monkeypatch):
    stream = decoder.stream(PROMPTS, 2 * (DRAFTS + 1), [])
    next(stream)  # This is the prefill.
    with monkeypatch.context() as patches:
        watch = Watch(patches, decoder.model.device.type)
        next(stream)
    stream.close()
    return watch


@pytest.mark.filterwarnings("error:Steps will run torch's slower attention")
@pytest.mark.parametrize("family", [name for name, each in families().items() if each.layouts])
def test_a_step_runs_the_familys_kernels(tmp_path, monkeypatch, device, family):
    sizes, kernels = FAMILIES[family]
    watch = watch_a_step(tiny_decoder(tmp_path, family, sizes, device), monkeypatch)
    assert (watch.launches, watch.references) == (kernels, set())


@pytest.mark.filterwarnings("error:Steps will run torch's slower attention")
@pytest.mark.parametrize(("name", "launches"), [("gemma3_text", 3), ("gemma4_text", 6)])
def test_gemmas_heads_run_our_attention(tmp_path, monkeypatch, device, name, launches):
    """Gemma 4 has four sliding layers here, and two full ones with heads of 512."""
    config = gemmas.CONFIGS[name] | {"head_dim": 256, "global_head_dim": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ngrams = SpeculativeConfig(decoding_type="NGram", max_draft_len=DRAFTS)
    decoder = SpeculativeDecoder.from_pretrained(
        tmp_path, ngrams, "bf16", device, compile=False, load_format="dummy"
    )
    watch = watch_a_step(decoder, monkeypatch)
    assert (watch.launches, watch.references) == ({"cached_attention": launches}, set())


def test_every_supported_release_fits_its_kernels(tmp_path, monkeypatch):
    seen = {}
    for name in shared_files.release_names():
        config = json.loads(shared_files.release(name, "config.json").read_text())
        if (family := config["model_type"]) in FAMILIES:
            (ours, kernels), text = FAMILIES[family], releases.text_of(config)
            decoder = tiny_decoder(tmp_path, family, {key: text[key] for key in ours}, "cpu")
            watch = seen[name] = watch_a_step(decoder, monkeypatch)
            assert (watch.launches, watch.references) == (kernels, set()), name
    assert {"MiMo-7B-Base", "GLM-4.7-Flash", "Qwen3.5-9B", "Qwen3-Next-80B-A3B"} <= seen.keys()


def test_other_head_sizes_fall_back_with_one_warning_on_a_gpu(tmp_path, monkeypatch, device):
    sizes = hybrid(4, 2, 16) | {"head_dim": 96, "linear_value_head_dim": 64}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        decoder = tiny_decoder(tmp_path, "qwen3_next", sizes, device)
        decoder.generate(PROMPTS, 2)
        watch = watch_a_step(decoder, monkeypatch)
    assert watch.launches.keys() == EXPERTS.keys()
    assert watch.references == {"_CachedAttention", "_GatedDelta", "_GatedDeltaCommit"}
    ours = [each for each in caught if "our kernel takes heads of" in str(each.message)]
    assert [each.filename for each in ours] == [__file__] * (device == "cuda")


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("llama", {"dtype": "bf16"}, "our kernel takes heads of 64, 128, 256 or 512, not of 16"),
        ("llama", {"dtype": "fp32"}, None),
        ("deepseek_v3", {"dtype": "bf16"}, None),
    ],
)
def test_why_a_gpu_would_not_run_our_attention(family, settings, reason):
    decoder = load(checkpoint(family), **settings)
    adapted = adapter.adapt(decoder.model, decoder.mtp_modules)
    assert adapter.why_not_our_attention(*adapted) == reason


def test_a_drafters_heads_are_checked_too():
    decoder = load(checkpoint("llama", head_dim=64), dtype="bf16", speculative_model=eagle(3))
    target, drafter = adapter.adapt(decoder.model, decoder.mtp_modules)
    assert adapter.why_not_our_attention(target, []) is None
    assert adapter.why_not_our_attention(target, drafter).endswith("not of 32")
