"""Keys that transformers gives the config.json of any model, whatever its family."""

from typing import Any

NESTED = "text_config"  # holds the text model of a multimodal checkpoint
FROM_WRAPPER = ("tie_word_embeddings", "quantization_config", "architectures")

# Patterns of keys that leave a causal language model's logits as they are.
BOOKKEEPING = (
    # Where the file came from, and how to load it
    *("_*", "*_version", "model_type", "architectures", "auto_map", "name_or_path", "unsloth_*"),
    *("dtype", "torch_dtype", "use_bfloat16", "torchscript", "transformers.js_config"),
    *("*_implementation", "use_cache", "chunk_size_feed_forward", "is_decoder"),
    *("output_*", "return_dict*", "tokenizer_class", "*_token_id", "*_token_ids"),
    # Training and other tasks
    *("*dropout*", "*_pdrop", "initializer_range", "gradient_checkpointing", "tf_legacy_loss"),
    *("router_aux_loss_coef", "router_jitter_noise", "loss_type", "finetuning_task"),
    *("id2label", "label2id", "num_labels", "problem_type", "task_specific_params", "prefix"),
    # Sampling, which older versions saved here
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "*_penalty", "early_stopping"),
    *("max_length", "min_length", "num_beams", "num_beam_groups", "num_return_sequences"),
    *("*no_repeat_ngram_size", "*suppress_tokens", "bad_words_ids", "remove_invalid_values"),
)

# As a family's `require`.
REQUIRED: dict[str, Any] = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "tie_encoder_decoder": False,
    "pruned_heads": {},
    "per_layer_config": {},
}

# The ends of the class names under `architectures`.
GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
OTHER_HEADS = ("Classification", "ForQuestionAnswering", "ForMaskedLM")
