"""Decoded and processed media are reused, bounded and never stale."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import omnisteer
from omnisteer.inputs import media
from omnisteer.inputs.media_cache import MediaCache, attach_media_cache, move_inputs
from tests.media_files import write_sound, write_video
from tests.tiny import QUESTION, build, make_text, make_user_turn


def assert_same_inputs(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(torch.as_tensor(actual[name]), torch.as_tensor(expected[name])) for name in expected)


@pytest.mark.parametrize("family", ["qwen2_5_omni", "qwen3_omni_moe", "gemma4", "nemotron_h_omni", "muse_spark"])
def test_questions_on_one_video_share_its_decoding_and_its_tensors(family, tmp_path):
    processor = build(family).processor
    part = {"type": "video", "video": str(write_video(tmp_path / "a.mp4")), "soundtrack": True}
    cached = attach_media_cache(processor, MediaCache())
    first = omnisteer.prepare(cached, make_user_turn(part, QUESTION))
    with mock.patch.object(media, "_open_container", side_effect=AssertionError):
        second = omnisteer.prepare(cached, make_user_turn(part, make_text("Why?")))
    name = next(name for name in first if "pixel" in name)
    moved = [move_inputs(inputs, torch.device("cpu"), torch.float16)[name] for inputs in (first, second)]
    assert moved[0].dtype == torch.float16
    if family != "nemotron_h_omni":  # Its processor has its own video code.
        assert second[name] is first[name] and moved[0] is moved[1]
    assert_same_inputs(second, omnisteer.prepare(processor, make_user_turn(part, make_text("Why?"))))
    for options in ({"num_frames": 2}, {"video_start": 1}):
        with mock.patch("omnisteer.inputs.media_cache._identify_source", return_value=None):
            expected = omnisteer.prepare(processor, make_user_turn(part | options, QUESTION))
        assert_same_inputs(omnisteer.prepare(cached, make_user_turn(part | options, QUESTION)), expected)


def test_a_rewritten_file_with_the_same_size_and_time_is_decoded_again(tmp_path):
    processor, path = build("gemma4").processor, write_sound(tmp_path / "a.wav")
    conversation, status = make_user_turn({"type": "audio", "audio": str(path)}, QUESTION), path.stat()
    before = omnisteer.prepare(processor, conversation)
    os.utime(write_sound(path, hertz=900), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not omnisteer.prepare(processor, conversation).input_features.equal(before.input_features)


def test_the_cache_is_bounded_and_concurrent_calls_compute_once():
    cache, calls = MediaCache(max_bytes=200), []

    def load(key):
        return cache.get_or_compute(key, lambda: (calls.append(key), time.sleep(0.02), np.zeros(100, np.uint8)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(load, "aaaa"))
    for key in "bacab":
        load(key)
    assert calls == list("abcb")
