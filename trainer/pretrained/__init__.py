"""Published models, in and out: the decoder, names of weights, adapters and export."""
