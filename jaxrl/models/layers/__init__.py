"""The layers that the decoder is made of."""
