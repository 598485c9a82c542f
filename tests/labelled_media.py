"""Writes folders of labelled media in which every file is different."""

import hashlib
import wave

from PIL import Image

ANIMALS = {"animal": ["cat", "cow", "dog", "guinea_pig", "sheep"]}


def write_file(path, content_of=None):
    """A tiny picture or sound, by its suffix, whose content follows from its name."""
    noise = hashlib.sha256(str(content_of or path.parts[-4:]).encode()).digest()
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.frombytes("L", (8, 4), noise).save(path)
    else:
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes(noise * 50)
    return path


def write_media_directory(directory, domains=ANIMALS, forms=("image", "audio", "card", "speech"), files=2):
    for domain, labels in domains.items():
        for label in labels:
            for form in forms:
                for number in range(files):
                    write_file(
                        directory / domain / label / form / f"{number}.{'png' if form in ('image', 'card') else 'wav'}"
                    )
    return directory
