"""From the images and videos of a row to the tokens that stand for them."""
