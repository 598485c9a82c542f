"""Assigns each token of a prompt its role: a modality, the question, the template or the reply."""

from dataclasses import replace
from itertools import accumulate, groupby

import torch

from omnisteer.engine.alignment import align_tokens
from omnisteer.engine.prompts import EmbeddedPrompts, Prompts
from omnisteer.methods import Branch
from omnisteer.methods.layers import get_role_index
from omnisteer.models.adapters import Adapter
from omnisteer.utils.sequences import count_common_prefix


def assign_roles(adapter: Adapter, prompts: Prompts, row: int, branch: Branch) -> torch.Tensor:
    """Indices into `TOKEN_ROLES` for the unpadded tokens of one `row` of `branch`, [tokens]."""
    branch = Branch(branch.keep, ask=branch.ask)  # The other fields leave the tokens unchanged.
    token_ids = prompts.get_token_ids(branch)[row]

    def get_ids_without(*modalities: str) -> list[int]:
        return prompts.get_token_ids(replace(branch, keep=branch.keep.difference(modalities)))[row]

    if isinstance(prompts, EmbeddedPrompts):  # Its "token ids" are positions.
        role_of = {index: name for name in branch.keep for index in set(token_ids).difference(get_ids_without(name))}
        roles, prompt_length = [role_of.get(index, "question") for index in token_ids], len(token_ids)
    else:
        bare_ids = get_ids_without(*branch.keep)
        roles = _assign_text_roles(adapter, token_ids, get_ids_without("text"), bare_ids)
        roles = [adapter.placeholders.get(token, role) for token, role in zip(token_ids, roles, strict=True)]
        # Audio that is no evidence is a spoken question. Of several clips with its length, it is taken to be the last.
        spoken_lengths = [len(run) for run in _find_audio_runs(adapter, bare_ids)]
        for run in _find_audio_runs(adapter, token_ids)[::-1]:
            if spoken_lengths[-1:] == [len(run)]:
                roles[run.start : run.stop] = ["question"] * spoken_lengths.pop()
        # The inputs of `forward` may end in a reply. Without a generation prompt, the match is an earlier turn's.
        prompt_length = count_common_prefix(token_ids, adapter.prompt_editor.append_question(token_ids, ""))
        if set(roles[prompt_length:]) - {"template"}:
            prompt_length = len(roles)
    roles[prompt_length - 1 :] = ["prompt_end"] + ["reply"] * (len(roles) - prompt_length)
    return torch.tensor([get_role_index(role) for role in roles])


def prune_roles(
    roles: torch.Tensor, token_ids: list[int], embeds: torch.Tensor, embedding: torch.nn.Module
) -> torch.Tensor:
    """The `roles` of the positions of `embeds`, [positions, hidden], from which the model has pruned media tokens.

    Text tokens are never pruned, and are recognized by their `embedding`. A run of media tokens has one modality.
    """
    is_media = (roles == get_role_index("vision")) | (roles == get_role_index("audio"))
    text_indices = (~is_media).nonzero().flatten()
    text_embeds = embedding(torch.tensor(token_ids)[text_indices].to(embeds.device))
    is_text = torch.isin(embeds.detach().cpu().double().sum(-1), text_embeds.detach().cpu().double().sum(-1))
    previous_text = torch.cat([torch.tensor([-1]), text_indices])[is_text.cumsum(0)]
    return roles[previous_text + ~is_text]


def _find_audio_runs(adapter: Adapter, token_ids: list[int]) -> list[range]:
    groups = groupby(range(len(token_ids)), lambda index: adapter.placeholders.get(token_ids[index]) == "audio")
    runs = [list(indices) for is_audio, indices in groups if is_audio]
    return [range(run[0], run[-1] + 1) for run in runs]


def _assign_text_roles(
    adapter: Adapter, token_ids: list[int], textless_ids: list[int], bare_ids: list[int]
) -> list[str]:
    """Compares characters, not tokens: removing a part changes the tokens beside it."""
    editor = adapter.prompt_editor
    token_texts, textless, bare = map(editor.decode_tokens, (token_ids, textless_ids, bare_ids))
    characters = [list(map(ord, "".join(one))) for one in (token_texts, textless, bare)]
    to_textless, to_bare = align_tokens(*characters[:2]), align_tokens(*characters[1:])
    question = editor.find_question("".join(bare))
    roles = []
    for token_text, start in zip(token_texts, accumulate(map(len, token_texts), initial=0), strict=False):
        # A token has the role of its last character that is not whitespace.
        index = to_textless[min(start + max(len(token_text.rstrip()) - 1, 0), len(to_textless) - 1)]
        roles.append("text" if index < 0 else "question" if to_bare[index] in question else "template")
    return roles
