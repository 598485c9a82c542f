"""Makes `generate()` stop at the end of the assistant's turn."""

from typing import Any

from jinja2 import TemplateError

_REPLY = "Placeholder reply"


def set_stop_tokens(model: Any, processor: Any) -> None:
    """Fill in `eos_token_id` and `pad_token_id` where the checkpoint's generation config omits them.

    The template's end-of-turn token is added only if none of the tokens that close a turn already stops generation.
    """
    generation_config = getattr(model, "generation_config", None)
    tokenizer = getattr(processor, "tokenizer", None)
    if generation_config is None or tokenizer is None:
        return
    configured = generation_config.eos_token_id
    if configured is None:
        configured = getattr(model.config, "eos_token_id", None)
    eos_ids = [configured] if isinstance(configured, int) else list(configured or ())
    closing_ids = _find_closing_tokens(processor)
    if closing_ids and set(closing_ids).isdisjoint(eos_ids):
        configured = [*eos_ids, closing_ids[0]] if eos_ids else closing_ids[0]
    generation_config.eos_token_id = tokenizer.eos_token_id if configured is None else configured
    if generation_config.pad_token_id is None:
        generation_config.pad_token_id = tokenizer.pad_token_id


def _find_closing_tokens(processor: Any) -> list[int]:
    """The special tokens that the chat template writes after the assistant's text."""
    tokenizer, template = processor.tokenizer, getattr(processor, "chat_template", None)
    turns = {"user": "Question", "assistant": _REPLY}
    conversation = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns.items()]
    try:
        rendered = tokenizer.apply_chat_template(
            conversation,
            chat_template=template.get("default") if isinstance(template, dict) else template,
            tokenize=False,
        )
    except TemplateError, TypeError, ValueError:  # No template, or one that takes no content parts.
        return []
    special_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    suffix_ids = tokenizer.encode(rendered.partition(_REPLY)[2], add_special_tokens=False)
    return [index for index in suffix_ids if index in special_ids]
