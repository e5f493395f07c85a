"""The studies' runner for models of `transformers`. Importing it imports torch."""

from .runner import Runner

__all__ = ["Runner"]
