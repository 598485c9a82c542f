import base64
import io
import json
from dataclasses import replace

import numpy as np
import soundfile
from PIL import Image

from omnisteer.bench.report import browser, thumbnails
from omnisteer.bench.report.runs import Run
from omnisteer.bench.results import Answer, Record
from omnisteer.bench.samples import Part, Sample
from tests.media_files import write_video


def build_record(index, *parts, reply="Dog", verdict="BIAS_IMAGE"):
    return Record(Sample(f"s{index}", "conflict", parts, "What?", "g"), {"plain": Answer(reply, verdict=verdict)})


def write_image(path, size=(900, 600)):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (*size[::-1], 3), dtype=np.uint8)).save(path)
    return Part("image", str(path))


def build_browser_data(records_by_run):
    return browser.build_browser_data([Run(name, None, None, records) for name, records in records_by_run.items()])


def decode_data_url(url):
    return io.BytesIO(base64.b64decode(url.partition(",")[2]))


def test_an_asset_is_embedded_once_as_a_thumbnail_without_its_path(tmp_path):
    shared = write_image(tmp_path / "dog.png")
    data = build_browser_data({"run": [build_record(index, shared) for index in range(30)]})
    (asset,) = data["assets"]
    assert Image.open(decode_data_url(asset["image"])).size == (240, 160)
    assert data["left_out"] == [] and str(tmp_path) not in json.dumps(data)


def test_a_long_clip_is_cut_and_says_so(tmp_path):
    soundfile.write(tmp_path / "a.wav", 0.5 * np.sin(2 * np.pi * 440 * np.arange(30 * 22050) / 22050), 22050)
    asset = thumbnails.encode_audio(str(tmp_path / "a.wav"))
    samples, rate = soundfile.read(decode_data_url(asset["audio"]))
    assert asset["note"] == "The first 10 s of 30 s" and 10 <= len(samples) / rate < 10.3
    assert round(np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)) == 440


def test_a_large_run_is_bounded_keeps_its_rare_results_and_says_what_it_left_out():
    records = [build_record(index, reply="word " * 2000 + "so: dog") for index in range(8000)]
    records[-1] = build_record(7999, verdict="NO_BIAS")
    data = build_browser_data({"run": records})
    assert len(json.dumps(data)) < 1.01 * browser.TEXT_BYTES
    assert f"holds {len(data['samples']):,} of the 8,000 samples" in data["left_out"][0]
    assert "s7999" in [sample["id"] for sample in data["samples"]]
    reply = data["samples"][0]["answers"][0]["reply"]
    assert "8,807 characters left out" in reply and reply.endswith("so: dog")


def test_media_past_the_budget_or_gone_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(browser, "MEDIA_BYTES", 1000)
    images = [write_image(tmp_path / f"{index}.png", (200, 200)) for index in range(5)]
    data = build_browser_data({"run": [build_record(0, Part("audio", str(tmp_path / "gone.wav")), *images)]})
    assert ["image" in asset for asset in data["assets"]] == [False, True, False, False, False, False]
    assert [line.rpartition(": ")[2] for line in data["left_out"]] == ["1.", "4."]


def test_runs_share_a_card_only_for_the_same_sample():
    first = build_record(0, Part("text", "A dog."))
    other = replace(first, sample=replace(first.sample, parts=(Part("text", "A cat."),)))
    cards = build_browser_data({"a": [first], "b": [first], "c": [other]})["samples"]
    assert sorted([answer["mode"] for answer in card["answers"]] for card in cards) == [
        ["a: plain", "b: plain"],
        ["c: plain"],
    ]


def test_a_video_becomes_stills_from_its_full_length_and_its_sound(tmp_path):
    write_video(tmp_path / "a.mp4")
    stills, sound = build_browser_data(
        {"run": [build_record(0, Part("video", str(tmp_path / "a.mp4"), soundtrack=True))]}
    )["assets"]
    sheet = Image.open(decode_data_url(stills["image"])).convert("L")
    greys = [sheet.getpixel((left, top)) for top in (36, 84) for left in (48, 112)]
    assert np.allclose(greys, [0, 60, 120, 180], atol=8)
    assert soundfile.info(decode_data_url(sound["audio"])).duration > 1.9
