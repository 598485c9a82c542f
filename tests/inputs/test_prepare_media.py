"""Video and audio options of `prepare`, against the plain processor on media that is selected by hand."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from transformers import WhisperFeatureExtractor

from omnisteer import OmnisteerError, prepare
from omnisteer.inputs.media import load_audio, load_video
from omnisteer.inputs.prompt_options import PromptOptions, attach_prompt_options
from tests.inputs.test_prepare import assert_same_tensors
from tests.media_files import synthesize_tone, write_video
from tests.oracle import Oracle, assert_exact, encode, generate
from tests.tiny import (
    FAMILIES,
    QUESTION,
    Tiny,
    build,
    make_audio,
    make_evidence,
    make_image,
    make_user_turn,
    make_video,
)

QWEN_FAMILIES = ["qwen2_5_omni", "qwen3_omni_moe"]
SMALL_FRAMES = {"max_pixels": 64 * 64}


@pytest.fixture(scope="module")
def video_part(tmp_path_factory):
    """20 s at 10 fps, with audio."""
    return {"type": "video", "video": write_video(tmp_path_factory.mktemp("video") / "a.mp4", frames=200)}


@pytest.fixture(scope="module")
def silent_part(tmp_path_factory):
    return {"type": "video", "video": write_video(tmp_path_factory.mktemp("video") / "b.mp4", frames=40, sound=False)}


def prepare_parts(family, *parts, **options):
    return prepare(build(family).processor, make_user_turn(*parts, QUESTION), **options)


def get_timing(inputs):
    """(frame count, seconds covered) of each Qwen video."""
    patch_counts, seconds = inputs["video_grid_thw"][:, 0].tolist(), inputs["video_second_per_grid"].tolist()
    return [(2 * count, round(count * interval, 3)) for count, interval in zip(patch_counts, seconds, strict=True)]


def get_audio_seconds(inputs):
    mask = inputs["feature_attention_mask" if "feature_attention_mask" in inputs else "input_features_mask"]
    return (mask.sum(1) / 100).tolist()


def build_with_audio_window(family, seconds):
    tiny = build(family)
    processor = copy.copy(tiny.processor)
    processor.feature_extractor = WhisperFeatureExtractor(feature_size=128, chunk_length=seconds)
    return Tiny(family, tiny.model, processor)


@pytest.mark.parametrize("family", FAMILIES)
def test_frame_array_matches_processor(family):
    tiny = build(family)
    if "video" not in tiny.kinds:
        pytest.skip("takes no video")
    conversation = make_user_turn(make_video(), QUESTION)
    assert_same_tensors(prepare(tiny.processor, conversation), tiny.encode(conversation, do_sample_frames=False))


@pytest.mark.parametrize("family", QWEN_FAMILIES)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (40, 20)),
        ({"fps": 0.5}, (10, 20)),
        ({"fps": 30}, (200, 20)),
        ({"num_frames": 6}, (6, 20)),
        ({"nframes": 8}, (8, 20)),
        ({"max_frames": 7}, (6, 20)),
        ({"fps": 0.1, "min_frames": 4}, (4, 20)),
        ({"video_end": 5}, (10, 5)),
        ({"video_start": 12, "video_end": 99, "fps": 1}, (8, 8)),
    ],
    ids=str,
)
def test_sampling_options_set_frame_count_and_timing(family, options, expected, video_part):
    as_key = prepare_parts(family, video_part | options, **SMALL_FRAMES)
    assert get_timing(as_key) == [expected]
    assert_same_tensors(prepare_parts(family, video_part, **options, **SMALL_FRAMES), as_key)


@pytest.mark.parametrize("family", QWEN_FAMILIES)
def test_segment_with_soundtrack_matches_processor(family, video_part):
    frames, _ = load_video(video_part["video"], choose=lambda _: range(30, 110, 20))
    samples = load_audio(video_part["video"], 16_000)[3 * 16_000 : 11 * 16_000]
    expected = encode(
        build(family), make_user_turn({"type": "video", "video": frames, "sound": samples}, QUESTION), fps=0.5
    )
    segment = video_part | {"video_start": 3, "video_end": 11, "fps": 0.5}
    for actual in (
        prepare_parts(family, segment, use_audio_in_video=True),
        prepare_parts(family, segment, {"type": "audio"}, load_audio_from_video=True),
        prepare_parts(family, segment | {"use_audio_in_video": True}),
    ):
        assert actual.pop("use_audio_in_video") is True
        assert_same_tensors(actual, {name: value for name, value in expected.items() if torch.is_tensor(value)})


def test_gemma_timestamps_follow_fps(video_part):
    prompt = build("gemma4").tokenizer.decode(prepare_parts("gemma4", video_part, fps=0.25)["input_ids"][0])
    assert [text[:2] for text in prompt.split("00:")[1:]] == ["00", "04", "08", "12", "16"]


@pytest.mark.parametrize("family", QWEN_FAMILIES)
def test_videos_keep_their_own_rates_in_a_batch(family, video_part):
    parts = [video_part | {"fps": fps, "video_end": 8, "soundtrack": True} for fps in (0.5, 2)]
    processor = build(family).processor
    batch = prepare(processor, [make_user_turn(part, QUESTION) for part in parts], **SMALL_FRAMES)
    assert batch["video_second_per_grid"].tolist() == [4, 1]
    for ids, mask, part in zip(batch["input_ids"], batch["attention_mask"], parts, strict=True):
        assert ids[mask.bool()].tolist() == prepare_parts(family, part, **SMALL_FRAMES)["input_ids"][0].tolist()
    assert get_timing(prepare_parts(family, *parts, **SMALL_FRAMES)) == [(4, 8), (16, 8)]


def test_part_keys_override_call_options_which_override_prompt_options(video_part):
    processor = attach_prompt_options(
        build("qwen2_5_omni").processor, PromptOptions(fps=0.5, max_frames=8, **SMALL_FRAMES)
    )
    assert get_timing(prepare(processor, make_user_turn(video_part, video_part | {"nframes": 12}))) == [
        (8, 20),
        (12, 20),
    ]
    assert get_timing(prepare(processor, make_user_turn(video_part, video_part | {"fps": 0.1}), fps=0.2)) == [
        (4, 20),
        (2, 20),
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_pixels": 56 * 84}, [4, 4]),
        ({"min_pixels": 420 * 560}, [30, 40]),
        ({"resized_height": 84, "resized_width": 280}, [6, 20]),
        ({"total_pixels": 2 * 84 * 112}, [6, 8]),
    ],
    ids=str,
)
def test_pixel_options_set_frame_size(options, expected, silent_part):
    inputs = prepare_parts("qwen2_5_omni", silent_part | options, fps=1)
    assert inputs["video_grid_thw"].tolist() == [[2, *expected]]


@pytest.mark.parametrize(("max_pixels", "is_split"), [(32 * 32, False), (33 * 32, True)])
def test_image_limited_to_one_tile_is_not_split(max_pixels, is_split):
    part = {"type": "image", "image": make_image(0)["image"].resize((32, 32))}
    expected = build("smolvlm").encode(make_user_turn(part, QUESTION), do_image_splitting=is_split)
    assert_same_tensors(prepare_parts("smolvlm", part, max_pixels=max_pixels), expected)


def test_pixel_limit_applies_to_its_own_image():
    tiny, size = build("qwen2_5_omni"), {"shortest_edge": 168 * 168, "longest_edge": 10**6}
    actual = prepare_parts("qwen2_5_omni", make_image(0) | {"min_pixels": 168 * 168}, make_image(1))
    expected = [tiny.encode(make_user_turn(make_image(0)), size=size), tiny.encode(make_user_turn(make_image(1)))]
    assert torch.equal(actual["pixel_values"], torch.cat([inputs["pixel_values"] for inputs in expected]))


@pytest.mark.parametrize("family", [*QWEN_FAMILIES, "gemma4"])
@pytest.mark.parametrize("context_length", [1200, 2400])
def test_videos_fit_context_without_truncation(family, context_length, video_part, silent_part):
    parts = video_part | {"soundtrack": True}, silent_part
    assert prepare_parts(family, *parts)["input_ids"].shape[1] > context_length
    inputs = prepare_parts(family, *parts, context_length=context_length)
    assert 0.55 * context_length < inputs["input_ids"].shape[1] <= 0.75 * context_length
    assert sum(get_audio_seconds(inputs)) == pytest.approx(20, abs=0.1)
    if family in QWEN_FAMILIES:
        assert [seconds for _, seconds in get_timing(inputs)] == [20, 4]


def test_explicit_fps_lowers_only_resolution_to_fit_tokenizer_limit(video_part):
    processor = copy.deepcopy(build("qwen2_5_omni").processor)
    processor.tokenizer.model_max_length = 600
    inputs = prepare(processor, make_user_turn(video_part, QUESTION), fps=2)
    assert get_timing(inputs) == [(40, 20)] and inputs["input_ids"].shape[1] <= 450


def test_video_tokens_are_capped_unless_total_pixels_is_set(video_part, monkeypatch):
    monkeypatch.setattr("omnisteer.inputs.frame_sampling._MAX_VIDEO_TOKENS", 500)
    capped, uncapped = (prepare_parts("qwen2_5_omni", video_part, total_pixels=limit) for limit in (None, 10**9))
    assert capped["video_grid_thw"].prod() // 4 <= 500 < uncapped["video_grid_thw"].prod() // 4
    assert get_timing(capped)[0][1] == 20


def test_prompt_that_cannot_fit_is_rejected(video_part):
    with pytest.raises(OmnisteerError, match=r"needs about 5\d\d tokens.*context length is 300"):
        prepare_parts("qwen2_5_omni", video_part, use_audio_in_video=True, context_length=300)


@pytest.mark.parametrize("family", ["gemma4", "gemma3n"])
def test_long_audio_is_split_into_windows(family):
    samples = np.random.default_rng(0).uniform(-0.3, 0.3, 31 * 16_000).astype(np.float32)
    windows = [{"type": "audio", "audio": window} for window in np.split(samples, 2)]
    actual = prepare_parts(family, {"type": "audio", "audio": samples})
    assert_same_tensors(actual, build(family).encode(make_user_turn(*windows, QUESTION)))


def test_branches_are_exact_on_split_audio():
    tiny, samples = build_with_audio_window("qwen2_5_omni", 4), synthesize_tone(9, 16_000)
    inputs = prepare(
        tiny.processor, make_user_turn(make_image(), {"type": "audio", "audio": samples}, make_evidence(), QUESTION)
    )
    windows = [{"type": "audio", "audio": window} for window in np.split(samples, 3)]
    oracle = Oracle(tiny, make_user_turn(make_image(), *windows, make_evidence(), QUESTION))
    assert_exact(generate(tiny, inputs, "wrapper", "contrastive", {}), oracle, "contrastive", {})


class InterleavedOracle(Oracle):
    """Takes several videos with a `sound` each, at 2 fps."""

    def _encode(self, conversation):
        videos = [part for part in conversation[0]["content"] if "sound" in part]
        if not videos:
            return super()._encode(conversation)
        inputs = self.tiny.processor(
            text=self.tiny.processor.apply_chat_template(conversation, add_generation_prompt=True),
            videos=[part["video"] for part in videos],
            audio=[part["sound"] for part in videos],
            audio_from_video_indices=list(range(len(videos))),
            load_audio_from_video=True,
            return_tensors="pt",
            **self.processor_options,
        )
        return {**inputs, "use_audio_in_video": True}


def test_branches_are_exact_on_split_interleaved_video():
    tiny, size = build_with_audio_window("qwen2_5_omni", 4), {"shortest_edge": 56 * 56, "longest_edge": 84 * 84}
    frames, samples = np.concatenate([make_video(seed)["video"] for seed in (0, 6, 12)]), synthesize_tone(6, 16_000)
    part = {"type": "video", "video": frames, "soundtrack": samples}
    inputs = prepare(tiny.processor, make_user_turn(part, make_evidence(), QUESTION), size=size)
    halves = zip(np.split(frames, 2), np.split(samples, 2), strict=True)
    parts = [{"type": "video", "video": half, "sound": sound} for half, sound in halves]
    oracle = InterleavedOracle(tiny, make_user_turn(*parts, make_evidence(), QUESTION), size=size)
    for mode in ("contrastive", "mad"):
        assert_exact(generate(tiny, inputs, "wrapper", mode, {}), oracle, mode, {})


@pytest.mark.parametrize("num_frames", [2, 6, 40])
def test_split_interleaved_video_keeps_all_frames_and_samples(num_frames, video_part):
    tiny = build_with_audio_window("qwen2_5_omni", 7)
    inputs = prepare(
        tiny.processor, make_user_turn(video_part), use_audio_in_video=True, num_frames=num_frames, **SMALL_FRAMES
    )
    assert np.sum(get_timing(inputs), axis=0) == pytest.approx([num_frames, 20], abs=0.01)
    assert sum(get_audio_seconds(inputs)) == pytest.approx(20, abs=0.1)
    assert tiny.model(**inputs).logits.isfinite().all()


@pytest.mark.parametrize("family", [*QWEN_FAMILIES, "gemma4"])
def test_soundtrack_follows_its_video_beside_a_silent_video(family, video_part, silent_part):
    segment = video_part | {"video_end": 2}
    audio_part = {"type": "audio", "audio": video_part["video"], "audio_end": 2}
    actual = prepare_parts(family, segment, silent_part, use_audio_in_video=True)
    assert_same_tensors(actual, prepare_parts(family, segment, audio_part, silent_part))


def test_qwen_rejects_batch_of_interleaved_and_silent_videos(video_part, silent_part):
    batch = [make_user_turn(video_part | {"video_end": 2}), make_user_turn(silent_part)]
    with pytest.raises(OmnisteerError, match="whole batch"):
        prepare(build("qwen2_5_omni").processor, batch, use_audio_in_video=True)


def test_audio_with_its_own_rate_matches_file(tmp_path):
    stereo = (np.stack([synthesize_tone(1, 44_100, 300), synthesize_tone(1, 44_100, 900)], axis=1) * 32_768).astype(
        np.int16
    )
    soundfile.write(path := tmp_path / "a.wav", stereo, 44_100)
    floats = stereo.T / 32_768
    decoded = SimpleNamespace(data=torch.tensor(floats), sample_rate=44_100)  # The fields of torchcodec's AudioSamples.
    expected = prepare_parts("qwen2_5_omni", {"type": "audio", "audio": path})["input_features"]
    for keys in (
        {"audio": {"array": floats, "sampling_rate": 44_100, "path": "absent.wav"}},
        {"audio": {"bytes": path.read_bytes(), "path": None}},
        {"audio": SimpleNamespace(get_all_samples=lambda: decoded)},
        {"audio": (floats, 44_100)},
        {"audio": (44_100, stereo)},
        {"audio": floats.mean(0), "sampling_rate": 44_100},
    ):
        actual = prepare_parts("qwen2_5_omni", {"type": "audio", **keys})["input_features"]
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_twenty_milliseconds_of_audio_reach_model(family):
    tiny = build(family)
    if "audio" not in tiny.kinds:
        pytest.skip("takes no audio")
    low, high = (
        prepare_parts(family, {"type": "audio", "audio": synthesize_tone(0.02, 16_000, hertz)}) for hertz in (300, 3000)
    )
    assert not torch.equal(tiny.model(**low).logits[0, -1], tiny.model(**high).logits[0, -1])


def test_frame_lists_match_frame_array(tmp_path):
    frames = make_video()["video"]
    images, paths = [Image.fromarray(frame) for frame in frames], [tmp_path / f"{index}.png" for index in range(4)]
    for frame, path in zip(images, paths, strict=True):
        frame.save(path)
    expected = build("qwen2_5_omni").encode(make_user_turn(make_video(), QUESTION), fps=0.5, do_sample_frames=False)
    for source in (paths, images, list(frames), torch.tensor(frames).permute(0, 3, 1, 2)):
        assert_same_tensors(
            prepare_parts("qwen2_5_omni", {"type": "video", "video": source, "sample_fps": 0.5}), expected
        )


def test_video_metadata_option_sets_timestamps():
    metadata = [{"total_num_frames": 400, "fps": 10.0, "frames_indices": [0, 100, 200, 300]}]
    expected = build("gemma4").encode(make_user_turn(make_video(), QUESTION), video_metadata=metadata)
    assert_same_tensors(prepare_parts("gemma4", make_video(), video_metadata=metadata), expected)


@pytest.mark.parametrize(("frame_count", "expected"), [(4, 4), (40, 32)])
def test_processor_that_samples_32_frames_takes_any_array(frame_count, expected):
    processor = copy.deepcopy(build("gemma4").processor)
    processor.video_processor.do_sample_frames = True
    part = {"type": "video", "video": np.zeros((frame_count, 32, 48, 3), np.uint8)}
    assert prepare(processor, make_user_turn(part, QUESTION))["num_frames_per_video"].tolist() == [expected]


@pytest.mark.parametrize(
    ("part", "options", "message"),
    [
        (make_video() | {"max_frame": 2}, {}, "'max_frame'.*'max_frames'"),
        (make_image() | {"fps": 2}, {}, "image: 'fps'"),
        (QUESTION | {"evidnce": True}, {}, "'evidnce'"),
        (make_image() | {"path": "a.png"}, {}, "more than one source"),
        (make_video(), {"frame_rate": 2}, "'frame_rate'"),
        (make_video(), {"videos_kwargs": {"frame_rate": 2}}, "'frame_rate'"),
        (make_video(), {"add_generation_prompt": False}, "add_generation_prompt"),
        (make_video(), {"fps": 0}, "fps must be"),
        (make_video(), {"fps": 1, "nframes": 2}, "mutually exclusive"),
        (make_video(), {"min_pixels": 9, "max_pixels": 8}, "exceeds max_pixels"),
        (make_video(), {"use_audio_in_video": True}, "Frames hold no sound"),
        (make_video() | {"video_end": 1}, {}, "sample_fps"),
        (make_image() | {"resized_height": 28}, {}, "resized_width"),
        (make_audio() | {"audio_start": 5}, {}, "past the end"),
        (make_audio() | {"audio_start": 1, "audio_end": 0.5}, {}, "greater than"),
        ({"type": "audio", "audio": {"array": [0.1]}}, {}, "sampling_rate"),
        ({"type": "video", "video": []}, {}, "list of frames"),
    ],
)
def test_invalid_key_or_option_is_rejected_by_name(part, options, message):
    with pytest.raises(OmnisteerError, match=message):
        prepare_parts("qwen2_5_omni", part, **options)
