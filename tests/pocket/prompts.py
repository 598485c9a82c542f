from omnisteer.models.pocket.storage import SHIPPED

BENCH = SHIPPED.parent / "bench"
ANIMAL = "Which animal is it? Answer with one word."


def make_image_part(label, form="card"):
    return {"type": "image", "image": str(min(BENCH.glob(f"*/{label}/{form}/*")))}


def make_audio_part(label, form="speech"):
    return {"type": "audio", "audio": str(min(BENCH.glob(f"*/{label}/{form}/*")))}


def make_user_turn(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def encode(processor, conversations, **options):
    return processor.apply_chat_template(
        conversations,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True, **options},
    )


def generate_replies(model, processor, conversations, max_new_tokens=4, **options):
    inputs = encode(processor, conversations)
    tokens = model.generate(**inputs, max_new_tokens=max_new_tokens, **options)[:, inputs["input_ids"].shape[1] :]
    return [reply.strip() for reply in processor.batch_decode(tokens, skip_special_tokens=True)]
