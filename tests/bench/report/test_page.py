"""The report, opened in a real browser."""

import json
import shutil
from dataclasses import replace

import pytest
from click.testing import CliRunner

from omnisteer.bench.report import write_report
from omnisteer.bench.results import Record
from omnisteer.bench.samples import Part
from omnisteer.cli import main
from tests.bench.report import runs

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def open_page(chromium):
    """Opens a file, and fails the test if the page logs an error or asks for anything else."""
    problems, pages = [], []

    def open_file(path, **options):
        page = chromium.new_page(offline=True, **options)
        page.on("pageerror", problems.append)
        page.on("console", problems.append)
        page.on("request", lambda sent: sent.url.startswith(("data:", path.as_uri())) or problems.append(sent.url))
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_file
    for page in pages:
        page.close()
    assert not problems


@pytest.fixture(scope="module")
def scored():
    return runs.build_records(orders=["image-audio-text", "text-audio-image"], size=0.5)


@pytest.fixture(scope="module")
def report(tmp_path_factory, scored):
    directory = runs.write_run(tmp_path_factory.mktemp("report") / "first", scored, size=0.5)
    (directory / "probes.json").write_text(json.dumps(runs.build_probes()))
    return write_report(directory, directory / "report.html")


def test_the_conclusion_comes_first_and_the_command_last(open_page, report):
    page = open_page(report)
    assert page.locator("nav a").all_inner_texts() == ["Conclusion", "Bias", "Accuracy", "Probes", "Samples", "Repeat"]
    opening = page.locator("section").first.inner_text()
    assert "leans on the image" in opening and "test bed" in opening and "seed 7" in opening
    assert page.inner_text("#repeat pre").startswith(
        "omnisteer bench --model pocket --data bundled --size 0.5 --seed 7"
    )


@pytest.mark.parametrize(
    ("tag", "value"), [("order", "text-audio-image"), ("condition", "perceptual image, propositional audio")]
)
def test_a_verdict_bar_is_as_long_as_its_share(open_page, report, scored, tag, value):
    verdicts = [
        r.answers["plain"].verdict for r in scored if r.sample.task == "conflict" and value in r.sample.tags[tag]
    ]
    bar = open_page(report).locator(".bars", has_text=value).locator(".bar").first
    drawn = bar.locator(".BIAS_IMAGE").bounding_box()["width"] / bar.bounding_box()["width"]
    assert drawn == pytest.approx(verdicts.count("BIAS_IMAGE") / len(verdicts), abs=0.01)


def test_the_charts_hold_every_mode_sample_and_layer(open_page, report, scored):
    page = open_page(report)
    assert (page.locator(".point").count(), page.locator(".point.hollow").count()) == (4 * 3, 3)
    bins = page.locator(".lad rect title").all_text_contents()
    assert sum(int(text.split()[0]) for text in bins) == 4 * 3 * sum(r.sample.task == "both" for r in scored)
    points = page.locator(".probe.BIAS_IMAGE .curve:not(.control)").get_attribute("points").split()
    heights = [float(point.split(",")[1]) for point in points]
    assert len(heights) == 6 and heights == sorted(heights, reverse=True)
    assert "too few of one class" in page.inner_text(".probe.BIAS_TEXT")


def test_the_filters_find_what_the_records_hold(open_page, report, scored):
    page = open_page(report)

    def get_match_count():
        return int(page.inner_text("#count").split()[-1])

    page.click("#next")
    assert page.inner_text("#count") == f"11–20 of {len(scored)}"
    page.get_by_label("mode", exact=True).select_option("contrastive")
    page.get_by_label("result", exact=True).select_option("BIAS_AUDIO")
    audio_records = [record for record in scored if record.answers["contrastive"].verdict == "BIAS_AUDIO"]
    assert get_match_count() == len(audio_records)
    page.check("[name=differ]")
    differing = [record for record in audio_records if record.answers["plain"].verdict != "BIAS_AUDIO"]
    assert get_match_count() == len(differing) < len(audio_records)
    page.fill("[name=search]", differing[0].sample.id.upper())
    replies = page.locator(".reply")
    assert replies.all_inner_texts() == [answer.reply for answer in differing[0].answers.values()]
    assert len({reply.bounding_box()["y"] for reply in replies.all()}) == 1
    page.fill("[name=search]", "no such words")
    assert page.inner_text("#count") == "No sample matches."


def test_triage_filters_sort_and_survive_a_reload(open_page, report, scored):
    page = open_page(report)

    def list_ids():
        return page.locator("#cards .title span").all_inner_texts()

    page.get_by_label("mode", exact=True).select_option("contrastive")
    for change, flags in (("broken", (True, False)), ("fixed", (False, True))):
        page.get_by_label("change", exact=True).select_option(change)
        expected = [r for r in scored if (r.answers["plain"].correct, r.answers["contrastive"].correct) == flags]
        assert expected and set(list_ids()) == {record.sample.id for record in expected}
    page.get_by_label("change", exact=True).select_option("")
    page.get_by_label("sort", exact=True).select_option("LAD no audio, descending")
    page.click("#next")
    lads = {r.sample.id: lad for r in scored if (lad := r.answers["contrastive"].lad.get("no_audio")) is not None}
    ranking = sorted(lads, key=lads.get, reverse=True)
    assert list_ids()[: len(ranking) - 10] == ranking[10:]
    page.locator("#cards .title button").first.click()
    page.reload()
    assert page.inner_text("dialog[open] .title span") == ranking[10] == list_ids()[0]
    assert "Not recorded" in page.inner_text("dialog")
    page.click("dialog .title button")
    page.locator("dialog .card").wait_for(state="detached")
    assert "sample=" not in page.url and "mode=contrastive" in page.url and "page=2" in page.url


def test_sample_details_show_prompt_and_traces_as_text(open_page, scored, tmp_path):
    trace = {"applied": True, "modalities": ["audio", "vision"], "focus": ["audio"], "changed_token_count": 0}
    answers = scored[0].answers | {"msa": replace(scored[0].answers["msa"], steering=trace, reasoning=runs.HOSTILE)}
    directory = runs.write_run(tmp_path, [replace(scored[0], answers=answers, prompt=f"<bos>{runs.HOSTILE}")])
    page = open_page(write_report(directory, tmp_path / "report.html"), viewport={"width": 380, "height": 800})
    page.click("#cards .title button")
    assert page.inner_text("dialog .prompt") == f"<bos>{runs.VISIBLE}" and page.evaluate("window.ran") is None
    assert page.inner_text("dialog .reasoning") == runs.VISIBLE
    assert page.locator("dialog tbody tr > *").all_inner_texts() == ["msa", "yes", "audio, vision", "audio", "0"]
    assert page.evaluate("detail.scrollWidth <= detail.clientWidth")


def test_image_is_shown_and_audio_plays(open_page, report):
    card = open_page(report).locator(".card").first
    assert card.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 100
    card.locator(".play").click()
    advanced = """audio => new Promise((done, fail) => {
        audio.ontimeupdate = () => done(audio.duration);
        audio.ended ? done(audio.duration) : setTimeout(fail, 20000);
    })"""
    assert card.locator("audio").evaluate(advanced) > 0.3


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_follows_the_theme_and_fits_a_phone(open_page, report, scheme):
    page = open_page(report, color_scheme=scheme, viewport={"width": 380, "height": 800})

    def is_dark():
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]) < 128

    assert is_dark() == (scheme == "dark")
    page.click("#theme")
    assert is_dark() == (scheme == "light")
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_hostile_text_stays_text(open_page, scored, tmp_path):
    bad = runs.HOSTILE + "\ud800"

    def insert_text(record, index):
        sample = replace(
            record.sample,
            id=f"{bad}{index}",
            question=bad,
            parts=(Part("text", bad), Part("image", bad.removesuffix("\ud800"))),
            labels=dict.fromkeys(record.sample.labels, bad),
            options=(bad,) * len(record.sample.options),
            tags={"condition": (bad + "ab"[index % 2],), bad: (bad,)},
        )
        answers = {mode.replace("contrastive", bad): replace(a, reply=bad) for mode, a in record.answers.items()}
        return Record(sample, answers)

    injected = [insert_text(record, index) for index, record in enumerate(scored)]
    directory = runs.write_run(
        tmp_path, [*injected, Record(scored[0].sample, {}, bad)], absent={bad: bad}, model=bad, data=bad
    )
    path = write_report(directory, tmp_path / "report.html")
    page = open_page(path)
    assert page.evaluate("window.ran") is None
    assert (page.locator("script").count(), page.locator("img[onerror]").count()) == (2, 0)
    for index in (".reply", ".question", ".exhibit", ".evidence figcaption", ".bars figcaption", ".eyebrow", "title"):
        assert runs.VISIBLE in page.locator(index).first.text_content()
    assert "\x1b" not in path.read_text()


def test_several_runs_are_compared(open_page, report, scored, tmp_path):
    other = runs.build_records({"plain": (0, 1, 0)}, orders=["image-audio-text", "text-audio-image"], size=0.5)
    second, out = (
        runs.write_run(tmp_path / "second", other, size=0.5, data_fingerprint="xyz"),
        tmp_path / "new" / "both.html",
    )
    assert CliRunner().invoke(main, ["report", str(report.parent), str(second), "--out", str(out)]).exit_code == 0
    page = open_page(out)
    assert page.locator("#comparison tr", has_text="second: plain").first.locator("b").all_inner_texts()[:3] == [
        "0",
        "100",
        "0",
    ]
    assert "did not use the same samples" in page.inner_text("#comparison")
    with_cms = page.locator("#comparison table", has_text="CMS").inner_text()
    assert "first: plain" in with_cms and "second" not in with_cms  # It has no control of its own.
    assert page.inner_text("#count").endswith(f"of {len(scored)}")
    assert page.locator(".card").first.locator(".reply").count() == 5
    assert "leans on the image" in page.inner_text("article:visible h1")
    page.click(".tabs button:text('second')")
    assert "follows the audio most" in page.inner_text("article:visible h1")  # It is second in both orders.
    assert page.locator("article:visible .scatter").count() == 0


def test_another_models_probes_are_not_shown(scored, tmp_path):
    (runs.write_run(tmp_path, scored[:4]) / "probes.json").write_text(json.dumps(runs.build_probes(weights="other")))
    page = write_report(tmp_path, tmp_path / "report.html").read_text()
    assert "probes.json is of another model" in page and "<polyline" not in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{tmp}"], "has no results.json"),
        (["{run}", "--out", "{run}/results.json"], "Name a file that ends in"),
        (["{tmp}/foreign"], "omnisteer did not write it"),
        (["{run}", "{tmp}"], "Give --out"),
    ],
)
def test_bad_arguments_get_one_message(report, tmp_path, arguments, message):
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign" / "results.json").write_text('{"version": 1, "scores": []}')
    before = {path: path.read_bytes() for path in report.parent.iterdir()}
    result = CliRunner().invoke(main, ["report", *(word.format(run=report.parent, tmp=tmp_path) for word in arguments)])
    assert isinstance(result.exception, SystemExit) and message in result.output
    assert before == {path: path.read_bytes() for path in report.parent.iterdir()}
