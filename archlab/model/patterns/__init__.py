"""Efficient self-attention for long inputs. Unlike a kernel, a pattern changes the model."""
