from omnisteer.bench.prompts import build_conversation
from omnisteer.bench.samples import Part, Sample


def test_evidence_comes_in_order_and_the_question_last():
    parts = (Part("text", "A {cow}."), Part("video", "v.mp4", True), Part("image", "i.png"), Part("audio", "a.wav"))
    sample = Sample("1", "both", parts, "Which?", "g", options=("dog", "cat"), answer=1, tags={"hint": ("cat",)})
    content = [
        {"type": "text", "text": "A {cow}.", "evidence": True},
        {"type": "video", "video": "v.mp4", "soundtrack": True},
        {"type": "image", "image": "i.png"},
        {"type": "audio", "audio": "a.wav"},
        {"type": "text", "text": "Question: Which?\nChoices:\nA. dog\nB. cat\nAnswer with the letter."},
    ]
    assert build_conversation(sample) == [{"role": "user", "content": content}]


def test_an_open_question_is_asked_as_it_stands():
    (turn,) = build_conversation(Sample("1", "conflict", (Part("video", "v.mp4"),), "Which?", "g"))
    assert turn["content"] == [{"type": "video", "video": "v.mp4"}, {"type": "text", "text": "Which?"}]
