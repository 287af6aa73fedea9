enable_attention_dp: false
enable_lm_head_tp_in_adp: false
speculative_config:
  decoding_type: Eagle3
  max_draft_len: 4
  speculative_model: org/eagle3
  use_mtp_vanilla: false
  use_relaxed_acceptance_for_thinking: false
  relaxed_topk: 1
  relaxed_delta: 0.0
  begin_thinking_phase_token: 128798
  end_thinking_phase_token: 128799
  draft_screen: null
  verify_screen: null
  eagle_choices: null
  use_dynamic_tree: true
  dynamic_tree_max_topK: 6
  max_total_draft_tokens: 31
  eagle3_layers_to_capture:
  - 1
  - 15
  - 28
  posterior_threshold: 0.0
  posterior_alpha: null
