import io
import struct
import subprocess
import sys
import wave

import numpy as np
import pytest
from PIL import Image

from omnisteer.errors import OmnisteerError
from omnisteer.inputs import media
from omnisteer.inputs.media import check_media, has_sound, load_audio, load_image, load_video
from tests.media_files import synthesize_tone, write_sound, write_video

RED = (200, 30, 30)


def truncate_file(path, share=0.6):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * share)])
    return path


@pytest.mark.parametrize(
    ("name", "image_file", "expected"),
    [
        *[(f"a.{end}", Image.new("RGB", (8, 6), RED), RED) for end in ("jpg", "png", "webp", "gif", "bmp", "avif")],
        ("cmyk.jpg", Image.new("RGB", (8, 6), RED).convert("CMYK"), RED),
        ("cmyk.tiff", Image.new("RGB", (8, 6), RED).convert("CMYK"), RED),
        ("clear.png", Image.new("RGBA", (8, 6), (0, 0, 0, 0)), (255, 255, 255)),
        ("clear.gif", Image.new("RGBA", (8, 6), (0, 0, 0, 0)), (255, 255, 255)),
        ("half.png", Image.new("LA", (8, 6), (0, 128)), (127, 127, 127)),
        ("deep.png", Image.fromarray(np.full((6, 8), 100 * 257, np.uint16)), (100, 100, 100)),
        ("deep.tiff", Image.fromarray(np.full((6, 8), 100 * 257, np.uint16)), (100, 100, 100)),
        ("float.tiff", Image.fromarray(np.full((6, 8), 0.4, np.float32)), (102, 102, 102)),
        ("bits.png", Image.new("1", (8, 6), 1), (255, 255, 255)),
    ],
)
def test_images_come_out_as_a_viewer_shows_them(tmp_path, name, image_file, expected):
    image_file.save(tmp_path / name)
    check_media("image", tmp_path / name)
    image = load_image(tmp_path / name)
    assert (image.mode, image.size) == ("RGB", (8, 6))
    assert np.abs(np.asarray(image, int) - expected).max() <= 4


def test_exif_rotation_is_applied_to_paths_bytes_files_and_open_images(tmp_path):
    image_file, exif = Image.new("RGB", (64, 32)), Image.Exif()
    image_file.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6  # To be shown a quarter turn clockwise.
    image_file.save(path := tmp_path / "phone.JPG", exif=exif)
    with Image.open(path) as opened:
        for source in (str(path), path.read_bytes(), io.BytesIO(path.read_bytes()), opened):
            image = load_image(source)
            assert image.size == (32, 64) and min(image.getpixel((28, 4))) > 240


SOUNDS = [
    ("a.wav", "pcm_s16le", 16000, "mono"),
    ("stereo.wav", "pcm_s24le", 44100, "stereo"),
    ("surround.wav", "pcm_f32le", 48000, "7.1"),
    ("phone.wav", "pcm_mulaw", 8000, "mono"),
    ("a.flac", "flac", 96000, "stereo"),
    ("a.aiff", "pcm_s16be", 22050, "mono"),
    ("a.mp3", "libmp3lame", 44100, "stereo"),
    ("a.m4a", "aac", 44100, "stereo"),
    ("a.ogg", "libopus", 48000, "mono"),
    ("a.webm", "libopus", 48000, "stereo"),
]


@pytest.mark.parametrize(("name", "codec", "rate", "layout"), SOUNDS)
@pytest.mark.parametrize("seconds", [0.2, 2])
def test_sounds_keep_their_length_pitch_and_level(tmp_path, name, codec, rate, layout, seconds):
    samples = load_audio(write_sound(tmp_path / name, seconds, rate, codec, layout), 16000)
    assert samples.dtype == np.float32 and samples.ndim == 1
    assert len(samples) / 16000 == pytest.approx(seconds, abs=0.03)
    assert np.abs(np.fft.rfft(samples, 16000)).argmax() == pytest.approx(440, abs=2)
    assert samples.std() == pytest.approx(0.5 / np.sqrt(2), rel=0.1)


@pytest.mark.parametrize(("name", "codec", "rate", "layout"), SOUNDS)
def test_a_cut_sound_is_refused_and_never_taken_for_a_short_one(tmp_path, name, codec, rate, layout):
    path = truncate_file(write_sound(tmp_path / name, 2, rate, codec, layout))
    for call in (lambda: check_media("audio", path), lambda: load_audio(path, 16000)):
        with pytest.raises(OmnisteerError, match=f"{name}.*cut short"):
            call()


def test_a_cut_rf64_recording_is_refused(tmp_path):
    path = write_sound(tmp_path / "a.wav", options={"rf64": "always"})
    assert len(load_audio(path, 16000)) == 16000
    with pytest.raises(OmnisteerError, match="cut short"):
        load_audio(truncate_file(path), 16000)


def test_channels_are_averaged_exactly():
    left = (synthesize_tone(0.5, 16000) * 32767).astype(np.int16)
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((2, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.stack([left, np.zeros_like(left)], axis=1).tobytes())
    np.testing.assert_allclose(load_audio(buffer.getvalue(), 16000), left / 65536, atol=1e-6)


def test_files_that_state_no_length_are_not_taken_for_cut(tmp_path):
    piped = bytearray(write_sound(tmp_path / "a.wav").read_bytes())
    for at in (4, piped.index(b"data") + 4):
        piped[at : at + 4] = struct.pack("<I", 0xFFFFFFFF)
    assert len(load_audio(bytes(piped), 16000)) == 16000
    bare = write_sound(tmp_path / "a.mp3", 2, 44100, "libmp3lame", options={"write_xing": "0"})
    assert len(load_audio(bare, 16000)) == pytest.approx(32000, abs=1200)


def test_ten_minutes_are_read_fully_and_more_than_the_limit_is_refused(tmp_path, monkeypatch):
    path = write_sound(tmp_path / "long.wav", 600, 8000)
    assert len(load_audio(path, 8000)) == 600 * 8000
    monkeypatch.setattr(media, "MAX_SECONDS", 300)
    with pytest.raises(OmnisteerError, match="long.wav lasts more than 5 minutes"):
        check_media("audio", path)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mov", "libx264"), ("a.mkv", "libx264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4")],
)
def test_frames_are_the_ones_that_the_metadata_names(tmp_path, name, codec):
    path = write_video(tmp_path / name, frames=200, codec=codec, sound=False)
    frames, metadata = load_video(path, max_frames=5)
    assert frames.shape == (5, 48, 64, 3) and frames.dtype == np.uint8
    assert metadata["frames_indices"] == [0, 40, 80, 120, 160]
    assert (metadata["fps"], metadata["duration"], metadata["total_num_frames"]) == pytest.approx((10, 20, 200))
    frames, _ = load_video(path, choose=lambda found: [1, 47, 48, 131, found["total_num_frames"] - 1])
    np.testing.assert_allclose(frames[:, 40, 50, 1], [12, 84, 96, 132, 228], atol=5)
    with pytest.raises(OmnisteerError, match="cut short"):
        check_media("video", truncate_file(path, 0.8))


def test_a_cut_video_with_its_index_in_front_is_refused(tmp_path):
    path = write_video(tmp_path / "web.mp4", frames=100, options={"movflags": "faststart"})
    with pytest.raises(OmnisteerError, match="cut short"):
        check_media("video", truncate_file(path, 0.8))


def test_a_phone_video_is_turned_upright_and_scaled_down(tmp_path):
    frames, metadata = load_video(write_video(tmp_path / "a.mp4", size=(128, 64), rotation=-90), max_side=64)
    assert frames.shape == (4, 64, 32, 3) and (metadata["height"], metadata["width"]) == (64, 32)
    assert frames[0, 2, -2].min() > 230


def test_soundtracks(tmp_path):
    loud, silent = write_video(tmp_path / "loud.mp4"), write_video(tmp_path / "silent.mp4", sound=False)
    assert has_sound(loud) and not has_sound(silent)
    assert len(load_audio(loud, 16000)) == pytest.approx(32000, abs=1100)
    with pytest.raises(OmnisteerError, match="silent.mp4 has no sound"):
        load_audio(silent, 16000)
    with pytest.raises(OmnisteerError, match="no video track"):
        load_video(write_sound(tmp_path / "a.wav"))


@pytest.mark.parametrize("kind", ["image", "audio", "video"])
def test_what_is_no_media_file_is_refused_by_name(tmp_path, kind):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "page.wav").write_text("<html>Not found</html>")
    (tmp_path / "folder").mkdir()
    causes = {"gone.png": "not exist", "empty.mp4": "damaged", "page.wav": "damaged", "folder": "not a file"}
    for name, cause in causes.items():
        with pytest.raises(OmnisteerError, match=f"{name} .*{cause}"):
            check_media(kind, tmp_path / name)
    with pytest.raises(OmnisteerError, match="is a URL"):
        check_media(kind, write_sound(tmp_path / "a.wav").as_uri())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n"),
        ("list.wav", "ffconcat version 1.0\nfile a.mp3\n"),
    ],
)
def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text.format(path=write_sound(tmp_path / "a.mp3", codec="libmp3lame")))
    with pytest.raises(OmnisteerError, match="no sound or video file"):
        load_audio(tmp_path / name, 16000)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.avif", "a.gif"])
def test_a_truncated_image_is_refused(tmp_path, name):
    Image.effect_noise((200, 200), 60).save(tmp_path / name)
    with pytest.raises(OmnisteerError, match=name):
        check_media("image", truncate_file(tmp_path / name))


@pytest.mark.parametrize("side", [9000, 10_000, 20_000])
def test_a_huge_image_is_refused_from_its_header(side):
    with pytest.raises(OmnisteerError, match="80 megapixels"):
        load_image(f"P5 {side} {side} 255\n".encode())


def test_importing_loads_no_torch():
    code = "import sys, omnisteer.inputs.media, omnisteer.utils.tables;"
    code += "sys.exit(bool({'torch', 'pyarrow'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_heic_photo_is_read_upright(tmp_path):
    photo = Image.new("RGB", (64, 32), "blue")
    photo.paste("red", (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90 degrees clockwise.
    photo.save(tmp_path / "a.heic", exif=exif.tobytes())
    check_media("image", tmp_path / "a.heic")
    actual = load_image(tmp_path / "a.heic")
    assert actual.size == (32, 64)
    np.testing.assert_allclose(
        [actual.getpixel((16, 8)), actual.getpixel((16, 56))], [(255, 0, 0), (0, 0, 255)], atol=8
    )


def test_load_video_size_is_the_upright_size(tmp_path):
    frames, _ = load_video(write_video(tmp_path / "a.mp4", size=(128, 64), rotation=-90), size=(48, 24))
    assert frames.shape == (4, 48, 24, 3) and frames[0, 1, -1].min() > 230
