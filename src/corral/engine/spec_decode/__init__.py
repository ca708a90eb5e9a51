"""Speculative decoding: draft tokens are computed in the same step as the token before them.

A draft token is accepted only if the request's sampler picks that very token, so drafts never change a reply.
"""
