"""`omnisteer.calibrate`."""

from omnisteer.engine.modes import create_model_context
from omnisteer.methods.msa import calibration
from omnisteer.methods.msa.anchors import AnchorData
from omnisteer.methods.msa.subspaces import Subspaces
from omnisteer.protocols import Model, Processor


def calibrate(
    model: Model, processor: Processor | None = None, data: AnchorData = None, rank: int = calibration.DEFAULT_RANK
) -> Subspaces:
    """Run prompts that hold one modality each, and keep the top directions of their last hidden states.

    Under `accelerate launch`, the processes share the prompts and all get the result.

    Args:
        data: None for the bundled anchors; a directory of vision/*, audio/* and text.txt; or a dict such as
            {"vision": [paths or images], "audio": [paths or arrays], "text": [sentences]}. Keep evaluation data out.
        rank: The number of directions for each modality, which needs more than `rank` anchors.
    """
    return calibration.calibrate(create_model_context(model, processor), data, rank)
