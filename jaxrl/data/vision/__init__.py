"""Turns the images and videos of a row into the tokens that stand for them."""
