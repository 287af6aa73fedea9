"""`save_pretrained`. test_families.py saves and loads each family."""

import shutil

import eagles
import pytest
import releases
import torch
from checkpoints import PROMPTS, checkpoint, edited, load

from mtp_ops import SpeculativeDecoder
from mtp_ops.hf.checkpoints import saving


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_sharded_source_is_replaced_and_other_files_stay(tmp_path):
    shutil.copytree(releases.release("mimo")[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "notes.txt").write_text("mine")
    decoder = load(tmp_path)
    decoder.model.lm_head.weight.neg_()
    decoder.save_pretrained(tmp_path)
    names = {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert load(tmp_path).generate(PROMPTS, 4) == decoder.generate(PROMPTS, 4)


@pytest.mark.parametrize("drafts", [0, 1])
def test_modules_that_were_not_loaded_are_not_overwritten(tmp_path, drafts):
    folder = edited(checkpoint("llama", 2), tmp_path / "source")
    before, decoder = contents(folder), load(folder, drafts=drafts)
    with pytest.raises(FileExistsError, match=f"holds 2 MTP modules and this decoder {drafts}"):
        decoder.save_pretrained(folder)
    assert contents(folder) == before
    decoder.save_pretrained(tmp_path / "new")
    assert len(load(tmp_path / "new", drafts=3 * drafts).mtp_modules) == drafts


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    folder = edited(checkpoint("llama"), tmp_path)
    before, decoder, write = contents(folder), load(folder), saving.write_model

    def fill_the_disk(*arguments):
        write(*arguments)
        raise OSError("no space left")

    monkeypatch.setattr(saving, "write_model", fill_the_disk)
    with pytest.raises(OSError, match="no space left"):
        decoder.save_pretrained(folder)
    assert contents(folder) == before


@pytest.mark.compat
def test_generation_settings_are_kept_and_the_model_is_not_changed(tmp_path):
    decoder = load(checkpoint("llama"))
    decoder.model.generation_config.temperature = 0.6  # without do_sample, as in some releases
    decoder.model.generation_config.eos_token_id = [7, 9]
    config = decoder.model.config.to_dict()
    decoder.save_pretrained(tmp_path)
    settings = load(tmp_path).model.generation_config
    assert (settings.temperature, settings.eos_token_id) == (0.6, [7, 9])
    assert decoder.model.config.to_dict() == config


def test_a_folder_with_an_adapter_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="holds a peft adapter"):
        load(checkpoint("llama")).save_pretrained(tmp_path)


def test_an_unmerged_adapter_is_refused(tmp_path):
    import peft

    model = peft.get_peft_model(load(checkpoint("llama")).model, peft.LoraConfig())
    with pytest.raises(ValueError, match="merge its adapters"):
        SpeculativeDecoder(model, compile=False).save_pretrained(tmp_path)
    assert not contents(tmp_path)


def test_an_eagle_drafter_is_saved_with_its_model(tmp_path):
    decoder = load(checkpoint("llama"), speculative_model=eagles.eagle(3))
    decoder.save_pretrained(tmp_path)
    again = load(tmp_path)
    [first], [second] = decoder.mtp_modules, again.mtp_modules
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert again.generate(PROMPTS, 4, record_trees=True) == decoder.generate(
        PROMPTS, 4, record_trees=True
    )
    random = SpeculativeDecoder.from_pretrained(tmp_path, compile=False, load_format="dummy")
    assert random.mtp_modules[0].layout.aux_layers == first.layout.aux_layers
    assert len(random.generate(PROMPTS, 4).tokens[0]) == 4
