"""Computes the recurrent layers: the gated delta rule and its convolution, over packs and in decoding."""
