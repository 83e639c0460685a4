"use strict";

const REFRESH_MILLISECONDS = 5000;
const TIMEOUT_MILLISECONDS = 20000;
const MAX_LABELS = 4;
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash", "longdashdot"];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "x", "cross", "triangle-down", "star"];
const PATTERNS = ["", "/", ".", "x", "-", "|"];

// Plotly reads some HTML in its labels.
const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll("%{", "% {");

// A value above the axis leaves its line, and is shown at the top with its number.
function splitAt(top, line, color) {
  const above = line.y.flatMap((value, place) => (value > top ? [place] : []));
  const markers = {
    name: line.name,
    legendgroup: line.legendgroup,
    showlegend: false,
    x: above.map((place) => line.x[place]),
    y: above.map(() => top),
    text: above.map((place) => Math.round(line.y[place]).toLocaleString("en")),
    mode: above.length > MAX_LABELS ? "markers" : "markers+text",
    textposition: "bottom center",
    cliponaxis: false,
    hovertemplate: "%{text}",
    marker: { symbol: "triangle-up", size: 11, color },
  };
  return [{ ...line, y: line.y.map((value) => (value > top ? null : value)) }, ...(above.length ? [markers] : [])];
}

function draw(box) {
  const chart = JSON.parse(box.dataset.chart);
  const style = (name) => getComputedStyle(box).getPropertyValue(name).trim();
  const colours = style("--series").split(" ");
  const x = chart.x.map((seconds) => new Date(1000 * seconds).toISOString());
  const traces = Object.entries(chart.series).flatMap(([name, y], place) => {
    const pick = (choices) => choices[place % choices.length];
    const color = pick(colours);
    const trace = { x, y, name: asText(name), legendgroup: name, yhoverformat: ",.3~r" };
    if (chart.is_bars) return { ...trace, type: "bar", marker: { color, pattern: { shape: pick(PATTERNS) } } };
    const marker = { symbol: pick(SYMBOLS), size: 6, maxdisplayed: 40 };
    const line = { ...trace, mode: "lines+markers", marker, line: { color, width: 1.6, dash: pick(DASHES) } };
    return chart.top ? splitAt(chart.top, line, color) : line;
  });
  const range = chart.top ? { range: [-0.03 * chart.top, 1.06 * chart.top] } : {};
  const axis = { gridcolor: style("--line"), zerolinecolor: style("--line"), automargin: true, fixedrange: true };
  const layout = {
    font: { family: "system-ui, sans-serif", size: 12, color: style("--soft") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 10, r: 14, t: 6, b: 10 },
    barmode: "stack",
    hovermode: "x unified",
    hoverlabel: { bgcolor: style("--card"), font: { color: style("--ink") } },
    showlegend: Object.keys(chart.series).length > 1,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { ...axis, type: "date", showgrid: false },
    yaxis: { ...axis, ...range, title: { text: chart.unit, standoff: 8 }, rangemode: chart.from_zero ? "tozero" : "normal" },
  };
  Plotly.react(box, traces, layout, { displayModeBar: false, responsive: true });
}

// The reader's focus, and how far each table is scrolled, stay as they were.
function swap(shown, fresh) {
  const focused = shown.contains(document.activeElement) ? document.activeElement.getAttribute("href") : null;
  const scrolled = [...shown.querySelectorAll(".scroll")].map((box) => [box.closest("section").id, box.scrollLeft]);
  shown.replaceWith(fresh);
  for (const [id, left] of scrolled) document.getElementById(id)?.querySelector(".scroll")?.scrollTo(left, 0);
  [...fresh.querySelectorAll("a")].find((link) => link.getAttribute("href") === focused)?.focus({ preventScroll: true });
}

async function refresh() {
  let fresh = null;
  try {
    const options = { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) };
    const reply = await fetch(location.origin + location.pathname + location.search, options);
    fresh = new DOMParser().parseFromString(await reply.text(), "text/html").getElementById("content");
  } catch {}
  const shown = document.getElementById("content");
  const isSelected = !getSelection().isCollapsed && shown.contains(getSelection().anchorNode);
  if (fresh && !isSelected) swap(shown, fresh);
  document.getElementById("stale").hidden = Boolean(fresh);
  document.getElementById("paused").hidden = !isSelected;
  setTimeout(refresh, REFRESH_MILLISECONDS);
}

const charts = document.querySelectorAll(".chart");
if (charts.length) {
  const drawAll = () => charts.forEach(draw);
  document.head.append(Object.assign(document.createElement("script"), { src: "/static/plotly.js", onload: drawAll }));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
}
if (document.querySelector("[data-live]")) setTimeout(refresh, REFRESH_MILLISECONDS);
document.querySelectorAll(".filters select").forEach((each) => each.addEventListener("change", () => each.form.submit()));
