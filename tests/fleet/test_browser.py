"""The dashboard in Chromium. The tests share a fleet, and none changes what another looks at."""

import contextlib
import csv
import io
import time

import pytest
from browser import chromium, figure, follow, shown, wait_for_next_page
from cluster import wait_for
from collector import DAY, H100, HOUR, Collector, fault, needs_person, point, report, restart, store
from msgspec.structs import replace

from slurmrecover.fleet.store.database import Database

pytestmark = [pytest.mark.extended, pytest.mark.timeout(400)]  # the first run unpacks Chromium


def fleet(now):
    """Forty nodes with a fault every other day. The last is cool on average, and at 95 °C now."""
    for number in range(40):
        points = [point(day, now - (20 - day) * DAY, DAY, heat=70 - number // 4) for day in range(1, 21)]
        points.append(point(21, now, heat=95 if number == 39 else 70 - number // 4))
        yield report(f"n{number:02}", [fault(1, now - 2 * (number + 1) * DAY)] * (number < 9), points)
    broken = fault(1, now - 60, "Xid 79", is_out=True)
    tasks = [restart(job, broken, job, {"flush": 1.0}, name="llama", target=f"12_{job}") for job in (12, 13)]
    new_model = replace(H100, model="B200")
    yield report("new", [broken, *tasks], [point(1, now - 60, HOUR / 8)], inventory=new_model, **needs_person(broken))


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    with contextlib.closing(Database(str(tmp_path_factory.mktemp("fleet") / "db"))) as opened:
        now = time.time()
        store(opened, *(replace(each, at=now, interval=HOUR) for each in fleet(now)), now=now)
        yield opened


@pytest.fixture(scope="module")
def collector(database):
    with Collector(database.name) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def phone(browser):
    screen = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    yield browser
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def search(browser, collector, words):
    browser.get(f"{collector.url}/firmware")
    browser.execute_script("window.isOld = true")
    browser.find_element("name", "q").send_keys(f"{words}\n")
    wait_for_next_page(browser)


def test_a_search_finds_a_users_jobs_a_name_and_an_array_and_pages_name_the_user(browser, collector):
    for words in ("ada", "llama", "12"):
        search(browser, collector, words)
        assert sorted(shown(browser, "#table-jobs .job")) == ["12", "13"], words

    search(browser, collector, "12_13")
    assert shown(browser, "h1") == ["Job 12_13"] and "user ada · account vision" in shown(browser, ".lead")[0]


def test_now_shows_all_nodes_after_a_search_or_a_filter(browser, collector):
    search(browser, collector, "n0")
    assert len(shown(browser, "#table-nodes tbody tr")) == 10
    follow(browser, "nav a[href='/']")
    assert shown(browser, "#table-out .node") == ["new"]

    browser.get(f"{collector.url}/?node=n0&model=H100")
    assert (
        "A filter is on" in shown(browser, "#filtered")[0] and "matches the filter" in shown(browser, "#table-out")[0]
    )
    follow(browser, "nav a")
    assert figure(browser, "out") == "1" and not shown(browser, "#filtered")


def test_now_goes_on_refreshing_after_a_click_on_a_csv_link_and_keeps_its_place(browser, collector, database):
    browser.set_window_size(720, 900)
    browser.get(collector.url)
    browser.find_element("css selector", "#table-out .heading a").click()
    table = "document.querySelector('#table-faults .scroll')"
    browser.execute_script(f"{table}.scrollLeft = 60")

    store(database, report("late", [fault(1, time.time(), "Xid 119")], at=time.time()), now=time.time())

    wait_for(lambda: "late" in shown(browser, "#table-faults .node"))
    assert browser.execute_script(f"return [{table}.scrollLeft, document.activeElement.text]") == [60, "CSV"]
    browser.set_window_size(1320, 900)


@pytest.mark.parametrize(("path", "table"), [("/", "out"), ("/repairs", "queue")])
def test_on_a_phone_the_reason_can_be_read_without_scrolling_sideways(phone, collector, path, table):
    phone.get(collector.url + path)

    reason = f"document.querySelector('#table-{table} [data-title=Why] span')"
    text, box = phone.execute_script(f"return [{reason}.textContent, {reason}.getBoundingClientRect()]")
    assert text.endswith("replace it") and 0 < box["left"] < box["right"] - 200 < 190
    widths = "return [...document.querySelectorAll('html, .scroll')].map((each) => each.scrollWidth)"
    assert max(phone.execute_script(widths)) == 390


def test_a_node_that_is_hot_now_is_on_top_of_the_heatmap_and_the_csv_has_every_node(browser, collector):
    browser.get(f"{collector.url}/heat")

    names = shown(browser, "#table-nodes tbody th")
    assert (len(names), names[0], shown(browser, "#table-nodes td.latest")[0]) == (25, "n39", "95")
    rows = list(csv.DictReader(io.StringIO(collector.ask("/heat?csv=nodes")[1])))
    assert (rows[0]["name"], rows[0]["now"], len({each["name"] for each in rows})) == ("n39", "95.0", 41)


def test_a_new_models_early_fault_does_not_flatten_the_others_rates(browser, collector):
    browser.get(f"{collector.url}/trends")

    wait_for(lambda: shown(browser, ".chart .textpoint") == ["1,000,000"])
    chart = "document.querySelector('.chart')"
    top, traces = browser.execute_script(f"return [{chart}.layout.yaxis.range[1], {chart}.data]")
    [others] = [each["y"] for each in traces if each["name"] == "H100"]
    assert top / 2 < max(each or 0 for each in others) < top
