import numpy as np
import pytest

from ioulab.imaging.sample_choice import MOST_SHEET_IMAGES, SHEET_IMAGES, choose_samples


@pytest.mark.parametrize("seed", range(20))
def test_the_samples_hold_every_class(seed):
    rng = np.random.default_rng(seed)
    class_count = rng.integers(1, 60)
    image_classes = [rng.zipf(1.5, rng.integers(0, 6)) % class_count for _ in range(rng.integers(1, 300))]
    chosen = choose_samples(image_classes)
    assert chosen == sorted(set(chosen))
    assert len(chosen) >= min(SHEET_IMAGES, len(image_classes))
    assert set(np.concatenate([image_classes[index] for index in chosen])) == set(np.concatenate(image_classes))


def test_a_sheet_grows_only_for_its_classes_and_only_to_the_limit():
    assert len(choose_samples([np.array([index % 3]) for index in range(500)])) == SHEET_IMAGES
    assert len(choose_samples([np.array([index]) for index in range(500)])) == MOST_SHEET_IMAGES
    assert choose_samples([np.zeros(0, int)] * 3) == [0, 1, 2]
