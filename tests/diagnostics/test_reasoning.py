import pytest

from omnisteer.diagnostics.judges.reasoning import strip_reasoning


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>cat</think>\ndog<|im_end|>", "dog"),
        ("cat</think>dog", "dog"),
        ("dog<THINK>cat", "dog"),
        ("<think>cat", ""),
        ("<think>a</think>big <think>b</think>dog", "big dog"),
        ("<|channel>thought\ncat<channel|>dog<turn|>", "dog"),
        ("<|channel|>analysis<|message|>cat<|end|><|start|>assistant<|channel|>final<|message|>dog", "dog"),
        ("<|channel>thought\n<channel|>dog<turn|>", "dog"),
        ("<|channel>thought\ncat", ""),
        ("<|content_text|>dog<|end_message|><|content_model_end_sampling|>", "dog"),
        ("<|content_thinking|>cat<|end_message|><|message_model|><|content_text|>dog<|end_message|>", "dog"),
        ("<|message_model|><|content_thinking|>cat", ""),
        (" to=user<|message|>dog<|eot|>", "dog"),
        (" to=self<|message|>cat<|eom|><|start|>assistant to=user<|message|>dog<|eot|>", "dog"),
        ("<|start|>assistant to=self<|message|>cat", ""),
        (" to=userdog", "dog"),
        (" to=selfcat.assistant to=userdog", "dog"),
        ("Set to=self in the call.", "Set to=self in the call."),
        ("◁think▷cat◁/think▷dog", "dog"),
        ("<think><answer>A</answer>?</think><answer>B</answer>", "<answer>B</answer>"),
        ("<think>cat<answer>B</answer>", "<answer>B</answer>"),
        ("I think 1 < 2 <script>", "I think 1 < 2 <script>"),
    ],
)
def test_strip_reasoning_returns_only_the_answer(reply, expected):
    assert strip_reasoning(reply) == expected
