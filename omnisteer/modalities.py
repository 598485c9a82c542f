"""The modality names, and the modality of each media type. This module imports nothing."""

Evidence = frozenset[str]  # A subset of MODALITIES. "text" is text evidence; the question is in every branch.

MODALITIES = ("vision", "audio", "text")
MODALITY_OF = {"video": "vision", "image": "vision", "audio": "audio"}  # By the `type` of a content part.
# The keys of a sample's labels and of the verdicts, in which a video counts as "image". Stored results use them.
LABELED_INPUTS = ("image", "audio", "text")

_SUFFIXES_BY_MEDIA_TYPE = {
    "image": "jpg jpeg jpe jfif mpo png apng webp gif bmp dib tif tiff avif heic heif hif ppm pgm pbm pnm",
    "audio": "wav wave flac aif aiff aifc mp2 mp3 m4a m4b m4r aac adts ogg oga opus spx wma mka weba",
    "video": "mp4 m4v mov qt 3gp 3g2 mkv webm ogv avi wmv asf flv f4v mpg mpeg vob ts mts m2ts",
}
MEDIA_TYPE_BY_SUFFIX = {
    f".{suffix}": media_type for media_type, suffixes in _SUFFIXES_BY_MEDIA_TYPE.items() for suffix in suffixes.split()
}
