import pytest
import torch
from transformers import AutoModelForMultimodalLM, AutoProcessor

from omnisteer.errors import OmnisteerError
from omnisteer.models.pocket.modeling import PocketConfig, PocketForConditionalGeneration
from omnisteer.models.pocket.processing import PocketProcessor
from tests.pocket.prompts import encode, make_audio_part, make_image_part, make_user_turn

ROWS = [
    [make_user_turn(make_audio_part("dog"), make_image_part("cat"), make_audio_part("cow"), "Which?")],
    [make_user_turn("No media in this row.")],
    [
        make_user_turn(
            make_image_part("pig"), "and", make_image_part("frog", "image"), make_audio_part("piano", "audio")
        )
    ],
]


@pytest.fixture(scope="module")
def tiny(pocket):
    """Random weights, which unlike trained ones react to every input."""
    torch.manual_seed(0)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = PocketConfig(
        text_config={"model_type": "llama", "vocab_size": 49280, "initializer_range": 0.5, **small},
        vision_config={"image_size": 384, "vision_use_head": False, **small},
        audio_config={"d_model": 12, "encoder_layers": 4, "encoder_ffn_dim": 8, "max_source_positions": 250},
    )
    model = PocketForConditionalGeneration(config).eval()
    for parameter in model.model.audio_projector.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    model.generation_config = pocket[0].generation_config
    return model, pocket[1]


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"num_beams": 2, "use_cache": False}])
def test_each_row_of_a_mixed_batch_equals_that_row_alone(tiny, options):
    model, processor = tiny

    def compute_logits(rows):
        inputs = encode(processor, rows)
        out = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True, **options)
        return torch.stack(out.logits, dim=1)

    torch.testing.assert_close(
        compute_logits(ROWS), torch.cat([compute_logits([row]) for row in ROWS]), atol=1e-3, rtol=0
    )


def test_features_replace_their_placeholders(tiny):
    model, processor = tiny
    inputs = encode(processor, ROWS[:1])
    ids = inputs["input_ids"]
    with torch.no_grad():
        embeds = model.get_input_embeddings()(ids)
        embeds[ids == model.config.image_token_id] = model.get_image_features(inputs["pixel_values"]).pooler_output[0]
        embeds[ids == model.config.audio_token_id] = model.get_audio_features(inputs["input_features"]).pooler_output
        expected = model.get_output_embeddings()(model.get_decoder()(inputs_embeds=embeds).last_hidden_state)
        out = model(**inputs, labels=ids)
        torch.testing.assert_close(out.logits, expected)
        torch.testing.assert_close(out.loss, torch.nn.functional.cross_entropy(expected[0, :-1], ids[0, 1:]))
        torch.testing.assert_close(model(**inputs, logits_to_keep=2).logits, expected[:, -2:])


def test_features_without_placeholders_are_refused(tiny):
    model, processor = tiny
    inputs = encode(processor, ROWS[:1])
    with pytest.raises(OmnisteerError, match="0 audio tokens for 2"):
        model(input_ids=inputs["input_ids"][:, :3], input_features=inputs["input_features"])


def test_save_pretrained_round_trips_through_the_auto_classes(tiny, tmp_path):
    model, processor = tiny
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    loaded, loaded_processor = (
        AutoModelForMultimodalLM.from_pretrained(tmp_path),
        AutoProcessor.from_pretrained(tmp_path),
    )
    assert isinstance(loaded_processor, PocketProcessor)
    with torch.no_grad():
        torch.testing.assert_close(
            loaded(**encode(loaded_processor, ROWS)).logits, model(**encode(processor, ROWS)).logits
        )
