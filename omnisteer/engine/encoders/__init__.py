"""Encodes each media asset once."""
