"""Padding is never read as text."""

import pytest
import torch
from checkpoints import PROMPTS, checkpoint, greedy, load, plain
from transformers import BatchEncoding


@pytest.fixture
def decoder():
    decoder = load(checkpoint("llama"))
    decoder.model.generation_config.update(pad_token_id=1, bos_token_id=1, eos_token_id=95)
    return decoder


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("convert", [torch.Tensor.clone, torch.Tensor.tolist, torch.Tensor.numpy])
def test_a_tokenizers_output(side, convert):
    def padded(rows):
        rows = list(map(torch.tensor, rows))
        return convert(torch.nn.utils.rnn.pad_sequence(rows, True, padding_side=side))

    mask = padded([[1] * len(prompt) for prompt in PROMPTS])
    batch = BatchEncoding({"input_ids": padded(PROMPTS), "attention_mask": mask})
    expected = greedy(checkpoint("llama"), "cpu", 6)
    assert load(checkpoint("llama")).generate(batch, 6).tokens == expected


def test_one_chat_has_no_batch_dimension(decoder):
    """As `apply_chat_template` returns it. With a mask, the pad id may be text."""
    ids = [1, 1, 9, 7]
    chat = BatchEncoding({"input_ids": ids, "attention_mask": [1] * 4})
    assert decoder.generate(chat, 6).tokens == [plain(decoder.model, ids, 6)]
    assert decoder.generate({"input_ids": ids[1:]}, 6).tokens == [plain(decoder.model, ids[1:], 6)]


@pytest.mark.parametrize(
    ("prompts", "row", "filler"),
    [
        ([[1, 1, 9, 7], [1, 5, 6, 7]], 0, 1),
        ([[1, 1, 9, 7]], 0, 1),
        ([[5, 6, 7], [9, 7, 1]], 1, 1),
        ([[5, 6, 7], [95, 9, 7]], 1, 95),
        ([[5], [9, 7, 95, 95]], 1, 95),
        ([[0, 0, 9], [5, 6, 7]], 0, 0),
        ({"input_ids": torch.tensor([[1, 1, 9]])}, 0, 1),
    ],
)
def test_plain_padding_without_a_mask_is_refused(decoder, prompts, row, filler):
    with pytest.raises(ValueError, match=rf"prompts\[{row}\] is padded with id {filler}\."):
        decoder.generate(prompts, 1)


def test_one_pad_id_is_padding_if_it_has_no_other_use(decoder):
    decoder.model.generation_config.bos_token_id = 2
    with pytest.raises(ValueError, match="padded with id 1"):
        decoder.generate([[1, 9, 7]], 1)


def test_a_callers_stop_id_is_padding_only_where_it_evens_out_rows(decoder):
    for prompts in ([[5, 6, 30], [5, 6, 7]], [[5, 30, 30]], [[5, 30, 30], [7]]):
        assert decoder.generate(prompts, 1, 30).tokens == [
            plain(decoder.model, p, 1) for p in prompts
        ]
    with pytest.raises(ValueError, match="padded with id 30"):
        decoder.generate([[5, 30, 30], [5, 6, 7]], 1, 30)


@pytest.mark.parametrize(
    "prompts", [[[1, 9, 7], [1, 5, 6]], [[1, 9], [5]], [[9, 95]], [[9, 1, 1, 7]], [[1, 1]]]
)
def test_text_with_the_same_ids_is_not(decoder, prompts):
    assert decoder.generate(prompts, 3).tokens == [plain(decoder.model, p, 3) for p in prompts]


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({"ids": [[5]]}, "no input_ids, only 'ids'"),
        ({"input_ids": [[5]], "pixel_values": torch.ones(1)}, "'pixel_values'"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1]]}, "same lengths"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1, 2]]}, "only 0 and 1"),
        ({"input_ids": [[5, 6]], "attention_mask": [[0, 0]]}, r"prompts\[0\] is empty"),
    ],
)
def test_a_bad_batch_is_named(decoder, prompts, message):
    with pytest.raises(ValueError, match=message):
        decoder.generate(prompts, 1)
