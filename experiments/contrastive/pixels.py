"""The digits study's linear probe on raw pixels: a baseline without an encoder."""

import numpy as np

from archlab.config.composition import compose
from archlab.evaluation.linear_probe import LinearProbe
from archlab.evaluation.retrieval import rank_candidates
from archlab.training.recipe import Recipe

corpus = Recipe(compose(["data=digits"])).corpus
pixels, labels = {}, {}
for name in ("train", "val", "test"):
    split = getattr(corpus, name)
    rows = np.arange(len(split))
    pixels[name] = split.get_batch(rows).images.flatten(1).double().numpy()
    labels[name] = [[int(own[0])] for own in split.get_references(rows)]
probe = LinearProbe(pixels["train"], [label for [label] in labels["train"]])


def compute_ranks(name: str, weights: np.ndarray) -> np.ndarray:
    return rank_candidates(
        probe.compute_features(pixels[name]), weights, labels[name], [*"0123456789"]
    ).ranks


penalty, weights = min(
    probe.iterate_fits(), key=lambda fit: np.log(compute_ranks("val", fit[1])).mean()
)
print(
    f"Test accuracy {(compute_ranks('test', weights) == 1).mean():.1%}, with a penalty of {penalty}"
)
