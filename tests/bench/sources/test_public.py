"""Every row here is made up, in the layout that its benchmark uses."""

import json
import shutil
import tarfile

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest

from omnisteer.bench.prompts import build_conversation
from omnisteer.bench.sources import BENCHMARKS, load_samples
from omnisteer.errors import OmnisteerError
from tests.labelled_media import write_file
from tests.media_files import write_video

SECRET = "GIVEAWAY"
BARE = ["A bell", "A drum", "Rain", "Wind"]
LETTERED = [f"{letter}. {option}" for letter, option in zip("ABCD", BARE, strict=True)]
DAILY = {"Question": "Q?", "Choice": LETTERED, "Answer": "B", "video_id": "v", "Type": "Reasoning"}
DAILY |= {"video_category": "Music", "video_duration": "30s", "Explaination": SECRET}
JOINT = {"qid": "-v_task1_0", "video_name": "-v", "task": "CSA", "question": "Q?", "options": BARE}
JOINT |= {"correct_answer": "A drum", "explanation": SECRET}
OMNI = {"index": 0, "task type": "Story", "audio type": "Music ", "question": "Q?", "options": BARE, "answer": "A drum"}
OMNI |= {"audio_path": "a.mp4.wav", "image_path": "i.png", "audio content": SECRET, "image content": SECRET}
WORLD = {"task_domain": "Reasoning", "task_type": "Counting", "question": "Q?", "answer": "B"}
WORLD |= {"candidates": LETTERED[:3]}
WORLD_VIDEO = {"video_id": "v", "duration": "<1min", "audio_class": ["Speech", "Music"], "video_caption": SECRET}
CMM = {"sub_category": "audio-language", "granularity": "event-level", "video_path": None, "answer": "no"}
CMM |= {"audio_path": "./raw_files/a.wav", "question": "Q? Answer with yes or no."}
PREFERENCE = {"id": "c0", "text": "a bell rings", "image": "x/i.png", "audio": "x/a.wav"}
PREFERENCE["options"] = [
    {"option_id": letter, "label": label, "modality": modality}
    for letter, label, modality in [("A", "van, truck", "audio"), ("B", "bell", "text"), ("C", "horse", "image")]
]
AVH = [
    {"video_id": "00012", "task": "AV Matching", "text": "Q?", "label": "Yes"},
    {"video_id": "00012", "task": "AV Captioning", "text": "Describe it.", "label": SECRET},
]
LAYOUTS = {  # The table, its content, the media, the right option and some of the tags.
    "daily-omni": ("qa.json", [DAILY], ["Videos/v/v_video.mp4"], "A drum", {"type": ("Reasoning",)}),
    "jointavbench": (
        "jointavbench.json",
        [JOINT],
        ["videos/-v_task1_0.mp4"],
        "A drum",
        {"scenes": ("multiple scenes",)},
    ),
    "omnibench": (
        "batch.jsonl",
        OMNI,
        ["mm_data/image/i.png", "mm_data/audio/a.mp4.wav"],
        "A drum",
        {"audio type": ("music",)},
    ),
    "worldsense": (
        "worldsense_qa.json",
        {"v": WORLD_VIDEO | {"task0": WORLD}},
        ["videos/v.mp4"],
        "A drum",
        {"audio_class": ("Speech", "Music"), "task_type": ("Counting",)},
    ),
    "avhbench": ("QA.json", AVH, ["videos/00012.mp4"], "Yes", {"task": ("AV Matching",)}),
    "cmm": ("all_data_final_reorg.json", [CMM], ["raw_files/a.wav"], "No", {"measure": ("hallucination resistance",)}),
    "omnipreference": ("data/conflict_triplets_processed.json", [PREFERENCE], ["x/i.png", "x/a.wav"], None, {}),
}


def write_release(directory, name, content=None):
    table, default, media = LAYOUTS[name][:3]
    (directory / table).parent.mkdir(parents=True, exist_ok=True)
    (directory / table).write_text(json.dumps(content or default))
    for path in media:
        (write_video if path.endswith("mp4") else write_file)(directory / path)
    return f"{name}:{directory}"


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def embed_file(directory, name):
    return {"bytes": write_file(directory / name).read_bytes(), "path": name}


def test_cmm_questions_on_one_sample_share_a_group(tmp_path):
    rows = [CMM, CMM | {"answer": "yes"}, CMM | {"audio_path": "raw_files/a.wav"}, CMM | {"audio_path": "b.wav"}]
    write_file(tmp_path / "b.wav")
    groups = [sample.group for sample in load_samples(write_release(tmp_path, "cmm", rows)).samples]
    assert groups[0] == groups[1] == groups[2] != groups[3]


def test_every_benchmark_is_covered():
    assert set(BENCHMARKS) == {*LAYOUTS, "tri-pvp"}


@pytest.mark.parametrize("name", LAYOUTS)
def test_loader_reads_answer_and_tags_without_leaking_explanations(tmp_path, name):
    _, _, media, expected_option, tags = LAYOUTS[name]
    (sample,) = load_samples(write_release(tmp_path, name)).samples
    assert [part.value for part in sample.parts if part.kind != "text"] == [str(tmp_path / path) for path in media]
    assert all(part.soundtrack for part in sample.parts if part.kind == "video")
    assert tags.items() <= sample.tags.items() and SECRET not in str(build_conversation(sample))
    if expected_option:
        assert (sample.question, sample.options[sample.answer]) == ("Q?", expected_option)
    else:
        assert sample.answer is None and [part.kind for part in sample.parts] == ["text", "image", "audio"]
        assert (sample.options, sample.labels["image"]) == (("van, truck", "bell", "horse"), "horse")
    (tmp_path / media[-1]).unlink()
    with pytest.raises(OmnisteerError, match=f"{media[-1]} does not exist"):
        load_samples(f"{name.upper()}:{tmp_path}")


def test_alternative_layouts_give_the_same_samples(tmp_path):
    def load_questions(data):
        return [(s.question, s.options, s.answer, s.tags) for s in load_samples(data).samples]

    legacy_row = {key: value for key, value in OMNI.items() if key not in ("options", "answer")}
    legacy_row |= {"option": " ".join(LETTERED), "correct answer": "B. A drum"}
    media = {"image": embed_file(tmp_path, "i.png"), "audio": embed_file(tmp_path, "a.wav")}
    write_parquet(tmp_path / "hub/data/train.parquet", [OMNI | media])
    omnibench = load_questions(write_release(tmp_path / "a", "omnibench"))
    assert (
        omnibench
        == load_questions(write_release(tmp_path / "b", "omnibench", legacy_row))
        == load_questions(f"omnibench:{tmp_path / 'hub'}")
    )
    as_text = [JOINT | {"options": json.dumps(BARE), "clip_path": "videos/-v_task1_0.mp4"}]
    assert load_questions(write_release(tmp_path, "jointavbench")) == load_questions(
        write_release(tmp_path, "jointavbench", as_text)
    )
    nested = load_questions(write_release(tmp_path / "w", "worldsense"))
    (tmp_path / "w/worldsense_qa.json").unlink()
    write_parquet(tmp_path / "w/test.parquet", [WORLD | WORLD_VIDEO | {"index": 0, "video_path": "./videos/v.mp4"}])
    assert load_questions(f"worldsense:{tmp_path / 'w'}") == nested


def test_a_video_that_should_have_sound_and_has_none(tmp_path):
    data = write_release(tmp_path, "avhbench")
    assert "AV Captioning" in load_samples(data).absent
    write_video(tmp_path / "videos/00012.mp4", sound=False)
    with pytest.raises(OmnisteerError, match="00012.mp4 has no sound"):
        load_samples(data)
    data = write_release(tmp_path, "daily-omni")
    write_video(tmp_path / "Videos/v/v_video.mp4", sound=False), write_file(tmp_path / "Videos/v/v_audio.wav")
    assert [(p.kind, p.soundtrack) for p in load_samples(data).samples[0].parts] == [("video", False), ("audio", False)]


def test_tri_pvp_takes_a_column_mapping_and_reports_missing_conditions(tmp_path):
    row = {"text_propositional": "She is sad.", "text_label": "Sad", "face": "Fear", "audio_label": "angry"}
    row |= {"image_perceptual": embed_file(tmp_path, "i.png"), "audio_perceptual": embed_file(tmp_path, "a.wav")}
    write_parquet(tmp_path / "emotion/data/test.parquet", [row | {"card": embed_file(tmp_path, "c.png")}])
    with pytest.raises(OmnisteerError, match="no column 'image_label'. Found: .*'face'"):
        load_samples(f"tri-pvp:{tmp_path}")
    columns = {"image_label": "face", "image_propositional": "card"}
    suite = load_samples(f"tri-pvp:{tmp_path}", columns=columns, orders="all")
    assert len(suite.samples) == 2 * 6 and {sample.group for sample in suite.samples} == {"emotion-0001"}
    assert suite.samples[0].labels == {"image": "fear", "audio": "angry", "text": "sad"}
    assert suite.absent.keys() == {"emotion: propositional audio", "the paper's questions"}


def test_hub_dataset_is_downloaded_and_extracted(tmp_path, monkeypatch):
    write_release(tmp_path, "daily-omni")
    with tarfile.open(tmp_path / "Videos.tar", "w") as archive:
        archive.add(tmp_path / "Videos", "Videos")
    shutil.rmtree(tmp_path / "Videos")

    def download(repo_id, *, repo_type):
        if (repo_id, repo_type) != ("liarliar/Daily-Omni", "dataset"):
            raise OSError("not found")
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert len(load_samples("daily-omni").samples) == 1
    with pytest.raises(OmnisteerError, match="could not be fetched from the hub .not found"):
        load_samples("daily-omni:nobody/nothing")


def test_invalid_releases_are_rejected(tmp_path):
    for data, cause in [
        ("avhbench", "not on the hub"),
        (f"cmm:{tmp_path / 'gone'}", "not a directory"),
        (f"worldsense:{tmp_path}", "has no worldsense_qa.json"),
        (write_release(tmp_path, "cmm", [CMM | {"audio_path": "../a.wav"}]), "is outside"),
        (write_release(tmp_path, "daily-omni", [DAILY, DAILY | {"Answer": "E"}]), "row 2: the answer 'E'"),
    ]:
        with pytest.raises(OmnisteerError, match=cause):
            load_samples(data)


@pytest.mark.parametrize(
    ("archive", "archive_format", "root", "member"),
    [
        ("Videos", "tar", ".", "Videos"),
        ("Videos_part1", "zip", "Videos", "."),
        ("Videos/part1", "gztar", "Videos", "."),
        ("everything", "zip", "..", "unpacked"),
    ],
)
def test_local_archives_are_extracted_into_the_cache(tmp_path, archive, archive_format, root, member):
    unpacked, packed = tmp_path / "unpacked", tmp_path / "packed"
    unpacked.mkdir()
    expected = load_samples(write_release(unpacked, "daily-omni")).fingerprint
    archive_path = shutil.make_archive(packed / archive, archive_format, unpacked / root, member)
    if archive == "everything":
        assert load_samples(f"daily-omni:{archive_path}").fingerprint == expected
    else:
        shutil.copy(unpacked / "qa.json", packed)
    files_before = set(packed.rglob("*"))
    assert load_samples(f"daily-omni:{packed}").fingerprint == expected
    assert set(packed.rglob("*")) == files_before


def test_archives_are_opened_only_if_a_file_is_missing(tmp_path):
    data = write_release(tmp_path, "daily-omni")
    (tmp_path / "Videos.tar").write_text("An interrupted download.")
    assert len(load_samples(data).samples) == 1
    shutil.rmtree(tmp_path / "Videos")
    with pytest.raises(OmnisteerError, match="Videos.tar cannot be unpacked"):
        load_samples(data)


def test_archive_member_outside_the_extraction_directory_is_rejected(tmp_path):
    data = write_release(tmp_path, "daily-omni")
    shutil.rmtree(tmp_path / "Videos")
    with tarfile.open(tmp_path / "Videos.tar", "w") as archive:
        archive.add(tmp_path / "qa.json", "../qa.json")
    with pytest.raises(OmnisteerError, match="cannot be unpacked.*outside the destination"):
        load_samples(data)
