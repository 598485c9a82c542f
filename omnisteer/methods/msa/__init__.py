"""Modality Subspace Activation (MSA, arXiv 2608.14655), with its calibration and its controls."""
