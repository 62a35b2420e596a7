"""A model of ordinal columns that stands apart from its fit, as one group's does."""

from functools import partial
from operator import matmul

from .._arrays.records import record
from .._moments.coding import Coding
from .algebra import low_rank
from .categories import attenuation, scored_covariance
from .model import FactorModel
from .scores import Ingredients


@record
class CodedModel(FactorModel):
    """A ``FactorModel`` of the latent variables behind ordinal columns. It scores their codes."""

    coding: Coding = None  # type: ignore[assignment]

    def _ordinal_coding(self) -> Coding:
        return self.coding

    def _ingredients(self, method: str) -> Ingredients:
        times = partial(matmul, scored_covariance(self.coding, low_rank(self).dense()))
        slopes = self.loadings * attenuation(self.coding)[..., None]
        return super()._ingredients(method)._replace(slopes=slopes, times_covariance=times, times_standard=times)
