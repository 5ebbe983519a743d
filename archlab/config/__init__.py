"""Composition of a run's config with Hydra, and instantiation of its sections."""

from archlab.config.composition import compose

__all__ = ["compose"]
