from . import criteria
from ._backend.checks import FitWarning
from ._factor.cfa import cfa
from ._factor.efa import discrepancy, efa
from ._factor.fit import FactorFit
from ._factor.model import FactorModel
from ._moments.moments import Moments
from ._moments.reading import moments, polychoric
from ._rotation.rotate import align, congruence, rotate
