"""The real lmms-eval runs local tasks. Each reply must be the one that `wrap` and `generate` give."""

import copy
import json
from importlib.util import find_spec

import numpy as np
import pytest
import soundfile
from transformers.utils.import_utils import is_torchcodec_usable

import omnisteer
from omnisteer.errors import OmnisteerError
from tests.media_files import synthesize_tone, write_sound, write_video
from tests.serving.chat_helpers import TOKEN_COUNT, build_model_without_partial_characters, generate_expected_text
from tests.tiny import Tiny, make_assistant_turn, make_image, make_system_turn, make_text, make_user_turn

pytestmark = pytest.mark.skipif(not find_spec("lmms_eval"), reason="needs the lmms-eval extra")

CONTRASTIVE = "mode=contrastive,alpha=2,beta=0"
UTILS = """
from PIL import Image

def visuals(doc):
    return doc["files"]

def decoded(doc):
    import soundfile
    samples, rate = soundfile.read(doc["files"][1])
    return [Image.open(doc["files"][0]), {"path": "not-kept.wav", "array": samples.T, "sampling_rate": rate}]

def messages(doc):
    image_path, audio_path = doc["files"]
    note = {"type": "text", "text": "This is a cow. ", "evidence": True}
    return [
        {"role": "user", "content": [{"type": "audio", "url": audio_path}, {"type": "image", "url": image_path}, note]},
        {"role": "assistant", "content": [{"type": "text", "text": "I see."}]},
        {"role": "user", "content": [{"type": "text", "text": doc["question"]}]},
    ]

def add_audio_column(dataset):
    from datasets import Audio
    return dataset.add_column("audio", [doc["files"][1] for doc in dataset]).cast_column("audio", Audio())

def audio_column(doc):
    return [doc["files"][0], doc["audio"]]

def segment(doc):
    return [{"type": "video", "path": doc["files"][0], "video_start": 0.5, "video_end": 1.0}]

def segment_messages(doc):
    video = {"type": "video", "url": doc["files"][0], "start_time": 0.5, "end_time": 1.0}
    return [{"role": "user", "content": [video, {"type": "text", "text": doc["question"]}]}]
"""


@pytest.fixture(scope="module")
def tiny():
    return build_model_without_partial_characters()


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture
def documents(tmp_path):
    for seed in range(3):
        make_image(seed)["image"].save(tmp_path / f"{seed}.png")
        write_sound(tmp_path / f"{seed}.wav", 1 + seed / 2, hertz=300 * (seed + 1))
    return [
        {"files": [str(tmp_path / f"{seed}.{kind}") for kind in ("png", "wav")], "question": question, "answer": ""}
        for seed, question in enumerate(["What is it?", "Which animal is this one?", "What?"])
    ]


@pytest.fixture
def run(tmp_path, checkpoint, monkeypatch):
    """Writes a task, and returns its replies and lmms-eval's exact match."""
    monkeypatch.setenv("LMMS_EVAL_DATASETS_CACHE", str(tmp_path / "cache"))
    from lmms_eval.evaluator import simple_evaluate
    from lmms_eval.tasks import TaskManager

    def run(
        documents,
        arguments=CONTRASTIVE,
        reader="doc_to_visual: !function utils.visuals",
        generation_kwargs=(),
        **options,
    ):
        (tmp_path / "rows.json").write_text(json.dumps(documents))
        (tmp_path / "utils.py").write_text(UTILS)
        task = {
            "task": "local",
            "dataset_path": "json",
            "dataset_kwargs": {
                "data_files": {"test": str(tmp_path / "rows.json")},
                "cache_dir": str(tmp_path / f"cache{len(list(tmp_path.iterdir()))}"),
            },
            "test_split": "test",
            "output_type": "generate_until",
            "doc_to_text": "question",
            "doc_to_target": "answer",
            "generation_kwargs": {
                "max_new_tokens": TOKEN_COUNT,
                "temperature": 0,
                "top_p": 1.0,
                **dict(generation_kwargs),
            },
            "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        }
        lines = [f"{key}: {json.dumps(value)}" for key, value in task.items()]
        (tmp_path / "local.yaml").write_text("\n".join([*lines, reader]))
        results = simple_evaluate(
            model="omnisteer",
            model_args=f"pretrained={checkpoint},{arguments}",
            tasks=["local"],
            task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
            bootstrap_iters=0,
            **options,
        )
        replies = [sample["filtered_resps"][0] for sample in results["samples"]["local"]]
        return replies, results["results"]["local"]["exact_match,none"]

    return run


def generate_expected_reply(tiny, conversation, mode="contrastive"):
    options = {"alpha": 2, "beta": 0} if mode == "contrastive" else {}
    return generate_expected_text(tiny, mode, conversation, **options).strip()


def build_conversation(document):
    image_path, audio_path = document["files"]
    return make_user_turn(
        {"type": "image", "image": image_path}, {"type": "audio", "audio": audio_path}, make_text(document["question"])
    )


def test_task_gets_the_steered_replies_in_order_and_scores_them(tiny, documents, run):
    steered = [generate_expected_reply(tiny, build_conversation(document)) for document in documents]
    plain = [generate_expected_reply(tiny, build_conversation(document), "plain") for document in documents]
    assert len({*steered, *plain}) == 6
    for document, answer in zip(documents, [*steered[:2], plain[2]], strict=True):
        document["answer"] = answer
    assert run(documents, batch_size=2) == (steered, pytest.approx(2 / 3))
    assert run(documents, "mode=plain") == (plain, pytest.approx(1 / 3))


def test_decoded_audio_keeps_its_sampling_rate(tiny, documents, run):
    stereo = np.stack([synthesize_tone(1, 44_100, 300), synthesize_tone(1, 44_100, 900)], axis=1)
    soundfile.write(documents[0]["files"][1], stereo, 44_100)
    replies, _ = run(documents[:1], reader="doc_to_visual: !function utils.decoded")
    assert replies == [generate_expected_reply(tiny, build_conversation(documents[0]))]


def test_audio_column_of_dataset_is_decoded(tiny, documents, run):
    if not is_torchcodec_usable(decode="audio"):
        pytest.skip("needs torchcodec and FFmpeg's shared libraries")
    reader = "doc_to_visual: !function utils.audio_column\nprocess_docs: !function utils.add_audio_column"
    assert run(documents[:2], reader=reader)[0] == [
        generate_expected_reply(tiny, build_conversation(document)) for document in documents[:2]
    ]


def test_tasks_own_messages_keep_their_turns_and_evidence(tiny, documents, run):
    image_path, audio_path, question = build_conversation(documents[0])[0]["content"]
    note = make_text("This is a cow. ") | {"evidence": True}
    conversation = (
        make_system_turn("Be brief.")
        + make_user_turn(audio_path, image_path, note)
        + make_assistant_turn("I see.")
        + make_user_turn(question)
    )
    arguments = f"{CONTRASTIVE},system_prompt=Be brief."
    assert run(documents[:1], arguments, "doc_to_messages: !function utils.messages")[0] == [
        generate_expected_reply(tiny, conversation)
    ]


def test_video_includes_soundtrack_unless_disabled(tiny, run, tmp_path):
    video = {"type": "video", "video": str(write_video(tmp_path / "a.mp4"))}
    documents = [{"files": [video["video"]], "question": "What?", "answer": ""}]
    heard, mute = (
        generate_expected_reply(tiny, make_user_turn(video | {"soundtrack": on}, make_text("What?")), "plain")
        for on in (True, False)
    )
    assert heard != mute
    assert run(documents, "mode=plain")[0] == [heard]
    assert run(documents, "mode=plain,soundtrack=False")[0] == [mute]


def test_video_segments_and_media_limits_are_applied(tiny, run, tmp_path):
    video = {"type": "video", "video": str(write_video(tmp_path / "a.mp4")), "soundtrack": True}
    documents = [{"files": [video["video"]], "question": "What?", "answer": ""}]
    full, segment, limited = (
        generate_expected_reply(tiny, make_user_turn(video | options, make_text("What?")))
        for options in ({}, {"video_start": 0.5, "video_end": 1}, {"max_frames": 1})
    )
    assert full not in (segment, limited)
    assert run(documents, reader="doc_to_visual: !function utils.segment")[0] == [segment]
    assert run(documents, reader="doc_to_messages: !function utils.segment_messages")[0] == [segment]
    assert run(documents, f"{CONTRASTIVE},max_frames=1")[0] == [limited]


@pytest.mark.parametrize("argument", ["enable_thinking=False", 'chat_template_kwargs={"enable_thinking":false}'])
def test_template_variables_reach_template(tiny, documents, run, tmp_path, argument):
    processors = copy.copy(tiny.processor), copy.copy(tiny.processor)
    processors[0].chat_template += "{% if enable_thinking is false %}No thinking.{% endif %}"
    processors[1].chat_template += "No thinking."
    checkpoint = Tiny(tiny.family, tiny.model, processors[0]).save(tmp_path / "reasoning")
    expected = generate_expected_reply(Tiny(tiny.family, tiny.model, processors[1]), build_conversation(documents[0]))
    assert expected != generate_expected_reply(tiny, build_conversation(documents[0]))
    assert run(documents[:1], f"{CONTRASTIVE},pretrained={checkpoint},{argument}")[0] == [expected]


def test_task_stop_strings_and_temperature_are_applied(tiny, documents, run):
    full = generate_expected_reply(tiny, build_conversation(documents[0]))
    stop = full[len(full) // 2 :]
    assert run(documents[:1], generation_kwargs={"until": [stop]})[0] == [full[: full.index(stop)].strip()]
    assert run(documents[:1], generation_kwargs={"temperature": 5})[0] != [full]
    assert run(documents[:1], generation_kwargs={"temperature": 5, "top_k": 1})[0] == [full]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"arguments": "mode=louder"}, "Unknown mode"),
        ({"arguments": "mode=plain,alpah=1"}, "no option 'alpah'"),
        ({"arguments": "mode=plain,fps=0"}, "fps must be"),
        ({"batch_size": "auto"}, "an integer"),
        ({"generation_kwargs": {"num_beams": 4}}, "num_beams=1"),
    ],
)
def test_unsupported_option_is_refused(documents, run, options, cause):
    with pytest.raises(OmnisteerError, match=cause):
        run(documents, **options)


def test_failed_sample_is_logged_and_gets_empty_reply(tiny, documents, run, caplog):
    first, _, last = (generate_expected_reply(tiny, build_conversation(document)) for document in documents)
    documents[1]["files"][1] = "gone.wav"
    assert run(documents, batch_size=2)[0] == [first, "", last]
    assert "Document 1 of task local failed: OmnisteerError: gone.wav does not exist" in caplog.text


def test_run_stops_if_every_sample_fails(documents, run):
    for document in documents:
        document["files"][1] = "gone.wav"
    with pytest.raises(OmnisteerError, match="All 3 samples failed.*gone.wav does not exist"):
        run(documents)


def test_conflict_notice_equals_that_of_generate(tiny, documents, run):
    (reply,), _ = run(documents[:1], "mode=plain,report_conflicts=True,conflict_threshold=0")
    steered = omnisteer.wrap(tiny.model, "plain", processor=tiny.processor, report_conflicts=True, conflict_threshold=0)
    inputs = omnisteer.prepare(tiny.processor, build_conversation(documents[0]))
    token_ids = steered.generate(**inputs, max_new_tokens=TOKEN_COUNT)[0, -TOKEN_COUNT:]
    assert reply == tiny.tokenizer.decode(token_ids, skip_special_tokens=True).strip()


def test_peft_adapter_reaches_load(documents, run, monkeypatch):
    def load(_name, *, peft_adapter, **_):
        raise OmnisteerError(f"{peft_adapter=}")

    monkeypatch.setattr("omnisteer.integrations.lmms_eval.model.load", load)
    with pytest.raises(OmnisteerError, match="peft_adapter='vision-lora'"):
        run(documents, "peft_adapter=vision-lora")
