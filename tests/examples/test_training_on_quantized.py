"""examples/train_mtp_head.py trains a head of floats for a model that stays quantised."""

import pytest
import torch
from checkpoints import checkpoint
from quantized_models import load_as, texts_of, tokens_of
from test_training_example import Example


@pytest.mark.slow
def test_the_model_is_saved_quantised_beside_its_head(monkeypatch, tmp_path, device):
    example, base = (
        Example(monkeypatch, tmp_path),
        load_as("int4", checkpoint("llama"), dtype="bf16"),
    )
    base.save_pretrained(example.base)
    example.run(device)
    decoder = example.check_head(example.output)
    torch.testing.assert_close(decoder.model.state_dict(), base.model.state_dict(), rtol=0, atol=0)
    decoder.model.float()
    assert tokens_of(decoder) == texts_of(decoder.model)
