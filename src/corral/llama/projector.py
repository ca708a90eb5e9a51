"""A vision projector, through llama.cpp's mtmd."""

from corral.llama.image import Image as Image
