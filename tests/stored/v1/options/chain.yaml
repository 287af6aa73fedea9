enable_attention_dp: true
enable_lm_head_tp_in_adp: true
speculative_config:
  decoding_type: MTP
  max_draft_len: 5
  speculative_model: "heads/caf\xE9 1e3"
  use_mtp_vanilla: true
  use_relaxed_acceptance_for_thinking: true
  relaxed_topk: 10
  relaxed_delta: 0.6
  begin_thinking_phase_token: 151667
  end_thinking_phase_token: 151668
  draft_screen: int4
  verify_screen: int8
  eagle_choices: null
  use_dynamic_tree: false
  dynamic_tree_max_topK: null
  max_total_draft_tokens: null
  eagle3_layers_to_capture: null
  posterior_threshold: 0.0
  posterior_alpha: null
