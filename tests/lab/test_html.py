"""The report in headless Chromium. The shapes that take long to measure are made from a real run's result."""

import csv
import dataclasses
import io
import json
import math
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import pagelab as library
from pagelab.lab.analysis.result_types import Axis, Cliff, Commit, Culprit, Host, MovedCounter, SeriesStep
from pagelab.lab.meters.profiling.profile import Division, Instruction, Profile, Stacks, Suspect
from pagelab.report.runs.html import Preface, to_html
from pagelab.report.tables.table import Styled, Table
from support.browser import chromium, show

MARKUP = "<img src=x onerror=alert(1)></script></svg></title>\"'&amp;{{7*7}}*é*|[a](b)"
ERROR_LINES = "first\n===\n- second\n1. third\n---"
MEMORY = Axis("work_mem", ("1MB", "2MB", "4MB", "8MB"), (1, 2, 4, 8), "bytes", True)
WIDTH = Axis("width", ("64", "72"), (64, 72), "", False)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def view(browser, scratch):
    """Opens a run, and gives a function that finds elements. No page may complain or overflow."""

    def opened(run, preface=None, **options):
        (path := scratch / "report.html").write_text(to_html(run, preface), encoding="ascii")
        show(browser, path, **options)
        assert browser.get_log("browser") == []
        assert browser.execute_script(
            "const all = document.documentElement; return all.scrollWidth <= all.clientWidth"
        )
        return lambda selector: browser.find_elements("css selector", selector)

    return opened


@pytest.fixture(scope="module")
def real(bindir, lab_cache, module_scratch):
    """Two plans for one query, and a failure. Every name that a user gives is markup."""
    table = '"<b>t</b>, (""*x*"""'
    (module_scratch / "setup.sql").write_text(
        f"CREATE TABLE {table} AS SELECT generate_series(1, 20000) id; CREATE INDEX ON {table} (id)"
    )
    (module_scratch / "=<i>lookup.sql").write_text(f"SELECT id FROM {table} WHERE id = 7 ORDER BY random()")
    (module_scratch / "broken.sql").write_text(f"SELECT $${MARKUP}\n{ERROR_LINES}$$::int")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PAGELAB_CACHE", str(lab_cache))
        patch.chdir(module_scratch)
        return library.compare(
            "name=@index",
            f"name={MARKUP},set.enable_indexscan=off,set.enable_bitmapscan=off",
            base=f"bindir={bindir('8k')}",
            setup="setup.sql",
            workloads=["=<i>lookup.sql", "broken.sql"],
            budget="1ms",
        )


@pytest.fixture(scope="module")
def shapes(real):
    """A run of each kind, by name."""
    old, new, newer = "old", "new", "newer"
    plain = replace(
        real, failures=(), variants=tuple(real.variants[0] | {"label": each} for each in (old, new))
    )

    def result(change, verdict="slower", spread=1, runs=4, **fields):
        measured = replace(
            real.results[0].on_baseline, counters={"sort_runs": runs}, forecast={"sort_runs": runs}
        )
        numbers = {"change_percent": change, "low_percent": change - spread, "high_percent": change + spread}
        names = {"workload": "sort", "baseline": old, "variant": new, "seconds_needed": None, "warnings": ()}
        return replace(
            real.results[0],
            **names | numbers | fields,
            verdict=verdict,
            on_baseline=measured,
            on_variant=measured,
            changes=(),
        )

    def swept(memory, **others):
        is_beyond = memory in MEMORY.values[2:]
        point = {"work_mem": memory, **others}
        return result(30, runs=9, point=point) if is_beyond else result(0.5, "same", point=point)

    def cliff(**others):
        ends = ({"work_mem": memory, **others} for memory in MEMORY.values[1:3])
        moved = (MovedCounter("sort_runs", 4, 4, 4, 9),)
        return Cliff("sort", "", new, old, "work_mem", *ends, "change", 29, 27, 31, moved, False)

    instruction = Instruction("f+0x1", "div %ecx", 1e-3, "f.c", 7, "a = b / c;", "g")
    suspect = Suspect(
        "f", "postgres", 0, 2e-3, 2e-3, 1e-4, (), (instruction,), (Division("variant", instruction),)
    )
    stacks = Stacks({"main;gone": 90}, 1e-5), Stacks({"main;f": 200}, 1e-5)
    profile = Profile("operation", 5, 1e-3, 2e-3, 1e-4, ("a warning",), (suspect,), *stacks)
    grid = [swept(memory, width=width) for width in WIDTH.values for memory in MEMORY.values]
    commits = [Commit(letter * 40, f"Commit {letter}", "measured", "") for letter in "abcd"]
    commits[1] = replace(commits[1], state="skipped", reason="it does not build")
    return {
        "verdicts": replace(
            plain,
            results=(
                result(12, workload="slow", suspects=(suspect,), profile=profile),
                result(-6, "faster"),
                result(0.2, "same"),
                result(3, "unsure", low_percent=-99.9, high_percent=5e21),
            ),
        ),
        "curve": replace(
            plain, sweeps=(MEMORY,), results=tuple(map(swept, MEMORY.values)), cliffs=(cliff(),)
        ),
        "grid": replace(plain, sweeps=(WIDTH, MEMORY), results=tuple(grid[1:]), cliffs=(cliff(width="72"),)),
        "series": replace(
            plain,
            variants=(*plain.variants, plain.variants[0] | {"label": newer}),
            series=(SeriesStep(new, old, "Add a division"), SeriesStep(newer, new, "Multiply instead")),
            results=(
                result(20),
                result(-12.5, "faster", variant=newer, baseline=new),
                result(5, variant=newer),
            ),
        ),
        "bisect": replace(
            plain,
            commits=tuple(commits),
            culprits=(
                Culprit("sort", "", "c" * 40, "Commit c", "a" * 40, 15, 14, 16, 9, ("b" * 40,), Path()),
            ),
            results=(result(15),),
        ),
        "hosts": replace(real, hosts=(Host("one", 2, real.environment), Host("two", 1, real.environment))),
        "unfinished": replace(plain, results=(), is_complete=False, sweeps=(MEMORY,)),
        "unbegun": replace(plain, results=(), is_complete=False, variants=(), commits=tuple(commits)),
        "huge": replace(
            plain, margin_percent=95, results=(result(90_000), result(-99.5, "faster", spread=0.4))
        ),
    }


def middle(element):
    return element.rect["x"] + element.rect["width"] / 2


def test_a_real_run_shows_its_verdict_plans_counters_machine_and_command(real, view, pagelab):
    find = view(real)
    assert [each.text for each in find("h2")] == [
        "Verdicts",
        "Counters",
        "Plans",
        "Environment",
        "Repeat this run",
    ]
    assert real.results[0].verdict in find("#verdicts td.verdict")[0].text
    assert "buffers" in find("#counters")[0].text
    assert ("Index Only Scan" in find("del")[0].text, "Seq Scan" in find("ins")[0].text) == (True, True)
    assert re.search(r"enable_indexscan\s+\S+\s+off", find("#environment")[0].text)
    assert real.environment["cpu"] in find("#environment")[0].text
    assert find(".command pre")[0].text == real.command
    assert pagelab("report", real.directory, "--format=html", env={"LC_ALL": "C"}).stdout == to_html(real)


def test_the_page_needs_no_other_file(shapes, view, browser):
    find = view(shapes["verdicts"])
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert find("[src], link, iframe, object") == []
    assert all(find(link.get_dom_attribute("href")) for link in find("[href]"))
    assert not re.search(r"url\(|@import|https?:", to_html(shapes["verdicts"]))


def test_the_interval_plot_is_to_scale_and_needs_no_colour(shapes, view):
    find = view(shapes["verdicts"])
    zero, shapes_drawn = middle(find(".interval .zero")[0]), find(".interval .shape")
    slower, faster, *_ = (middle(shape) - zero for shape in shapes_drawn)
    assert slower / faster == pytest.approx(12 / -6, rel=0.03)
    assert len({shape.get_dom_attribute("d") for shape in shapes_drawn}) == 4
    assert [each.text for each in find("#verdicts td.verdict")] == ["slower", "faster", "same", "unsure"]
    plot, wild = find(".interval")[-1].rect, find(".interval line.span")[-1].rect
    assert 0.8 * plot["width"] < wild["width"] < plot["width"]
    assert "slow is 12.0% slower on new than on old" in find(".headline")[0].text


def test_a_differential_graph_shows_what_only_one_side_runs(shapes, view):
    frames = {each.text: each for each in view(shapes["verdicts"])(".flame:nth-child(2) b")}
    assert (frames["f"].get_attribute("class"), frames["gone"].get_attribute("class")) == ("grown", "shrunk")
    assert "gradient" in frames["gone"].value_of_css_property("background-image")


def test_an_unsure_verdict_does_not_choose_whose_code_is_shown(shapes):
    unsure = replace(shapes["verdicts"].results[0], verdict="unsure", change_percent=-0.5)
    assert "Hottest instructions of f on new" in library.format_run(
        replace(shapes["verdicts"], results=(unsure,))
    )


def test_a_sweep_has_curves_with_its_cliff_and_the_counter_that_moved(shapes, view):
    find = view(shapes["curve"])
    assert [each.text for each in find("figcaption")] == ["Change against old", "Time", "Sort runs"]
    dots, [cliff] = find(".chart:first-child > svg .shape"), find(".chart:first-child rect.cliff")
    assert dots[0].rect["y"] == dots[1].rect["y"] > dots[2].rect["y"] + 100
    assert middle(dots[1]) - middle(dots[0]) == pytest.approx(middle(dots[3]) - middle(dots[2]), abs=1)
    assert middle(cliff) == pytest.approx((middle(dots[1]) + middle(dots[2])) / 2, abs=1)
    assert "sort runs 4 to 9" in find(".cliffs")[0].text
    assert "old, forecast" in find(".key")[-1].text


def test_a_grid_is_a_heat_map_with_figures_and_holes(shapes, view):
    cells = view(shapes["grid"])(".heat tbody td")
    assert [cell.text.split()[0] for cell in cells] == [
        *("-", "+0.5%", "+30.0%", "+30.0%"),
        *("+0.5%", "+0.5%", "+30.0%1", "+30.0%"),
    ]
    assert len({cell.value_of_css_property("background-color") for cell in cells[1:]}) == 2


def test_a_series_is_steps_that_join(shapes, view):
    find = view(shapes["series"])
    up, down = (stair.rect for stair in find(".stair"))
    assert up["x"] + up["width"] == pytest.approx(down["x"] + down["width"], abs=1)
    assert down["width"] / up["width"] == pytest.approx(15 / 20, rel=0.02)
    assert re.search(r"Multiply instead.*-12\.5%.*faster.*\+5\.0%", find("#series")[0].text, re.DOTALL)
    assert "5.0% slower on the whole series" in find(".headline")[0].text


def test_a_bisection_leads_with_its_culprits(shapes, view):
    first = view(shapes["bisect"])("section")[0].text
    assert re.search(r"Culprits.*c{12} Commit c.*b{12}.*\+15\.0%.*it does not build", first, re.DOTALL)


def test_a_preface_stands_with_or_without_a_run(real, view):
    table = Table(
        ["size", "verdict"], [["4k", Styled(MARKUP, "bold green")]], title="Sizes", footnotes=["a note"]
    )
    preface = Preface("Advice", "Move to 4k", ["It writes less."], [table], ["pagelab convert a b"])
    for run in (None, real):
        find = view(run, preface)
        assert re.match(r"Advice\nMove to 4k\nIt writes less.\nWhat to do next", find("main")[0].text)
        assert (find("#preface td.faster")[0].text, len(find("#verdicts"))) == (MARKUP, bool(run))
    find(".command button")[0].click()
    assert (
        find("body")[0].parent.execute_script("return String(getSelection())").strip()
        == "pagelab convert a b"
    )


CONTRASTS = """
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const paint = (colours) => {
        for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
        return [...canvas.getImageData(0, 0, 1, 1).data].slice(0, 3);
    };
    const behind = (each) =>
        each ? [...behind(each.parentElement), getComputedStyle(each).backgroundColor] : [];
    return [...document.querySelectorAll("main *:not(title, button:disabled)")]
        .filter((each) => [...each.childNodes].some((node) => node.nodeType == 3 && node.data.trim()))
        .map((each) => {
            const ink = getComputedStyle(each)[each.tagName == "text" ? "fill" : "color"];
            return [each.textContent, paint([ink]), paint(behind(each))];
        });
"""


def luminance(colour):
    linear = [part / 255 / 12.92 if part <= 10 else ((part / 255 + 0.055) / 1.055) ** 2.4 for part in colour]
    return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize(
    ("scheme", "width"), [pytest.param("light", 1200, marks=pytest.mark.wide), ("dark", 360)]
)
def test_every_kind_of_run_is_readable(scheme, width, shapes, view, browser):
    for run in shapes.values():
        view(run, scheme=scheme, width=width)
        texts = browser.execute_script(CONTRASTS)
        assert (luminance(texts[0][2]) < 0.1) == (scheme == "dark")
        for text, ink, paper in texts:
            ratio = (luminance(ink) + 0.05) / (luminance(paper) + 0.05)
            assert abs(math.log(ratio)) >= math.log(4.5), text  # WCAG's level AA.
        assert not re.search(r"\bnan\b|%%|None", to_html(run).partition("<main>")[2])


def poisoned(value, field=""):
    """With markup after every text that is not one of pagelab's own words."""
    if dataclasses.is_dataclass(value):
        own = {"verdict", "state", "kind", "side", "counters", "forecast", "unit", "fails_more", "quantity"}
        names = {each.name for each in dataclasses.fields(value)} - own
        return replace(value, **{name: poisoned(getattr(value, name), name) for name in names})
    if isinstance(value, dict):
        has_users_keys = field in ("point", "before", "after", "samples", "settings")
        return {key + MARKUP * has_users_keys: poisoned(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(map(poisoned, value))
    return value + MARKUP if isinstance(value, str) else value


def test_names_sql_and_symbols_stay_text_in_html(real, shapes, view):
    text = view(real)("main")[0].text
    assert all(each in text for each in (MARKUP, "=<i>lookup", "<b>t</b>", "1. third"))
    for run in (real, *map(poisoned, shapes.values())):
        find = view(run)
        assert (find("img, i, [onerror], b:not(.flame b)"), len(find("script"))) == ([], 1)
        assert MARKUP in find("main")[0].text


def test_every_kind_of_run_fits_a_mail_whatever_its_names(real, shapes):
    for run in (real, *shapes.values(), *map(poisoned, shapes.values())):
        text = library.format_run(replace(run, command=real.command))
        assert max(map(len, text.splitlines())) <= 72, text


def test_they_stay_text_in_markdown_csv_and_json(real, shapes):
    structure = re.compile(r"(paragraph|table|thead|tbody|tr|th|td)_(open|close)|inline|text|hardbreak")
    for run in (real, *map(poisoned, shapes.values())):
        blocks = (
            MarkdownIt("commonmark")
            .enable(["table", "strikethrough"])
            .parse(library.format_run(run, "markdown"))
        )
        tokens = [token for block in blocks for token in (block, *(block.children or ()))]
        assert [token.type for token in tokens if not structure.fullmatch(token.type)] == []
        assert any(MARKUP in token.content for token in tokens if token.type == "text")
    [result, _] = csv.DictReader(io.StringIO(library.format_run(real, "csv")))
    assert (result["workload"], result["baseline"], result["variant"]) == ("'=<i>lookup", "'@index", MARKUP)
    assert json.loads(library.format_run(real, "json"))["results"][0]["variant"] == MARKUP


@pytest.mark.wide
def test_a_real_grid_is_drawn(compare, view):
    run = compare(workloads=["sort:spilling"], scale=0.2, sweep={"work_mem": "256kB,1MB", "width": "64,128"})
    find = view(run)
    assert len(find(".heat tbody td[style]")) == 4
    assert len(find(".chart")) >= 4


@pytest.mark.wide
def test_a_real_series_and_bisection_are_drawn(repository, view):
    repository.commit("Break it", broken="")
    repository.commit("Mend it, <slowly>", 15, broken=None)
    repository.commit("Speed it up", -5)
    options = {"workloads": "cost.sql", "metric": "cost", "budget": "1ms"}
    find = view(library.bisect("my repo", repository.first, "main", **options))
    assert "+15.0% on cost (cost): Mend it, <slowly>" in find(".headline")[0].text
    assert "skipped" in find("#culprits")[0].text
    find = view(library.series("8k", "my repo@main~1..main", **options))
    assert re.search(r"Speed it up.*-5\.0%", find("#series")[0].text, re.DOTALL)


def picture_texts(run, scratch):
    library.save_picture(run, scratch / "picture.svg")
    drawn = ElementTree.parse(scratch / "picture.svg")
    assert {each.tag.partition("}")[2] for each in drawn.iter()} <= {
        "svg",
        "title",
        "rect",
        "text",
        "g",
        "path",
    }
    return [each.text for each in drawn.iterfind(".//{*}text")]


def test_a_picture_has_the_figures_and_keeps_names_as_text(real, shapes, scratch):
    assert "=<i>lookup" in picture_texts(real, scratch)
    assert all(picture_texts(run, scratch) for run in shapes.values())
    texts = picture_texts(shapes["series"], scratch)
    assert texts[texts.index("2. Multiply instead") :][1:4] == ["-12.5%", "-13.5 to -11.5", "faster"]


def test_a_crowded_picture_keeps_what_changed(shapes, scratch):
    slow, _, same, _ = shapes["verdicts"].results
    texts = picture_texts(replace(shapes["verdicts"], results=(*[same] * 99, slow)), scratch)
    assert (texts.count("slow"), texts.count("sort")) == (1, 59)
    assert "40 rows with smaller changes are left out." in texts


def test_the_command_draws_a_png_beside_its_table(real, scratch, pagelab):
    assert "lookup" in pagelab("report", real.directory, "--picture", scratch / "new/a.PNG").stdout
    assert (scratch / "new/a.PNG").read_bytes().startswith(b"\x89PNG")
    assert ".png or .svg" in pagelab("compare", "1k", "2k", "--picture", "a.gif", status=2).stderr
