"""The version of archlab, available in a checkout without installation."""

__version__ = "0.4.0"
