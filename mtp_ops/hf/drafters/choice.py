"""Checks a config against the drafter that was found, and fills in what the config leaves open."""

import dataclasses
import logging
from collections.abc import Sequence

from transformers import PreTrainedModel

from mtp_ops.config.speculative import AUTO, MAX_DRAFT_LEN, DefaultDraftLen, SpeculativeConfig
from mtp_ops.hf.drafters.base import Drafter
from mtp_ops.hf.drafters.mtp_module import MtpModule
from mtp_ops.hf.drafters.source import check_type
from mtp_ops.hf.families import family_of, text_config

_NGRAM_DRAFT_LEN = 15
_LOGGER = logging.getLogger("mtp_ops")


def settled(
    config: SpeculativeConfig, modules: Sequence[Drafter], model: PreTrainedModel
) -> SpeculativeConfig:
    """Returns the config that the decoder runs. If that took a choice, one log line says which."""
    given = config
    if others := [type(each).__name__ for each in modules if not isinstance(each, Drafter)]:
        raise TypeError(
            f"mtp_modules must be another decoder's mtp_modules, got a {others[0]}; name a draft "
            f"model's folder in speculative_model"
        )
    if config.verify_screen and family_of(model.config).parts(model).logit_cap:
        raise ValueError(
            "verify_screen cannot be used with final_logit_softcapping: the cap rounds different "
            "logits to one value, so the largest logit need not be the model's token"
        )
    if config.decoding_type == AUTO or (modules and config.needs_weights):
        config = _with_type(config, modules)
    if config.needs_weights:
        _check(config, modules, model)
    if not config.has_draft_len:
        length = modules[0].default_draft_len() if config.needs_weights else _NGRAM_DRAFT_LEN
        if config.max_total_draft_tokens and not config.has_trees:
            length = config.max_total_draft_tokens
        length = DefaultDraftLen(min(length, MAX_DRAFT_LEN))
        config = dataclasses.replace(config, max_draft_len=length)
    if config.max_draft_len and (given.decoding_type == AUTO or not given.has_draft_len):
        _LOGGER.info("Drafting with %s.", _description(config, modules, given))
    return config


def _description(
    config: SpeculativeConfig, modules: Sequence[Drafter], given: SpeculativeConfig
) -> str:
    drafter, length = "n-gram lookup", config.max_draft_len
    if config.needs_weights:
        drafter = f"the {modules[0].kind} of {config.speculative_model or 'the checkpoint'}"
    elif given.decoding_type == AUTO:
        drafter += ", since the checkpoint has no drafter"
    drafts = f"an adaptive length of 0 to {length}" if config.adapts else f"{length} deep"
    return f"{drafter}: {drafts}"


def _with_type(config: SpeculativeConfig, modules: Sequence[Drafter]) -> SpeculativeConfig:
    """The name ``MTP`` also covers any drafter that the files show, so it may stay."""
    if not modules:
        return dataclasses.replace(config, decoding_type="NGram")
    check_type(type(modules[0]), "mtp_modules", config)
    if config.decoding_type != AUTO:
        return config
    name = modules[0].decoding_types[0] if config.speculative_model else "MTP"
    return dataclasses.replace(config, decoding_type=name)


def _check(config: SpeculativeConfig, modules: Sequence[Drafter], model: PreTrainedModel) -> None:
    if not modules:
        raise ValueError(f"max_draft_len={config.max_draft_len} needs mtp_modules, got none")
    vocabulary = text_config(model).vocab_size
    for module in modules:
        module.check(text_config(model), config)
        if not isinstance(module, MtpModule) and (config.use_mtp_vanilla or len(modules) > 1):
            raise ValueError(f"the {module.kind} runs alone, and without use_mtp_vanilla")
        if config.has_trees and not module.drafts_trees:
            raise ValueError(f"a tree needs an MTP head or an EAGLE drafter, not a {module.kind}")
        vocabulary = getattr(getattr(module, "lm_head", None), "out_features", vocabulary)
    if config.branching > vocabulary:
        raise ValueError(
            f"the tree takes a node's best {config.branching} tokens, but the drafter's vocabulary "
            f"has {vocabulary}"
        )
