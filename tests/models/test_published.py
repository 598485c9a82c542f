"""The documented calls, on tiny checkpoints with the traits of the published ones."""

import pytest
from click.testing import CliRunner

import omnisteer
from omnisteer.cli import main
from tests.tiny import QUESTION, make_user_turn
from tests.tiny.published import PUBLISHED, save_published


@pytest.mark.parametrize("family", PUBLISHED)
def test_check_command_passes(family, tmp_path):
    arguments = ["check", str(save_published(family, tmp_path)), "--system-prompt", "Be brief."]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0 and "without video" in result.stdout, result.output


@pytest.mark.parametrize("enable_thinking", [False, True])
def test_load_options_give_tokens_of_chat_template(enable_thinking, tmp_path):
    _, processor = omnisteer.load(
        save_published("gemma4", tmp_path), system_prompt="Be brief.", enable_thinking=enable_thinking
    )
    actual = processor.decode(omnisteer.prepare(processor, make_user_turn(QUESTION))["input_ids"][0])
    conversation = [{"role": "system", "content": "Be brief."}, *make_user_turn(QUESTION)]
    assert actual == processor.apply_chat_template(
        conversation, add_generation_prompt=True, enable_thinking=enable_thinking
    )
    assert actual.count("Be brief.") == 1 and ("Think." in actual) == enable_thinking
