"""Published models: the decoder, its config and weights, LoRA adapters and generation."""
