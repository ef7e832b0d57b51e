// The page of one run: what the reader has chosen, and redrawing as that or the data changes.

const REFRESH_MS = 3000;
const PATIENCE_MS = 20000;
const OPEN_AT_FIRST = 3;
const LINES = {
  loss: "Loss",
  grad_norm: "Gradient norm",
  lr: "Learning rate",
  tokens_per_second: "Tokens/s",
  precision_gap: "FP8 gap",
};
const UNDERFLOWS = { underflow: "Inputs and weights", gradient_underflow: "Gradients" };

let data = embedded;
const chosen = { zoom: null, line: "loss", log: null, underflow: null, open: new Map() };
const rendered = new Map();

// Redrawing what has not changed would drop the reader's selection, focus and hover.
function ifChanged(key, value, render) {
  const text = JSON.stringify(value);
  if (rendered.get(key) !== text) render();
  rendered.set(key, text);
}

const fill = (id, value, build) => ifChanged(id, value, () => byId(id).replaceChildren(...build(value)));
const terms = (pairs) => pairs.flatMap(([label, text]) => [element("dt", {}, label), element("dd", {}, text)]);
const dated = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "long" }).format;
const moment = (seconds) => dated(seconds * 1000);

function showSummary() {
  const { tone, title, message, notes } = data.verdict;
  document.title = `${title} · ${data.run} · fp8guard`;
  byId("verdict").className = tone;
  const clock = `${embedded.live ? "Live, updated" : "Report of"} ${moment(data.time)}`;
  const texts = { name: data.run, about: data.about.join(" · "), clock, status: title, message };
  for (const [id, text] of Object.entries(texts)) fill(id, [text], (nodes) => nodes);
  fill("findings", notes, terms);
  const figure = ({ label, value, note }) =>
    element("div", { className: "figure" }, element("span", {}, label), element("b", {}, value), element("span", {}, note));
  fill("figures", data.figures, (figures) => figures.map(figure));
}

function incidentCard({ id, number, title, lines, outcome, time, around }, position) {
  const summary = element(
    "summary",
    {},
    element("span", { className: "number" }, String(number)),
    element("b", {}, title),
    element("span", { className: "outcome" }, outcome),
  );
  const zoom = () => zoomTo([around[0] - 0.5, around[1] - 0.5]);
  const button = element("button", { onclick: zoom, disabled: around[0] >= around[1] }, "Zoom to it");
  const footer = element("footer", {}, element("time", {}, time ? moment(time) : ""), button);
  const open = chosen.open.get(id) ?? position < OPEN_AT_FIRST;
  const properties = { id: `incident-${number}`, className: outcome, open };
  const card = element("details", properties, summary, element("dl", {}, ...terms(lines)), footer);
  card.ontoggle = () => chosen.open.set(id, card.open);
  return card;
}

function showIncidents() {
  fill("incidents", data.incidents, (incidents) => incidents.map(incidentCard));
  byId("incident-hint").textContent = data.incidents.length > 1 ? "newest first" : "";
  const earlier = data.unlisted ? `fp8guard explain also lists the ${grouped(data.unlisted)} earlier ones.` : "";
  byId("unlisted").textContent = data.incidents.length ? earlier : "No rule has fired.";
}

function showTabs(id, names, current, key) {
  const tab = ([name, label]) => {
    const onclick = () => choose({ [key]: name, ...(key === "line" && { log: null }) });
    return element("button", { onclick, ariaPressed: String(name === current) }, label);
  };
  fill(id, [names, current], () => names.map(tab));
}

// The narrowest of the views at hand that covers the zoom.
function currentView() {
  const [low, high] = chosen.zoom ?? [-Infinity, Infinity];
  const covering = data.views.filter(({ start, stop }) => start - 0.5 <= low && high <= stop - 0.5);
  return covering.sort((a, b) => a.stop - a.start - (b.stop - b.start))[0] ?? data.views[0];
}

function drawCharts() {
  const view = currentView();
  const lineTabs = Object.entries(LINES).filter(([name]) => view.lines[name]);
  const line = view.lines[chosen.line] ? chosen.line : lineTabs[0]?.[0];
  const underflowTabs = Object.entries(UNDERFLOWS).filter(([name]) => view[name]);
  const preferred = chosen.underflow ?? (data.gradients_first ? "gradient_underflow" : "underflow");
  const underflow = view[preferred] ? preferred : underflowTabs[0]?.[0];
  const stepped = data.steps[1] > data.steps[0];
  const shown = { line, overflow: view.overflow, underflow, precision: stepped && data.layers };
  for (const [id, present] of Object.entries(shown)) byId(`${id}-panel`).hidden = !present;
  const noTensors = view.overflow || underflow ? "" : "No FP8 tensor was measured in these steps.";
  byId("absent").textContent = stepped ? noTensors : "No step has been recorded yet.";

  const range = chosen.zoom ?? [data.steps[0] - 0.5, data.steps[1] - 0.5];
  const labels = [view.overflow, view[underflow]].flatMap((map) => map?.labels ?? []);
  const longest = Math.max(7, ...[...labels, ...view.precision.map(({ label }) => label)].map((name) => name.length));
  const left = Math.min(Math.max(6.4 * longest + 16, data.layers ? 110 : 0), 0.3 * byId("charts").clientWidth);
  const frame = { range, left, marks: view.marks.filter(({ step }) => step >= range[0] && step <= range[1]) };
  if (line) {
    const names = line === "loss" && view.lines.val_loss ? ["loss", "val_loss"] : [line];
    const lines = names.map((name) => ({ name, ...view.lines[name] }));
    const log = chosen.log ?? wantsLog(lines, range);
    showTabs("line-tabs", lineTabs, line, "line");
    byId("log").ariaPressed = String(log);
    byId("reset").disabled = !chosen.zoom;
    const merged = lines[0].width > 1 ? `extremes of every ${grouped(lines[0].width)} steps` : "";
    byId("line-hint").textContent = [names[1] && "validation in orange", merged, "drag to zoom"].filter(Boolean).join(" · ");
    drawLines(frame, lines, log, data.layers ? 200 : 460);
  }
  if (view.overflow) {
    const ratio = view.overflow.signal === "overflow_ratio";
    const hint = ratio ? "amax × scale ÷ the format's maximum; above 1 clips" : "share of sampled values that clipped";
    byId("overflow-hint").textContent = hint;
    drawHeatmap("overflow", frame, view.overflow);
  }
  if (underflow) {
    showTabs("underflow-tabs", underflowTabs, underflow, "underflow");
    drawHeatmap("underflow", frame, view[underflow]);
  }
  if (shown.precision) {
    const switched = view.precision.length > 0;
    byId("precision-hint").textContent = switched ? "purple where a layer ran in BF16" : "no layer was moved to BF16";
    drawPrecision(frame, switched ? view.precision : [{ label: "all layers", spans: [] }], data.steps);
  }
  for (const id of Object.keys(shown)) listen(byId(id));
}

function listen(chart) {
  if (!chart.on || chart.dataset.listening) return;
  chart.dataset.listening = "yes";
  chart.on("plotly_relayout", (change) => {
    if (change["xaxis.autorange"]) zoomTo(null);
    else if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) zoomTo(chart.layout.xaxis.range);
  });
  chart.on("plotly_click", ({ points }) => {
    const card = byId(`incident-${points[0].customdata}`);
    if (!card) return;
    card.open = true;
    card.scrollIntoView({ block: "nearest" });
  });
}

function choose(changes) {
  Object.assign(chosen, changes);
  drawCharts();
}

function zoomTo(range) {
  const zoom = range && [Math.max(range[0], data.steps[0] - 0.5), Math.min(range[1], data.steps[1] - 0.5)];
  choose({ zoom: zoom && zoom[0] < zoom[1] ? zoom : null });
  if (embedded.live) refresh();
}

function show() {
  showSummary();
  showIncidents();
  ifChanged("charts", [data.views, data.steps, data.layers], drawCharts);
}

let timer;
let resizeTimer;
let newestRequest = 0;
let dragging = false;

async function fetchData() {
  const [low, high] = chosen.zoom ?? [];
  const query = chosen.zoom ? `?start=${Math.max(0, Math.floor(low))}&stop=${Math.ceil(high) + 1}` : "";
  const response = await fetch(`data.json${query}`, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

async function refresh() {
  clearTimeout(timer);
  const request = ++newestRequest;
  const began = performance.now();
  const { fresh, problem } = await fetchData().then(
    (fresh) => ({ fresh }),
    (error) => ({ problem: error.name === "Error" ? error.message : "The daemon does not answer." }),
  );
  if (request !== newestRequest) return;
  // An open page must leave the daemon most of its time for scrapes.
  timer = setTimeout(refresh, Math.max(REFRESH_MS, Math.min(4 * (performance.now() - began), PATIENCE_MS)));
  document.body.classList.toggle("stale", !fresh);
  byId("connection").hidden = Boolean(fresh);
  if (!fresh) {
    byId("connection").textContent = `${problem} This page shows the run as of ${moment(data.time)}.`;
    document.title = `No connection · ${data.run} · fp8guard`;
  } else if (!dragging) {
    data = fresh;
    show();
  }
}

byId("log").onclick = () => choose({ log: byId("log").ariaPressed !== "true" });
byId("reset").onclick = () => zoomTo(null);
byId("charts").addEventListener("pointerdown", () => (dragging = true), true);
for (const type of ["pointerup", "pointercancel", "blur"]) addEventListener(type, () => (dragging = false));
showSummary();
showIncidents();
addEventListener("DOMContentLoaded", () => {
  show();
  onThemeChange(drawCharts);
  addEventListener("resize", () => {
    clearTimeout(resizeTimer);
    resizeTimer = setTimeout(drawCharts, 200);
  });
  if (embedded.live) timer = setTimeout(refresh, REFRESH_MS);
});
