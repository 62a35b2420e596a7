"""The classes that a file may hold. Their names, and those of their fields, are the format.

A new field needs a default, which older files then take. Any other change to one of these classes needs a new
``VERSION``, and a step in ``files.py`` that rewrites the older header. ``tests/files`` keeps a file of each kind.
"""

from .._canonical.cross_validation import CrossValidation
from .._canonical.fitted import CanonicalInternals, ScaledTests, Within
from .._canonical.multiview_result import MultiviewFit, MultiviewInternals
from .._canonical.result import CanonicalFit
from .._canonical.significance import CanonicalTests, FTest
from .._exploratory.exploratory import Exploratory
from .._exploratory.lasso import Lasso
from .._fits.fit import FactorFit
from .._fits.fitted import FitInternals, FitStatistics, Kept, Targets
from .._fits.goodness import GoodnessOfFit
from .._fits.group_fit import GroupFit
from .._fits.schmid_leiman import SchmidLeiman
from .._fits.structure_errors import Errors
from .._fits.structure_fit import StructureFit
from .._fits.structure_fitted import StructureInternals
from .._fits.structure_statistics import Scaled
from .._inference.adequacy import Adequacy
from .._inference.bootstrap import Bootstrap
from .._inference.comparison import LikelihoodRatio
from .._inference.estimates import ErrorInternals, Estimates, Interval, Layout, StandardErrors
from .._inference.invariance import Invariance
from .._inference.overfitting import Overfitting
from .._inference.parallel import ParallelAnalysis
from .._inference.permutation import PermutationTest
from .._inference.reliability import Reliability, SecondOrder
from .._inference.retention import Suggestions
from .._inference.structures import StructureErrors
from .._influence.spread import Spread
from .._input.design import Columns
from .._model.coded import CodedModel
from .._model.estimator import Limits, Parameters, Recipe, Selection, Source, Stopping
from .._model.model import FactorModel
from .._model.parameter_table import ParameterTable, Row
from .._model.woodbury import LowRank
from .._moments.coding import Coding
from .._moments.moments import Moments, MomentsInternals
from .._rotation.criteria import (
    Bentler,
    Bifactor,
    CrawfordFerguson,
    Custom,
    Equamax,
    Geomin,
    Infomax,
    Oblimin,
    Parsimax,
    Promax,
    Quartimax,
    Quartimin,
    Target,
    Varimax,
)
from .._rotation.rotate import Alignment, Rotation
from .._rotation.transform import Settings
from .._structured.confirmatory import Confirmatory
from .._structured.modification import ModificationIndices
from .._structured.specification import Reference, Specification, Stated
from .._structured.user_model import Form, Tree
from .._structured.wls import ConfirmatoryWLS, ExploratoryWLS, Statistic, WLSInternals
from .._structured.wls_search import WeightedSample

_CLASSES: tuple[type, ...] = (
    CrossValidation,
    CanonicalInternals,
    ScaledTests,
    Within,
    MultiviewFit,
    MultiviewInternals,
    CanonicalFit,
    CanonicalTests,
    FTest,
    Exploratory,
    Lasso,
    FactorFit,
    FitInternals,
    FitStatistics,
    Kept,
    Targets,
    GoodnessOfFit,
    GroupFit,
    SchmidLeiman,
    Errors,
    StructureFit,
    StructureInternals,
    Scaled,
    Adequacy,
    Bootstrap,
    LikelihoodRatio,
    ErrorInternals,
    Estimates,
    Interval,
    Layout,
    StandardErrors,
    Invariance,
    Overfitting,
    ParallelAnalysis,
    PermutationTest,
    Reliability,
    SecondOrder,
    Suggestions,
    StructureErrors,
    Spread,
    Columns,
    CodedModel,
    Limits,
    Parameters,
    Recipe,
    Selection,
    Source,
    Stopping,
    FactorModel,
    ParameterTable,
    Row,
    LowRank,
    Coding,
    Moments,
    MomentsInternals,
    Bentler,
    Bifactor,
    CrawfordFerguson,
    Custom,
    Equamax,
    Geomin,
    Infomax,
    Oblimin,
    Parsimax,
    Promax,
    Quartimax,
    Quartimin,
    Target,
    Varimax,
    Alignment,
    Rotation,
    Settings,
    Confirmatory,
    ModificationIndices,
    Specification,
    Stated,
    Reference,
    Form,
    Tree,
    ConfirmatoryWLS,
    ExploratoryWLS,
    Statistic,
    WLSInternals,
    WeightedSample,
)
KINDS = {cls.__name__: cls for cls in _CLASSES}

FUNCTIONS = {"penalty": "penalty", "function": "rotation"}
"""The fields that hold a user's function, and the argument that each was given as."""
