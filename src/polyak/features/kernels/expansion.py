"""What a model knows of a kernel's encoding. It stands apart so that linear models never import the kernels."""

from abc import abstractmethod

import numpy as np

from polyak.features.dataset import Encoding
from polyak.io.block import Block


class Expansion(Encoding):
    """An encoding whose features are computed from those of an inner one, and are too many to hold."""

    inner: Encoding

    @abstractmethod
    def margins(self, block: Block, theta: np.ndarray) -> np.ndarray:
        """Take a block of the inner encoding's rows straight to margins, indexed by row and output."""
