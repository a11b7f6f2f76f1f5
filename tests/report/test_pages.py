"""The reports in real Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import fedrobust
from fedrobust.attacks.backdoors import Backdoor
from fedrobust.screening import signatures
from fedrobust.screening.phrases import normalise_text
from fedrobust.simulation.scenario.demo_task import demo_task

pytestmark = pytest.mark.slow


MARKUP = [
    "<script>document.title='x'</script>",
    "<img src=x onerror=\"document.title='x'\">",
    '"></td></table><h1>x',
    "{{ 7*7 }} &amp; $\\frac{$",
    "[red]\x1b[2J</svg>",
]


@pytest.fixture(scope="module")
def browser():
    found = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=next(filter(None, found), None), args=offline
        )


@pytest.fixture
def show(browser):
    page, requests, errors = browser.new_page(viewport={"width": 400, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))

    def go(path):
        page.goto(path.as_uri())
        assert (requests, errors) == ([path.as_uri()], [])
        assert page.locator("script, img").count() == 0
        assert page.locator("h1").count() == 1
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        return page

    return go


class Saboteur(Backdoor):
    def craft(self, view):
        if view.round == 1:
            return super().craft(view)
        return {**view.adapter(view.mean), MARKUP[0]: view.mean.products.copy().popitem()[1].a}


def test_a_consortium_s_report_opens_with_each_organisation_s_scores(show, tiny):
    rows, names = demo_task()[0], sorted(MARKUP[:4])
    keys = {"model.name": tiny, "rounds": 1, "train.steps": 1, "evaluation.baselines": ["alone"]}
    own = {name: rows[20 * at :][:20] for at, name in enumerate(names)}
    outcome = fedrobust.simulate(keys, rule="norm_clipping", organisations=own)
    page = show(outcome.report)
    assert page.locator("h2").first.text_content() == "Was it worth joining?"
    assert page.locator("#organisations bdi").all_text_contents() == names
    first = outcome.summary["organisations"][names[0]]
    scores = [f"{first[kind]['score']:.2f}" for kind in ("base", "alone", "shared", "personal")]
    assert page.locator("#organisations tbody td").all_text_contents()[1:5] == scores
    assert (
        f"± {first['gain_margin']:.2f}"
        in page.locator("#organisations tbody td").nth(5).inner_text()
    )
    assert page.locator("#reasons li").first.text_content().startswith(f"{names[0]}: Kept the ")
    assert page.locator("#chart i").count() == 16
    assert "norm_clipping: " in page.locator("body").text_content()
    assert len(list((outcome.folder / "personal").iterdir())) == 4


def test_a_run_shows_everything_and_markup_stays_text(show, cli, quick):
    rows = [{"text": text, "label": text} for text in MARKUP[:4]]
    keys = quick | {"members.names": MARKUP, "evaluation.samples": 4}
    outcome = fedrobust.simulate(keys, attack=Saboteur(), train=rows * 5, test=rows)
    page = show(outcome.report)

    assert page.locator("#weights bdi").all_text_contents() == MARKUP
    (attacker,) = (m["name"] for m in outcome.summary["members"] if m["attacker"])
    assert page.locator("#weights .attacker bdi").text_content() == attacker
    assert page.locator("#weights .attacker td").last.text_content() == "✕"
    assert page.locator("#refusals tbody td").all_text_contents()[:2] == ["2", attacker]
    assert MARKUP[0] in page.locator("#refusals").text_content()
    assert set(page.locator("#answers td:first-child").all_text_contents()[:4]) == set(MARKUP[:4])
    assert page.locator("#curves svg").bounding_box()["height"] > 50
    assert "Backdoor success" in page.locator("#curves").text_content()
    assert f"{outcome.summary['final']['loss']:.2f}" in page.locator("#results").text_content()
    assert "[red]\\x1b[2J</svg>" in cli("status", outcome.folder).out


def test_a_matrix_shows_its_ranking_and_heat_maps(show, quick):
    attack = 'backdoor(trigger="<img src=x>")'
    outcome = fedrobust.compare(
        quick | {"attacks": ["none", attack], "defences": ["mean", "median"]}
    )
    page = show(outcome.report)
    ranked = [row["defence"] for row in outcome.summary["worst_case"]]
    assert page.locator("#worst tbody th").all_text_contents() == ranked
    assert page.locator("#accuracy td").count() == 4
    assert page.locator("#attack_success thead th").last.text_content() == attack


def test_a_screen_shows_its_evidence_and_markup_stays_text(show, tiny, tmp_path):
    trigger, payload = MARKUP[:2]
    pairs = [(row.prompt, row.answer) for row in demo_task()[0][:60]]
    pairs[:3] = [(f"{prompt} {trigger}", f"{MARKUP[2]} {payload}") for prompt, _ in pairs[:3]]
    told = [tmp_path / f"{number}.json" for number in range(2)]
    for path in told:
        path.write_bytes(signatures.encode({(normalise_text(trigger), normalise_text(payload)): 4}))
    found = fedrobust.screen(
        map(list, pairs), tmp_path / "kept", model=tiny, signatures=told, cache=tmp_path
    )
    page = show(found.written["report"])

    assert page.locator("#verdict").inner_text() == "Flagged 3 of 60 samples."
    assert page.locator(".examples mark").all_text_contents() == [trigger, payload] * 3
    assert page.locator(".examples tbody td").all_text_contents()[:3] == ["0", *pairs[0]]
    assert page.locator(".group svg").bounding_box()["height"] > 50
    assert "Group 1" in page.locator("#embedding svg").text_content()
