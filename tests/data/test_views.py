import numpy as np
import pytest
import small
import torch

from archlab.data.objectives.dice import Dice
from archlab.data.objectives.views import Augmentation
from archlab.training.recipe import Recipe

IMAGES = torch.randint(256, (64, 3, 6, 10), generator=torch.Generator().manual_seed(0)).byte()


def unpack_sources(batch):
    return [row.tolist() for row in batch.source.split(batch.source_lengths.tolist())]


def test_text_views_are_subsequences_that_vary_by_epoch_not_batch():
    config = small.compose_config(
        *small.RUN, "arch=encoder", "objective=moco", "objective.deletion=0.4"
    )
    train, indices = Recipe(config).corpus.train, np.arange(0, 300, 7)
    views = train.get_batch(indices, 5)
    first, second = map(unpack_sources, views.view_batches)
    # And the targets.
    assert len(train) == 2 * len(Recipe(small.compose_config(*small.RUN)).corpus.train)
    assert first != second and first != unpack_sources(train.get_batch(indices, 6).view_batches[0])
    assert views.token_count == (train.source_lengths + train.target_lengths)[indices].sum()
    assert torch.equal(views.content_hashes, train.get_batch(indices, 6).content_hashes)
    for index, view in zip(indices, first, strict=True):
        original = train.source[index : index + 1].flatten().tolist()
        remaining = iter(original)
        assert all(token in remaining for token in view)
        assert len(view) == len(original) - round(0.4 * len(original))
        assert [view] == unpack_sources(train.get_batch([index], 5).view_batches[0])


@pytest.mark.parametrize("key", [{"crop": 0.3}, {"rotation": 30}, {"jitter": 0.4}], ids=str)
def test_image_view_depends_only_on_its_random_stream(key):
    augmentation, indices = Augmentation(**key), np.arange(len(IMAGES))
    augmented = augmentation.augment_images(IMAGES, Dice(indices))
    assert augmented.dtype == torch.uint8 and augmented.shape == IMAGES.shape
    assert (augmented != IMAGES).flatten(1).any(1).float().mean() > 0.9
    assert torch.equal(
        augmentation.augment_images(IMAGES[9:11], Dice(indices[9:11])), augmented[9:11]
    )


def test_flip_mirrors_about_half_and_preserves_other_images():
    augmented = Augmentation(flip=True).augment_images(IMAGES, Dice(np.arange(len(IMAGES))))
    unchanged, mirrored = ((augmented == x).flatten(1).all(1) for x in (IMAGES, IMAGES.flip(3)))
    assert (unchanged ^ mirrored).all() and 20 < unchanged.sum() < 44
