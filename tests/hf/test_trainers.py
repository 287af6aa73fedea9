"""Autocast, the wrappers that trainers put around `forward`, and TRL's GRPO."""

import copy
import functools
import itertools
import warnings

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerated import COUNT, IDS, OWN_LOOP, fast, load, served, text
from checkpoints import checkpoint_for_json
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from mtp_ops import SpeculativeDecoder
from mtp_ops.hf.adapting import adapter


@pytest.fixture(autouse=True)
def _own_accelerator_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def mixed_precision(model):
    return Accelerator(mixed_precision="bf16", cpu=True).prepare(model)


def fused_loss(model):
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model)
    return model


def negated(model):
    """It copies the names of what it wraps, as a known wrapper would."""
    inner = model.forward

    @functools.wraps(inner)
    def forward(*args, **kwargs):
        output = inner(*args, **kwargs)
        output.logits = -output.logits
        return output

    model.forward = forward
    return model


def assert_refused(model, reason):
    """On each route. The accelerated one gives transformers' text instead."""
    decoder = model.generate.decoder
    with pytest.raises(ValueError, match=reason):
        decoder.generate(IDS.tolist(), COUNT)
    with pytest.raises(ValueError, match=reason):
        text(model, custom_generate=decoder)
    with pytest.warns(RuntimeWarning, match=f"{OWN_LOOP}.*{reason}"):
        ours = model.generate(IDS, max_new_tokens=COUNT)
    assert ours.equal(type(model).generate(model, IDS, max_new_tokens=COUNT))


@pytest.mark.compat
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("by_wrapper", [False, True])
def test_autocast_to_no_more_than_the_models_dtype_gives_the_models_own_text(dtype, by_wrapper):
    model = fast(load().to(dtype))
    expected, decoder = text(model), model.generate.decoder
    if by_wrapper:
        mixed_precision(model)
    with torch.autocast("cpu", torch.bfloat16, not by_wrapper):
        assert served(model, lambda: text(model)) == expected
        assert text(model, custom_generate=decoder) == expected
        assert decoder.generate(IDS.tolist(), COUNT).tokens == [expected[0][-COUNT:]]
    assert adapter.why_not_compiled(model, decoder.mtp_modules) is None


@pytest.mark.compat
def test_autocast_to_the_other_16_bit_dtype_is_refused():
    with torch.autocast("cpu", torch.float16):
        assert_refused(fast(load().bfloat16()), "autocast to torch.float16")
    assert_refused(mixed_precision(fast(load().half())), "autocast to torch.bfloat16")


def test_the_innermost_autocast_counts():
    model = fast(load().half())
    expected = text(model)
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)
    assert served(mixed_precision(model), lambda: text(model)) == expected
    model.model.forward = torch.autocast("cpu", torch.bfloat16)(model.model.forward)
    with pytest.raises(ValueError, match=r"autocast to torch\.bfloat16"):
        model.generate.decoder.generate(IDS.tolist(), COUNT)


def test_a_model_that_needs_autocast_to_join_its_dtypes_is_refused():
    model = mixed_precision(fast(load().bfloat16()))
    model.model.norm.float()
    assert_refused(model, "model.norm.weight is in torch.float32")


def test_a_lora_in_fp32_needs_no_autocast():
    inner = fast(load().bfloat16())
    model = get_peft_model(inner, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    assert {weight.dtype for weight in model.parameters()} == {torch.float32, torch.bfloat16}
    expected = text(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert served(inner, lambda: text(model)) == expected


@pytest.mark.parametrize("wrap", [mixed_precision, fused_loss])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_known_wrapper_hides_no_other(wrap, is_inside):
    model = fast(load())
    model = wrap(negated(model)) if is_inside else negated(wrap(model))
    assert_refused(model, "a replaced forward")


def test_a_copy_whose_wrapper_still_calls_the_original_is_refused():
    twin = copy.deepcopy(fused_loss(load()))
    with pytest.raises(ValueError, match="a replaced forward"):
        SpeculativeDecoder(twin)


@pytest.mark.filterwarnings("ignore:FSDP is switching")
def test_layers_in_fsdp_are_refused(monkeypatch):
    from torch.distributed.fsdp import FullyShardedDataParallel

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, distributed = fast(load()), torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        layers = model.model.layers
        layers[0] = FullyShardedDataParallel(layers[0], device_id=model.device)
        assert_refused(model, "layers in FSDP")
    finally:
        distributed.destroy_process_group()


def test_trls_wrapper_passes_the_logits_on():
    """The decoder skips that wrapper, which is right only while this holds."""
    model = load()
    expected = model(IDS).logits
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model, 0.5, True)
    assert model(IDS).logits.equal(expected)


@pytest.mark.parametrize("case", ["bf16 autocast", "bf16 weights", "lora", "generate_batch"])
def test_grpo_samples_from_each_steps_weights(case, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    folder, steps, top_k = checkpoint_for_json(), 3, 2
    dtype = torch.bfloat16 if case == "bf16 weights" else torch.float32
    model = fast(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype))
    tokenizer, prompt = AutoTokenizer.from_pretrained(folder), "This fills a block of the cache."
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=64)
    rollouts, engines, batches = [], set(), case == "generate_batch"

    def reward(completion_ids, **_):
        decoder = model.generate.decoder
        assert decoder.last_stats.steps
        decoder.last_stats = None
        engines.update(decoder._engines._engines)
        rollouts.append((completion_ids, copy.deepcopy(trainer.model.state_dict())))
        return [float(sum(ids)) for ids in completion_ids]

    def shortfall(replies, weights):
        """How far the worst token's logit lies below those that top_k allows."""
        reference = AutoModelForCausalLM.from_pretrained(folder)
        reference = get_peft_model(reference, lora) if case == "lora" else reference
        reference.load_state_dict(weights)
        ids, gaps = tokenizer(prompt).input_ids, []
        for reply in replies:
            logits = reference(torch.tensor([ids + reply])).logits[0, len(ids) - 1 : -1]
            gaps.append(logits.topk(top_k).values[:, -1] - logits[range(len(reply)), reply])
        return torch.cat(gaps).max()

    arguments = trl.GRPOConfig(
        str(tmp_path), max_steps=steps, use_cpu=True, learning_rate=0.03, top_k=top_k,
        num_generations=4, per_device_train_batch_size=4, max_completion_length=8,
        bf16=not batches, use_transformers_continuous_batching=batches,
        report_to=[], save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    trainer = trl.GRPOTrainer(
        model, reward, arguments, datasets.Dataset.from_dict({"prompt": [prompt] * steps}),
        processing_class=tokenizer, peft_config=lora if case == "lora" else None,
    )  # fmt: skip
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.filterwarnings("error", f".*{OWN_LOOP}")
        trainer.train()

    assert len(rollouts) == steps
    for replies, weights in rollouts:
        assert shortfall(replies, weights) < (0.1 if case == "bf16 weights" else 1e-4)
    for (_, earlier_weights), (replies, _) in itertools.pairwise(rollouts):
        assert shortfall(replies, earlier_weights) > 0.5
    assert len(engines) == 1  # Each new one would capture its graphs again.
