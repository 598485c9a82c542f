"""The steering methods, one module each. None imports transformers."""

from omnisteer.methods.aad import AAD
from omnisteer.methods.balanced import Balanced
from omnisteer.methods.base import Branch, Method, Plain, Query, QueryResult, RequestContext, Step
from omnisteer.methods.cad import CAD
from omnisteer.methods.context import ModelContext
from omnisteer.methods.contrastive import Contrastive
from omnisteer.methods.follow_random import FollowRandom
from omnisteer.methods.fork_merge import ForkMerge
from omnisteer.methods.layers import AttentionContext, LayerContext, LayerMethod
from omnisteer.methods.mad import MAD
from omnisteer.methods.msa.method import MSA, EqualMSA, RandomMSA, RandomSubspacesMSA, ReverseMSA
from omnisteer.methods.registry import MODES, get_method_class, make_method, register_method
from omnisteer.methods.steering_vector import SteeringVector
from omnisteer.methods.vcd import VCD
from omnisteer.modalities import MODALITIES, Evidence

__all__ = [
    "DEFAULT_BENCHMARK_MODES",
    "DEFAULT_CONTROL",
    "DEFAULT_MODE",
    "MODALITIES",
    "MODES",
    "MSA",
    "AttentionContext",
    "Branch",
    "Evidence",
    "LayerContext",
    "LayerMethod",
    "Method",
    "ModelContext",
    "Plain",
    "Query",
    "QueryResult",
    "RequestContext",
    "Step",
    "get_method_class",
    "make_method",
    "register_method",
]

_METHODS: tuple[type[Method], ...] = (
    Plain,
    Balanced,
    MSA,
    Contrastive,
    AAD,
    VCD,
    MAD,
    CAD,
    ForkMerge,
    SteeringVector,
    ReverseMSA,
    RandomMSA,
    EqualMSA,
    RandomSubspacesMSA,
    FollowRandom,
)
MODES.update({method.name: method for method in _METHODS})

DEFAULT_MODE = Balanced.name
DEFAULT_CONTROL = RandomSubspacesMSA.name  # For a benchmark whose methods name no control.
DEFAULT_BENCHMARK_MODES = (Plain.name, MSA.name, DEFAULT_CONTROL, Contrastive.name, Balanced.name)
