import csv
from collections import Counter

import numpy as np
import openpyxl
import pytest
from sklearn.metrics import cohen_kappa_score

from omnisteer.diagnostics.agreement import Judged, draw_sample, measure_agreement, read_sheet, write_sheet
from omnisteer.diagnostics.verdicts import Case, Verdict
from omnisteer.errors import OmnisteerError

IMAGE, AUDIO, NONE = Verdict.BIAS_IMAGE, Verdict.BIAS_AUDIO, Verdict.NO_BIAS


def make_judged(verdicts, reply="A dog."):
    case = Case(reply, "Which?", {"image": "dog", "audio": "cat", "text": "cow"})
    return [Judged(f"msa/{index}", case, verdict, verdict) for index, verdict in enumerate(verdicts)]


def write_and_read_sheet(path, judged):
    write_sheet(path, judged)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def fill_sheet(path, rows, verdicts):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        body = [[*row[:-1], verdict] for row, verdict in zip(rows[1:], verdicts, strict=True)]
        csv.writer(file, delimiter=";").writerows([["My labels"], [name.upper() for name in rows[0]], [], *body[::-1]])


def test_sample_is_even_seeded_and_independent_of_order():
    judged = make_judged([IMAGE] * 90 + [AUDIO] * 20 + [NONE] * 2)
    sample = draw_sample(judged, 22)
    assert Counter(item.verdict for item in sample) == {IMAGE: 10, AUDIO: 10, NONE: 2}
    assert sample == draw_sample(judged[::-1], 22) != draw_sample(judged, 22, seed=1)
    assert len(draw_sample(judged, 500)) == 112


def test_write_sheet_hides_verdicts_escapes_formulas_and_never_overwrites(tmp_path):
    path = tmp_path / "sheet.csv"
    assert write_and_read_sheet(path, make_judged([IMAGE], "=1+1\x1b[2J"))[1][-2:] == ["'=1+1\\x1b[2J", ""]
    assert "BIAS" not in path.read_text() and "msa" not in path.read_text()
    with pytest.raises(OmnisteerError, match="exists"):
        write_sheet(path, make_judged([IMAGE]))


def test_read_sheet_accepts_spreadsheet_output(tmp_path):
    path, judged = tmp_path / "sheet.csv", make_judged([IMAGE] * 4, 'Two; "lines"\nhere, ' + "long " * 40_000)
    fill_sheet(path, write_and_read_sheet(path, judged), [" bias image", "Audio + image", "", "no-bias"])
    assert read_sheet(path, judged) == {"msa/0": IMAGE, "msa/1": Verdict.BIAS_IMAGE_AUDIO, "msa/3": NONE}
    with pytest.raises(OmnisteerError, match="not in this run"):
        read_sheet(path, make_judged([IMAGE] * 4, "Another reply."))


@pytest.mark.parametrize(("verdict", "message"), [("imgae", "line 4.*not a verdict"), ("", "no verdicts yet")])
def test_invalid_sheet_error_names_the_cause(tmp_path, verdict, message):
    path, judged = tmp_path / "sheet.csv", make_judged([IMAGE])
    fill_sheet(path, write_and_read_sheet(path, judged), [verdict])
    with pytest.raises(OmnisteerError, match=message):
        read_sheet(path, judged)


def test_metrics_match_hand_computed_values():
    judged = make_judged([IMAGE] * 90 + [AUDIO] * 10)
    annotations = [IMAGE] * 10 + [AUDIO] * 5 + [NONE] * 5
    labelled = judged[80:]
    result = measure_agreement(judged, {item.id: verdict for item, verdict in zip(labelled, annotations, strict=True)})
    assert result.agreement.value == 0.75
    assert result.run_agreement.value == pytest.approx(0.9 * 1 + 0.1 * 0.5)
    assert result.kappa.value == pytest.approx(cohen_kappa_score([item.verdict for item in labelled], annotations))
    assert result.confusion[AUDIO, NONE] == 5


def test_kappa_interval_is_non_empty_at_perfect_agreement():
    judged = make_judged([IMAGE, AUDIO] * 5)
    result = measure_agreement(judged, {item.id: item.verdict for item in judged})
    assert result.kappa.low < 0.8 and result.kappa.value == result.kappa.high == 1
    one_stratum = measure_agreement(judged, {"msa/0": IMAGE})
    assert one_stratum.kappa is None and one_stratum.run_agreement is None


def test_intervals_have_nominal_coverage():
    """A person who copies the judge 80% of the time, and else draws afresh, has a kappa of 0.8."""
    generator, verdicts, proportions = np.random.default_rng(0), [IMAGE, AUDIO, NONE], np.array([0.6, 0.3, 0.1])
    covered = []
    for _ in range(300):
        judge, fresh = generator.choice(3, (2, 100), p=proportions)
        annotations = np.where(generator.random(100) < 0.8, judge, fresh)
        result = measure_agreement(
            make_judged(verdicts[index] for index in judge),
            {f"msa/{row}": verdicts[index] for row, index in enumerate(annotations)},
        )
        truths = ((result.kappa, 0.8), (result.agreement, 0.8 + 0.2 * (proportions**2).sum()))
        covered.append([estimate.low <= truth <= estimate.high for estimate, truth in truths])
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.035)


def test_labels_are_read_from_an_excel_workbook(tmp_path):
    judged = make_judged([IMAGE])
    header, row = write_and_read_sheet(tmp_path / "sheet.csv", judged)
    workbook = openpyxl.Workbook()
    for cells in (["My labels"], [], header, [*row[:-1], "audio"]):
        workbook.active.append(cells)
    workbook.create_sheet("Notes").append(["Labelled on Monday"])
    workbook.save(tmp_path / "sheet.xlsx")
    assert read_sheet(tmp_path / "sheet.xlsx", judged) == {"msa/0": AUDIO}
