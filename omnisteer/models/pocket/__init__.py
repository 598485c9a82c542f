"""The pocket model: a real image, audio and text model that runs on a CPU. It is a test bed, not a product."""

from omnisteer.models.pocket.loading import load_pocket
from omnisteer.models.pocket.storage import is_pocket_directory

__all__ = ["is_pocket_directory", "load_pocket"]
