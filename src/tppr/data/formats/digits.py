"""The 1,797 handwritten 8×8 digits that scikit-learn embeds (Alpaydin and Kaynak, UCI, 1998)."""

from functools import partial

import numpy as np

from tppr.data.catalogue import Catalogue, Entry

NAME = "digits"


def read_digits() -> Catalogue:
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    grey = np.round(digits.images * 255 / 16).astype(np.uint8)
    images = np.repeat(grey[..., None], 3, axis=-1)
    entries = [
        Entry(f"digit {row}", label, partial(images.__getitem__, row))
        for row, label in enumerate(digits.target.tolist())
    ]
    return Catalogue([str(digit) for digit in range(10)], entries, [])
