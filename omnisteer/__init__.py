"""Measure and fix modality bias in omni-modal language models.

Each name is imported when it is first used, so that `import omnisteer` and `omnisteer --help` load no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omnisteer.bench.evaluate import evaluate as evaluate
    from omnisteer.bench.tuning import tune as tune
    from omnisteer.diagnostics.calibration import calibrate as calibrate
    from omnisteer.diagnostics.check import check as check
    from omnisteer.diagnostics.explain import explain as explain
    from omnisteer.diagnostics.judges.choice import parse_choice as parse_choice
    from omnisteer.diagnostics.judges.default import judge_reply as judge_reply
    from omnisteer.diagnostics.verdicts import Verdict as Verdict
    from omnisteer.engine.modes import infer_focus as infer_focus
    from omnisteer.engine.steering_config import SteeringConfig as SteeringConfig
    from omnisteer.errors import OmnisteerError as OmnisteerError
    from omnisteer.errors import UnsupportedError as UnsupportedError
    from omnisteer.inputs.conversation import prepare as prepare
    from omnisteer.inputs.evidence import evidence_spans as evidence_spans
    from omnisteer.integrations.transformers.loading import load as load
    from omnisteer.integrations.transformers.logits_processor import BiasMitigationProcessor as BiasMitigationProcessor
    from omnisteer.integrations.transformers.wrapper import wrap as wrap
    from omnisteer.methods.msa.subspaces import Subspaces as Subspaces
    from omnisteer.methods.registry import register_method as register_method
    from omnisteer.models.adapters import Adapter as Adapter
    from omnisteer.models.adapters import register_adapter as register_adapter
    from omnisteer.models.adapters.structure import unwrap as unwrap

_MODULE_BY_NAME = {
    "Adapter": "models.adapters",
    "BiasMitigationProcessor": "integrations.transformers.logits_processor",
    "OmnisteerError": "errors",
    "SteeringConfig": "engine.steering_config",
    "Subspaces": "methods.msa.subspaces",
    "UnsupportedError": "errors",
    "Verdict": "diagnostics.verdicts",
    "calibrate": "diagnostics.calibration",
    "check": "diagnostics.check",
    "evaluate": "bench.evaluate",
    "evidence_spans": "inputs.evidence",
    "explain": "diagnostics.explain",
    "infer_focus": "engine.modes",
    "judge_reply": "diagnostics.judges.default",
    "load": "integrations.transformers.loading",
    "parse_choice": "diagnostics.judges.choice",
    "prepare": "inputs.conversation",
    "register_adapter": "models.adapters",
    "register_method": "methods.registry",
    "tune": "bench.tuning",
    "unwrap": "models.adapters.structure",
    "wrap": "integrations.transformers.wrapper",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'omnisteer' has no attribute {name!r}")
    return getattr(import_module(f"omnisteer.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
