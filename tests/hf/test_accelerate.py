"""`accelerate`: callers of `model.generate` get the decoder, and what they got before."""

import copy
import inspect
import io
import warnings

import pytest
import torch
from accelerated import COUNT, IDS, OWN_LOOP, fast, load, served, text
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from tiny_tokenizers import tokenizer_of
from transformers import DynamicCache, GenerationConfig, pipeline

from mtp_ops import accelerate, undo_accelerate


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.flatten().tolist())

    def end(self):
        self.append("end")


@pytest.mark.compat
def test_generate_runs_the_decoder_until_that_is_undone(device):
    model = load(device)
    expected = text(model)
    assert fast(fast(model)) is model
    assert served(model, lambda: text(model)) == expected
    config = GenerationConfig(max_new_tokens=COUNT)
    assert served(model, lambda: model.generate(IDS.to(device), config)).tolist() == expected
    assert "generate" not in vars(undo_accelerate(model))
    assert text(undo_accelerate(model)) == expected


@pytest.mark.compat
def test_a_pipeline_with_a_batch_and_a_chat():
    model, tokenizer = load(), tokenizer_of("spaces")
    writer = pipeline("text-generation", model, tokenizer=copy.deepcopy(tokenizer), device="cpu")
    settings = {"max_new_tokens": COUNT, "do_sample": False, "batch_size": 2}
    prompts = ["a cat of the user", "of"], [[{"role": "user", "content": "a"}]]
    expected = [writer(each, **settings) for each in prompts]
    fast(model)
    assert [
        served(model, lambda each=each: writer(each, **settings)) for each in prompts
    ] == expected


@pytest.mark.parametrize("in_config", [False, True])
def test_stop_strings_use_the_callers_tokenizer(in_config):
    model, tokenizer = load(), tokenizer_of("bytes")
    [whole] = text(model)
    settings = {"stop_strings": [tokenizer.decode(whole[-5:-3])], "max_new_tokens": COUNT}
    settings = {"generation_config": GenerationConfig(**settings)} if in_config else settings
    expected = model.generate(IDS, tokenizer=tokenizer, **settings).tolist()
    assert len(expected[0]) < len(whole)
    fast(model)
    ours = served(model, lambda: model.generate(IDS, tokenizer=tokenizer, **settings))
    assert ours.tolist() == expected


@pytest.mark.compat
def test_beam_search_runs_transformers_loop_and_says_so_once():
    expected, model = text(load(), num_beams=3), fast(load())
    with pytest.warns(RuntimeWarning, match=f"{OWN_LOOP}.*num_beams=3") as caught:
        assert text(model, num_beams=3) == text(model, num_beams=3) == expected
    assert sum(OWN_LOOP in str(each.message) for each in caught) == 1


@pytest.mark.filterwarnings(f"ignore:.*{OWN_LOOP}")
@pytest.mark.parametrize("mask", [[1, 1, 1, 1, 1], [1, 0, 1, 1, 1]], ids=["served", "refused"])
def test_a_streamer_hears_the_same(mask):
    theirs, ours = Streamer(), Streamer()
    for model, streamer in ((load(), theirs), (fast(load()), ours)):
        text(model, streamer=streamer, attention_mask=torch.tensor([mask]))
    assert ours == theirs


def test_a_results_cache_serves_a_next_turn_and_no_forward():
    model = fast(load())
    result = model.generate(IDS, max_new_tokens=3, return_dict_in_generate=True)
    ids, cache = result.sequences, copy.deepcopy(result).past_key_values
    longer = served(model, lambda: model.generate(ids, past_key_values=cache, max_new_tokens=3))
    assert longer.tolist() == text(load(), max_new_tokens=6)
    end = {"input_ids": ids[:, -1:], "past_key_values": cache}
    with pytest.raises(RuntimeError, match="returns no cache"):
        model(**end)
    with pytest.raises(RuntimeError, match="returns no cache"):
        model.generate(**end, attention_mask=torch.ones_like(ids), max_new_tokens=3)


def test_generate_keeps_its_signature():
    assert inspect.signature(fast(load()).generate) == inspect.signature(load().generate)


def test_without_a_compiler_a_cpu_runs_uncompiled():
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.warns(RuntimeWarning, match="uncompiled.*C\\+\\+ compiler"),
    ):
        model = accelerate(load())
        assert served(model, lambda: text(model)) == text(load())


def test_a_callers_cache_is_filled():
    cache = DynamicCache()
    with pytest.warns(RuntimeWarning, match="a cache of its own"):
        text(fast(load()), past_key_values=cache)
    assert cache.get_seq_length() == IDS.shape[1] + COUNT - 1


def test_it_still_assists_another_model():
    model = load()
    with pytest.warns(RuntimeWarning, match=OWN_LOOP):
        assert text(model, assistant_model=fast(load())) == text(model)


def test_an_error_is_raised_once_and_without_a_warning():
    model, calls, streamer = fast(load()), [], Streamer()

    def failing(ids, scores):
        calls.append(ids)
        raise ValueError("the caller's own")

    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        with pytest.raises(ValueError, match="the caller's own"):
            text(model, logits_processor=[failing], streamer=streamer)
        with pytest.raises(ValueError, match=r"not used by the model: \['colour'\]"):
            text(model, colour=1)
    assert (len(calls), streamer) == (1, [IDS[0].tolist(), "end"])


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_a_lora_is_followed_as_it_trains(wrapped_first):
    inner, config = load(), LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    model = (
        fast(get_peft_model(inner, config))
        if wrapped_first
        else get_peft_model(fast(inner), config)
    )
    before = served(inner, lambda: text(model))
    optimizer = torch.optim.Adam([w for w in model.parameters() if w.requires_grad], 0.1)
    with torch.enable_grad():
        model.train()(IDS, labels=IDS).loss.backward()
    optimizer.step()
    after = served(inner, lambda: text(model))
    with model.disable_adapter():
        assert served(inner, lambda: text(model)) == before != after
    assert text(undo_accelerate(model)) == after


def test_prompt_learning_that_comes_later_runs_transformers_loop():
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = get_peft_model(fast(load()), config)
    with pytest.warns(RuntimeWarning, match=OWN_LOOP):
        ours = text(model)
    assert ours == text(undo_accelerate(model)) != text(load())


def pickled(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_its_own_weights_and_decoder(duplicate):
    model = fast(load())
    expected, twin = text(model), duplicate(model)
    twin.lm_head.weight.neg_()
    changed = served(twin, lambda: text(twin))
    assert changed == text(undo_accelerate(twin)) != expected
    assert served(model, lambda: text(model)) == expected


def test_it_saves_as_before(tmp_path):
    for name, model in (("ours", fast(load())), ("theirs", load())):
        text(model)
        model.save_pretrained(tmp_path / name)
    ours, theirs = ({f.name: f.read_bytes() for f in d.iterdir()} for d in tmp_path.iterdir())
    assert ours == theirs


def test_a_model_that_cannot_be_served_is_refused_and_left_alone():
    model = load().double()
    with pytest.raises(ValueError, match="float64"):
        accelerate(model)
    assert "generate" not in vars(model)


@pytest.mark.parametrize("alora", [False, True])
def test_pefts_arguments_for_one_call_reach_transformers_loop(alora):
    tokens, settings = ([2, 77], {}) if alora else (None, {"adapter_names": ["__base__"]})
    config = LoraConfig(
        task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64,
        alora_invocation_tokens=tokens,
    )  # fmt: skip
    model = get_peft_model(fast(load()), config).eval()
    with pytest.warns(RuntimeWarning, match=OWN_LOOP):
        ours = text(model, **settings)
    assert ours == text(undo_accelerate(model), **settings)
    assert (ours != text(load())) == alora


def test_an_input_that_changes_the_models_numbers_is_not_ignored():
    with pytest.warns(RuntimeWarning, match="input is_causal"):
        assert text(fast(load()), is_causal=False) == text(load(), is_causal=False)


def test_a_generate_of_the_models_own_keeps_its_arguments():
    model = load()
    expected, plain = text(model), model.generate
    model.generate = own = lambda ids, count=COUNT, **rest: plain(ids, max_new_tokens=count, **rest)
    assert served(fast(model), lambda: model.generate(IDS)).tolist() == expected
    with pytest.warns(RuntimeWarning, match="a generate of its own"):
        assert model.generate(IDS, 2).tolist() == [expected[0][:7]]
    assert undo_accelerate(model).generate is own
