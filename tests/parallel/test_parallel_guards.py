"""Ranks that hold other weights, or run other tokens, raise rather than mix them."""

import gc
import types
import weakref

import peft
import pytest
import ranks
import torch
import torch.distributed as dist
from checkpoints import MTP, PROMPTS, checkpoint, edited, load, plain
from transformers import GenerationConfig

from mtp_ops import SpeculativeConfig, SpeculativeDecoder
from mtp_ops.parallel import DataParallelHead, OutputShardedLinear, groups, shard_head

SHARED_HEAD = {"enable_attention_dp": True, "enable_lm_head_tp_in_adp": True}
DIFFERS = "must be the same on every rank"


def sharded(mesh, folder, settings=None, **options):
    config = SpeculativeConfig(**{"max_draft_len": 3} | (settings or {}))
    return SpeculativeDecoder.from_pretrained(
        folder, config, compile=False, device_mesh=mesh, **options
    )


def _other_checkpoints(mesh, folder, cases):
    for name, other, settings in cases:
        with pytest.raises(ValueError, match=f"{name} {DIFFERS}"):
            sharded(mesh, [folder, other][mesh.get_local_rank()], settings)


def test_ranks_with_other_checkpoints_raise(tmp_path):
    folder = checkpoint("llama")

    def changed(name):
        return edited(folder, tmp_path / name, lambda tensors: tensors[name][-1, -1].add_(0.01))

    cases = [
        ("the files' weights", changed("model.layers.1.self_attn.v_proj.weight"), {}),
        ("the files' weights", changed("lm_head.weight"), SHARED_HEAD),
        ("the files' weights", changed(MTP + "mlp.down_proj.weight"), {}),
        ("the model's weights", changed("model.layers.1.self_attn.o_proj.weight"), SHARED_HEAD),
        ("the drafter's weights", changed(MTP + "eh_proj.weight"), SHARED_HEAD),
        ("rms_norm_eps", edited(folder, tmp_path / "eps", rms_norm_eps=0.1), {}),
    ]
    ranks.run(2, _other_checkpoints, folder, cases)


def _adapters(mesh, folder, with_adapter):
    with pytest.raises(ValueError, match="takes no peft adapter"):
        sharded(mesh, with_adapter)
    rank, decoder = mesh.get_local_rank(), sharded(mesh, folder)
    decoder.generate(PROMPTS, 2)
    with pytest.raises(ValueError, match=r"ShardedLinear.* is not supported"):
        peft.get_peft_model(decoder.model, peft.LoraConfig(target_modules=["q_proj"]))

    adapter = peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False)
    wrapper = peft.get_peft_model(decoder.model, adapter)
    with pytest.raises(ValueError, match="takes no peft adapter"):
        decoder.generate(PROMPTS, 2)
    decoder.model.model.embed_tokens.lora_embedding_B["default"].add_(rank)
    wrapper.merge_and_unload()
    with pytest.raises(ValueError, match=f"weights that are not sharded {DIFFERS}"):
        decoder.generate(PROMPTS, 2)

    # With a shared head, a rank's layers are its own.
    adapter = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    decoders = sharded(mesh, folder, SHARED_HEAD), load(folder)
    for each in decoders:
        torch.manual_seed(rank)
        peft.get_peft_model(each.model, adapter)
    assert decoders[0].generate(PROMPTS, 6).tokens == decoders[1].generate(PROMPTS, 6).tokens


def test_adapters_are_neither_cut_nor_mixed(tmp_path):
    folder = checkpoint("llama")
    adapter = peft.LoraConfig(target_modules=["o_proj"])
    peft.get_peft_model(load(folder).model, adapter).save_pretrained(edited(folder, tmp_path))
    ranks.run(2, _adapters, folder, tmp_path)


def _plain_generate(mesh, folder):
    rank, decoder, prompt = mesh.get_local_rank(), sharded(mesh, folder), PROMPTS[0]
    model, expected = decoder.model, plain(load(folder).model, prompt, 4)
    for settings in ({"do_sample": True}, {"generation_config": GenerationConfig(do_sample=True)}):
        with pytest.raises(ValueError, match="to sample, pass custom_generate=decoder"):
            plain(model, prompt, 4, **settings)
    for other in ([1, 2 + rank], [1] * (2 + rank)):
        with pytest.raises(ValueError, match=f"inputs {DIFFERS}"):
            plain(model, other, 4)
    with pytest.raises(ValueError, match=f"the text so far {DIFFERS}"):
        plain(model, prompt, 4, suppress_tokens=expected[:rank])

    model.generation_config.do_sample = True
    for settings in ({}, {"generation_config": GenerationConfig()}):
        with pytest.raises(ValueError, match="to sample"):
            plain(model, prompt, 4, **settings)
    assert plain(model, prompt, 4, do_sample=False) == expected
    assert plain(model, prompt, 4, top_k=1, custom_generate=decoder) == expected

    gc.disable()
    unused = weakref.ref(sharded(mesh, folder).model)
    assert unused() is None


def test_transformers_own_generate_is_right_or_raises():
    ranks.run(2, _plain_generate, checkpoint("llama"))


def _own_head(mesh):
    head, rows = torch.nn.ModuleDict({"lm_head": torch.nn.Linear(8, 11)}), torch.randn(3, 8)
    whole = head.lm_head
    for layer in (OutputShardedLinear(whole, mesh), DataParallelHead(whole, mesh, 3)):
        layer.register_forward_hook(lambda module, arguments, logits: -logits)
        assert torch.equal(layer.argmax(rows), whole(rows).argmin(-1))
    whole.bias[0] += mesh.get_local_rank()
    with pytest.raises(ValueError, match=f"the checksum of lm_head {DIFFERS}"):
        shard_head(head, mesh, eh_proj=None)
    assert head.lm_head is whole


def test_your_own_head_compares_weights_and_follows_hooks():
    ranks.run(2, _own_head)


def _dense_families(mesh, folders):
    for folder in folders:
        ours, alone = (
            each.generate(PROMPTS, 8, record_trees=True)
            for each in (sharded(mesh, folder), load(folder))
        )
        assert (ours.tokens, ours.trees) == (alone.tokens, alone.trees)
    torch.manual_seed(mesh.get_local_rank())
    ours, alone = (
        sharded(each, folders[0], load_format="dummy", dtype="fp32") for each in (mesh, None)
    )
    assert ours.generate(PROMPTS, 8).tokens == alone.generate(PROMPTS, 8).tokens


@pytest.mark.slow
def test_mimo_smollm3_and_dummy_weights_run_tensor_parallel(tmp_path):
    qwen2, mimo = checkpoint("qwen2"), {"model_type": "mimo", "num_nextn_predict_layers": 1}
    names = {
        "enorm": "token_layernorm", "hnorm": "hidden_layernorm", "eh_proj": "input_proj",
        "shared_head.norm": "final_layernorm",
    }  # fmt: skip

    def as_mimo(tensors):
        for name in [name for name in tensors if name.startswith(MTP)]:
            part, _, kind = name.removeprefix(MTP).rpartition(".")
            tensors[f"model.mtp_layers.0.{names.get(part, part)}.{kind}"] = tensors.pop(name)

    folders = [
        edited(qwen2, tmp_path, as_mimo, **mimo),
        checkpoint("smollm3", no_rope_layer_interval=2),
    ]
    ranks.run(2, _dense_families, folders)


def _devices(mesh):
    group, second = mesh.get_group(), torch.device("cuda", 1)
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    assert groups.device_for(None, None) == groups.device_for(group, None) == torch.device(usual)
    group.bound_device_id = second
    assert groups.device_for(group, None) == groups.device_for(group, "cuda") == second
    assert groups.device_for(group, 2) == torch.device("cuda", 2)
    assert groups.device_for(group, "cpu") == groups.device_for(mesh, None) == torch.device("cpu")
    group.bound_device_id = None

    # As on machines whose ranks each see one GPU, and so all call it 0.
    first, gpus = torch.device("cuda", 0), ["a", "b"]
    groups.uses_nccl = lambda group: True
    torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(uuid=gpus[group.rank()])
    groups.check_own_gpus(group, first)
    gpus[1] = "a"
    with pytest.raises(ValueError, match="ranks 0 and 1 are on the same GPU"):
        groups.check_own_gpus(group, first)


def test_a_groups_bound_device_is_used_and_a_repeated_gpu_refused():
    ranks.run(2, _devices)


def _one_gpu(mesh, folder):
    with pytest.raises(ValueError, match="ranks 0 and 1 are on the same GPU"):
        sharded(dist.new_group(backend="nccl"), folder)


@pytest.mark.cuda
def test_two_ranks_of_nccl_on_one_gpu_are_refused():
    ranks.run(2, _one_gpu, checkpoint("llama"), device="cuda")
