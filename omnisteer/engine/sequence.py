"""The state of one request: a sequence for each branch, all extended by the same tokens."""

from dataclasses import dataclass, field, replace

import torch

from omnisteer.engine.prompts import Prompts
from omnisteer.engine.request import Request
from omnisteer.methods import Branch, Evidence, Method, Query, QueryResult, RequestContext

SequenceKey = tuple[Prompts, int, Branch]  # A batch of prompts, a row of it, and a branch of that row.
_UNHOOKED_TAG = "omnisteer.unhooked"


@dataclass(eq=False)
class SequenceGroup:
    """`slots` maps each branch that `method` reads to its slot in the scheduler's batch. The full prompt is first."""

    request: Request
    method: Method
    present: Evidence
    focus: Evidence
    query_results: dict[Query, QueryResult] = field(default_factory=dict)
    slots: dict[Branch, int] = field(default_factory=dict)
    prefilled_keys: frozenset[SequenceKey] = frozenset()  # Including those that `specialize` has dropped.
    token_roles: dict[Branch, torch.Tensor] = field(default_factory=dict)  # Of each branch's prompt, filled on use.
    _hook_id: object = field(default_factory=object)  # In the keys of hooked sequences, so that none is shared.

    @classmethod
    def from_request(cls, request: Request) -> SequenceGroup:
        method, present = request.method, request.prompts.present[request.row]
        present = present if request.branch is None else present & request.branch.keep
        focus = request.focus
        if focus is None and method.reads_question and method.applies(present):
            focus = method.focus(request.prompts.questions[request.row], present)
        return cls(request, method, present, present & (focus or present) or present)

    @property
    def is_steered(self) -> bool:
        return self.method.applies(self.present)

    @property
    def has_hooks(self) -> bool:
        """Whether `method` acts inside the decoder on this group's sequences."""
        return self.method.edits_layers and self.is_steered

    @property
    def method_branches(self) -> tuple[Branch, ...]:
        """The branches that `method` reads. Only these count towards its cost."""
        side_branches = self.method.branches(self.present) if self.is_steered else ()
        return tuple(dict.fromkeys([Branch(self.present), *side_branches]))

    @property
    def branches(self) -> tuple[Branch, ...]:
        return tuple(dict.fromkeys([*self.method_branches, self.plain_branch]))

    @property
    def plain_branch(self) -> Branch:
        """The branch that gives the plain logits to a request with `output_steering`."""
        return Branch(self.present, tag=_UNHOOKED_TAG if self.has_hooks and self.request.output_steering else None)

    @property
    def queries(self) -> tuple[Query, ...]:
        return self.method.queries(self.present) if self.is_steered else ()

    @property
    def word_log_probs(self) -> dict[Query, torch.Tensor]:
        return {query: result.word_log_probs for query, result in self.query_results.items()}

    def get_key(self, branch: Branch) -> SequenceKey:
        """The sequence that holds `branch`, with the request's own media transforms and added line."""
        base = self.request.branch or branch
        resolved = Branch(
            branch.keep & self.present,
            branch.pixel_transform or base.pixel_transform,
            branch.ask or base.ask,
            branch.mute_audio or base.mute_audio,
            (self._hook_id, branch.tag) if self.has_hooks else None,
        )
        return self.request.prompts, self.request.row, resolved

    def count_prefill_tokens(self) -> int:
        """The tokens of every branch's prompt, and of every query with its answer, as if none were shared."""
        keys = self.prefilled_keys | {self.get_key(query.branch) for query in self.query_results}
        answer_tokens = sum(len(result.token_ids) - 1 for result in self.query_results.values())
        return answer_tokens + sum(len(prompts.get_token_ids(branch)[row]) for prompts, row, branch in keys)

    def specialize(self) -> bool:
        """Let the method choose its replacement for this request, and return whether it chose another."""
        method = self.method
        self.prefilled_keys |= set(map(self.get_key, self.method_branches))
        if self.is_steered:
            can_ask = "inputs_embeds" not in self.request.prompts.full
            self.method = method.specialize(RequestContext(self.present, self.focus, self.query_results, can_ask))
        if self.method is not method:
            self._hook_id = object()
        return self.method is not method

    def fork(self) -> SequenceGroup:
        """A copy that can be extended by other tokens."""
        return replace(self)
