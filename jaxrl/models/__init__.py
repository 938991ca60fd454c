"""One decoder, and the families that describe themselves in its terms."""
