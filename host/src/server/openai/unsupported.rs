//! The fields of OpenAI's API, llama.cpp's server and vLLM's that would change the prompt, the
//! answer or the response, and that this server cannot obey. Each has the values that ask for nothing.
//!
//! A field that only tunes one of these, such as `mirostat_tau`, does nothing alone and is ignored.

pub(super) const EVERYWHERE: &[(&str, &str)] = &[
    // OpenAI
    ("audio", "null"),
    ("function_call", r#""none" or "auto""#),
    ("functions", "[]"),
    ("modalities", r#"["text"]"#),
    ("moderation", "null"),
    ("suffix", r#""""#),
    ("verbosity", r#""medium""#),
    ("web_search_options", "null"),
    // llama.cpp
    ("adaptive_target", "-1"),
    ("dry_multiplier", "0"),
    ("dynatemp_range", "0"),
    ("grammar_lazy", "false"),
    ("lora", "[]"),
    ("min_keep", "0 or 1"),
    ("mirostat", "0"),
    ("n_indent", "0"),
    ("n_probs", "0"),
    ("post_sampling_probs", "false"),
    ("preserved_tokens", "[]"),
    ("reasoning_budget_tokens", "-1"),
    ("reasoning_control", "false"),
    ("reasoning_format", r#""auto" or "deepseek""#),
    ("return_tokens", "false"),
    ("samplers", "null"),
    ("t_max_predict_ms", "0 or -1"),
    ("tfs_z", "1"),
    ("thinking_budget_tokens", "-1"),
    ("top_n_sigma", "-1 or 0"),
    ("typical_p", "1"),
    ("xtc_probability", "0"),
    // vLLM
    ("allowed_token_ids", "null"),
    ("bad_words", "[]"),
    ("cache_salt", "null"),
    ("chat_template", "null"),
    ("documents", "[]"),
    ("guided_whitespace_pattern", "null"),
    ("include_reasoning", "true"),
    ("include_stop_str_in_output", "false"),
    ("logits_processors", "[]"),
    ("logprob_token_ids", "[]"),
    ("min_tokens", "0"),
    ("prompt_embeds", "null"),
    ("prompt_logprobs", "null"),
    ("repetition_detection", "null"),
    ("return_prompt_text", "false"),
    ("return_token_ids", "false"),
    ("return_tokens_as_token_ids", "false"),
    ("skip_special_tokens", "true"),
    ("structural_tag", "null"),
    ("thinking_token_budget", "-1"),
    ("truncate_prompt_tokens", "null"),
    ("use_beam_search", "false"),
    ("vllm_xargs", "{}"),
    ("watermarking", "false"),
];

pub(super) const IN_A_CHAT: &[(&str, &str)] = &[("add_special_tokens", "false"), ("echo", "false")];

pub(super) const IN_A_TEXT: &[(&str, &str)] = &[("add_special_tokens", "true"), ("tools", "[]")];

/// These routes obey them, and Messages and Responses have no such fields.
pub(super) const IN_OTHER_DIALECTS: &[(&str, &str)] = &[
    ("add_generation_prompt", "true"),
    ("continue_final_message", "false"),
    ("extra_params", "{}"),
    ("grammar", r#""""#),
    ("guided_choice", "null"),
    ("guided_grammar", "null"),
    ("guided_json", "null"),
    ("guided_regex", "null"),
    ("ignore_eos", "false"),
    ("json_schema", "null"),
    ("logit_bias", "{} or []"),
    ("logprobs", "false"),
    ("max_completion_tokens", "null"),
    ("n", "1"),
    ("n_predict", "-1"),
    ("reasoning_effort", "null"),
    ("response_format", r#"{"type": "text"}"#),
    ("stop", "[]"),
    ("stop_token_ids", "[]"),
    ("structured_outputs", "null"),
    ("top_logprobs", "0"),
];
