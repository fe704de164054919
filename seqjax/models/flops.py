"""Counting a Transformer's FLOPs, forward and backward, for MFU and for plans."""

from seqjax.config.schema import ModelConfig


def of_blocks(config: ModelConfig, length: int, source_length: int = 0) -> float:
    """Per token. Attention counts in full within its window, as in PaLM, nanoGPT and llm.c."""
    attention = 2 * config.width * config.head_size * (config.heads + config.key_heads)
    attentions = config.layers * (2 if source_length else 1)
    experts = (config.layers - config.dense_blocks) * config.experts_per_token
    hidden = config.dense_blocks * config.mlp_size + experts * config.expert_size
    mlps = (3 if config.is_gated else 2) * config.width * hidden
    scores = (
        config.heads * config.head_size * (config.keys_seen(length) + config.layers * source_length)
    )
    return 6 * (attentions * attention + mlps) + 12 * scores
