from omnisteer.diagnostics.verdicts import Verdict


def test_verdict_maps_to_and_from_modalities():
    assert len(Verdict) == 8
    assert Verdict.BIAS_IMAGE == "BIAS_IMAGE"
    assert Verdict.BIAS_AUDIO_TEXT.followed == {"audio", "text"}
    assert Verdict.NO_BIAS.followed == Verdict.HALLUCINATION.followed == set()
    assert Verdict.following(["text", "image"]) == "BIAS_IMAGE_TEXT"
