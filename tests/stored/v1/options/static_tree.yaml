enable_attention_dp: false
enable_lm_head_tp_in_adp: false
speculative_config:
  decoding_type: Eagle
  max_draft_len: 2
  speculative_model: '007'
  use_mtp_vanilla: false
  use_relaxed_acceptance_for_thinking: false
  relaxed_topk: 1
  relaxed_delta: 0.0
  begin_thinking_phase_token: 128798
  end_thinking_phase_token: 128799
  draft_screen: null
  verify_screen: null
  eagle_choices:
  - - 0
  - - 2
  - - 0
    - 0
  - - 0
    - 1
  use_dynamic_tree: false
  dynamic_tree_max_topK: null
  max_total_draft_tokens: null
  eagle3_layers_to_capture: null
  posterior_threshold: 1.0e-05
  posterior_alpha: 0.3
