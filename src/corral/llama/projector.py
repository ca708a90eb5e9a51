"""A vision projector, through llama.cpp's mtmd."""


class Image:
    """The cells that a picture, or one slice of it, takes in a prompt."""
