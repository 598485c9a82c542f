"""Conflict-aware decoding (arXiv 2609.04247): MAD, with less weight on the joint branch under conflict."""

import math
from dataclasses import dataclass

import torch

from omnisteer.methods.base import Branch, Method, Query, QueryResult, RequestContext, Step
from omnisteer.methods.mad import MAD
from omnisteer.modalities import Evidence

_MIN_CONFLICT = 0.05


@dataclass(frozen=True, kw_only=True)
class CAD(MAD):
    """Moves `lambda_ * C * B * c_av` of MAD's joint coefficient to the audio and video ones, once for each reply.

    C measures how far the first token's distributions differ, and B how unreliable the joint branch's answer is.

    Choices that the paper leaves open:
        - `lambda_` is 1, at which the joint coefficient can reach 0 but not change sign.
        - The relevance gate in C is g = 2 min(R_a, R_v) / (R_a + R_v).
        - The valid answers are not known, so they are the likeliest first tokens, pooled over letter case and spaces.
          Replies that open with the same word in every branch therefore have B = 0, which is MAD.
        - A prompt without both audio and vision is decoded by MAD.
    """

    name = "cad"
    tuning_grid = {"gamma": (2.5, 1.0, 0.5), "lambda_": (1.0, 0.5, 2.0)}

    lambda_: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("lambda_", 0)

    def queries(self, present: Evidence) -> tuple[Query, ...]:
        branches = (Branch(present - {"vision"}), Branch(present - {"audio"}), Branch(present))
        return (*super().queries(present), *(map(Query, branches) if present >= {"vision", "audio"} else ()))

    def specialize(self, context: RequestContext) -> Method:
        modality_result, *answers = (context.results[query] for query in self.queries(context.present))
        audio, video, both = modality_result.word_log_probs.softmax(-1).tolist()
        transfer = 0.0
        if answers and (conflict := _measure_conflict(audio + both, video + both, *answers)) > _MIN_CONFLICT:
            unreliability = _measure_unreliability(audio + both, video + both, *answers)
            transfer = self.lambda_ * conflict * unreliability * (2 + 2 * self.gamma * both)
        audio_weight, video_weight = (max(0.0, 1 - self.gamma * (both - weight)) for weight in (audio, video))
        audio_share = audio_weight / (audio_weight + video_weight) if audio_weight + video_weight else 0.5
        return _ShiftedMAD(gamma=self.gamma, transfer=transfer, audio_share=audio_share)


@dataclass(frozen=True, kw_only=True)
class _ShiftedMAD(MAD):
    """Decodes one request, with `transfer` moved from the joint coefficient, and `audio_share` of it given to audio."""

    name = "cad"

    transfer: float
    audio_share: float

    def combine(self, step: Step) -> torch.Tensor:
        unimodal = self.audio_share * step.without("vision") + (1 - self.audio_share) * step.without("audio")
        return super().combine(step) + self.transfer * (unimodal - step.full)


def _measure_conflict(
    audio_relevance: float, video_relevance: float, audio: QueryResult, video: QueryResult, joint: QueryResult
) -> float:
    """The paper's C, from 0 to 1."""
    p_audio, p_video, p_joint = (result.log_probs.exp() for result in (audio, video, joint))
    total = audio_relevance + video_relevance
    p_mixture = p_audio.lerp(p_video, video_relevance / total)
    gate = 2 * min(audio_relevance, video_relevance) / total
    return gate * (_compute_js_divergence(p_audio, p_video) + _compute_js_divergence(p_joint, p_mixture)) / 2


def _measure_unreliability(
    audio_relevance: float, video_relevance: float, audio: QueryResult, video: QueryResult, joint: QueryResult
) -> float:
    """The paper's B, from 0 to 1."""
    audio_word, video_word, joint_word = (next(iter(result.top_words)) for result in (audio, video, joint))
    q_audio, q_video = audio_relevance * _compute_top_margin(audio), video_relevance * _compute_top_margin(video)
    if audio_word == video_word:
        return 0.0 if joint_word == audio_word else min(q_audio, q_video)
    if joint_word in (audio_word, video_word):
        return max(0.0, q_video - q_audio if joint_word == audio_word else q_audio - q_video)
    return max(q_audio, q_video)


def _compute_top_margin(result: QueryResult) -> float:
    first, second, *_ = *result.top_words.values(), 0.0
    return first - second


def _compute_js_divergence(p: torch.Tensor, q: torch.Tensor) -> float:
    """The Jensen-Shannon divergence of two probability vectors, in bits."""
    entr = torch.special.entr
    return float((entr((p + q) / 2) - (entr(p) + entr(q)) / 2).sum()) / math.log(2)
