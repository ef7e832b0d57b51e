// The page of one run: what the reader has chosen, and redrawing as that or the data changes.

const REFRESH_MS = 3000;
const PATIENCE_MS = 20000;
const LINES = {
  loss: "Loss",
  grad_norm: "Gradient norm",
  lr: "Learning rate",
  layer_attention_logit: "Attention logit",
  tokens_per_second: "Tokens/s",
  precision_gap: "FP8 gap",
};
const BESIDE = { loss: ["val_loss", "validation in orange"], lr: ["schedule", "applied in blue, the schedule in orange"] };
const UNDERFLOWS = { underflow: "Inputs and weights", gradient_underflow: "Gradients" };
const NO_FOCUS = { signal: null, limit: null };

let data = embedded;
const linked = new URLSearchParams(location.hash.slice(1)).get("layer");
const chosen = { zoom: null, line: "loss", log: null, underflow: null, map: null, layer: linked, focus: NO_FOCUS, incident: null };

function showTabs(id, names, current, key) {
  const tab = ([name, label]) => {
    const onclick = () => choose({ [key]: name, ...(key === "line" && { log: null }) });
    return element("button", { onclick, ariaPressed: String(name === current) }, label);
  };
  fill(id, [names, current], () => names.map(tab));
}

function showOptions(id, names, current, label) {
  fill(id, [names, isNarrow()], () => label(names).map((text, index) => element("option", { value: names[index] }, text)));
  byId(id).value = current;
}

// The narrowest of the views at hand that covers the zoom, and has what is wanted.
function viewWith(has = () => true) {
  const [low, high] = chosen.zoom ?? [-Infinity, Infinity];
  const covering = data.views.filter((view) => view.start - 0.5 <= low && high <= view.stop - 0.5 && has(view));
  return covering.sort((a, b) => a.stop - a.start - (b.stop - b.start))[0] ?? data.views[0];
}

function frameOf(view, maps) {
  const range = chosen.zoom ?? [data.steps[0] - 0.5, data.steps[1] - 0.5];
  const labels = [...new Set([...maps.flatMap((map) => map?.labels ?? []), ...view.precision.map(({ label }) => label)])];
  const names = labels.filter((label) => data.layer_names.includes(label));
  const letter = isNarrow() ? 6.1 : 6.9;
  const most = Math.floor(((isNarrow() ? 0.37 : 0.3) * byId("charts").clientWidth - 14) / letter);
  const short = new Map(shortNames(names, most).map((name, index) => [names[index], name]));
  const shortName = (label) => short.get(label) ?? (label.length > most ? label.replace("worst of ", "") : label);
  const longest = Math.max(labels.length || data.layers ? 10 : 6, ...labels.map((label) => shortName(label).length));
  const visible = ({ step }) => inRange(step, range);
  const standing = new Set(data.incidents.filter((card) => card.standing).map(({ number }) => number));
  const marks = view.marks.filter(visible).map((mark) => (standing.has(mark.number) ? { ...mark, outcome: "standing" } : mark));
  return { range, left: letter * longest + 14, right: 18, shortName, zoomTo, marks, notes: view.notes.filter(visible) };
}

function drawLine(frame, view, tabs, name) {
  const [beside, legend] = BESIDE[name] ?? [];
  const names = view.lines[beside]?.x.length ? [name, beside] : [name];
  const lines = names.map((name) => visiblePart({ name, ...view.lines[name] }, frame.range));
  const values = visibleValues(lines, frame.range);
  const canLog = values.some((value) => value > 0);
  const log = canLog && (chosen.log ?? wantsLog(values));
  showTabs("line-tabs", tabs, name, "line");
  Object.assign(byId("log"), { ariaPressed: String(log), disabled: !canLog });
  byId("reset").disabled = !chosen.zoom;
  const hints = [
    names[1] && legend,
    name === "layer_attention_logit" && "largest of the layers sampled",
    lines[0].width > 1 && name !== "layer_attention_logit" && `extremes of every ${grouped(lines[0].width)} steps`,
    log && values.some((value) => value <= 0) && "values up to 0 are left out",
    TOUCH ? "tap to zoom" : "drag to zoom",
  ];
  byId("line-hint").textContent = hints.filter(Boolean).join(" · ");
  fill("line-note", name === "lr" ? data.rate_note : "", prose);
  drawLines(isNarrow() ? { ...frame, left: 40 } : frame, lines, log, data.layer_names.length || isNarrow() ? 200 : 420);
}

function showLayer(frame) {
  const { layer } = chosen;
  showOptions("layer-name", [...new Set([...data.layer_names, layer])], layer, (names) => shortNames(names, isNarrow() ? 22 : 70));
  const view = viewWith(({ layers }) => Object.hasOwn(layers, layer));
  if (Object.hasOwn(view.layers, layer)) drawLayer(frame, view, view.layers[layer], data.signals, chosen.focus);
  else if (!data.layer_names.includes(layer)) clearLayer("The record holds no signals of this module.");
  else clearLayer(embedded.live ? "Loading…" : "A report holds only the worst layers. fp8guard serve shows every one.");
}

function drawCharts() {
  const view = viewWith();
  const lineTabs = Object.entries(LINES).filter(([name]) => data.views[0].lines[name]?.x.length || (name === "loss" && view.lines.loss));
  const line = (lineTabs.find(([name]) => name === chosen.line) ?? lineTabs[0])?.[0];
  const underflowTabs = Object.entries(UNDERFLOWS).filter(([name]) => view[name]);
  const preferred = chosen.underflow ?? (data.gradients_first ? "gradient_underflow" : "underflow");
  const underflow = view[preferred] ? preferred : underflowTabs[0]?.[0];
  const signal = chosen.map ?? data.first_map;
  const maps = { overflow: view.overflow, underflow: view[underflow], map: viewWith((one) => signal in one.maps).maps[signal] };
  const stepped = data.steps[1] > data.steps[0];
  const shown = { ...maps, map: stepped && signal, line, layer: stepped && chosen.layer !== null, precision: stepped && data.layers };
  for (const [id, present] of Object.entries(shown)) byId(`${id}-panel`).hidden = !present;
  const noTensors = Object.values(maps).some(Boolean) ? "" : "No FP8 tensor was measured in these steps.";
  byId("absent").textContent = stepped ? noTensors : "No step has been recorded yet.";

  const frame = frameOf(view, Object.values(maps));
  if (line) drawLine(frame, view, lineTabs, line);
  if (shown.layer) showLayer(frame);
  if (maps.overflow) {
    // A recipe with no stored scale fits the scale to each tensor and hardly ever clips, so its other maps lead.
    const ratio = maps.overflow.signal === "overflow_ratio";
    byId("overflow-panel").style.order = ratio ? 0 : 1;
    byId("overflow-hint").textContent = ratio ? "amax × scale ÷ the format's maximum; above 1 clips" : "share of sampled values that clipped";
  }
  if (maps.underflow) showTabs("underflow-tabs", underflowTabs, underflow, "underflow");
  if (shown.map) {
    byId("map-panel").classList.toggle("leads", data.map_leads);
    showOptions("map-signal", data.maps, signal, (names) => names.map(heading));
    byId("map-hint").textContent = maps.map ? data.signals[signal].meaning : signal in view.maps || !embedded.live ? "not measured in these steps" : "Loading…";
    byId("map").hidden = byId("map-legend").hidden = !maps.map;
  }
  const limitOf = (name) => data.incidents.find(({ signal, limit }) => signal === name && limit !== null)?.limit;
  for (const [id, map] of Object.entries(maps)) if (map) drawHeatmap(id, frame, map, { ...data.signals[map.signal], limit: limitOf(map.signal) });
  if (shown.precision) {
    const recipes = [...new Set(view.precision.flatMap(({ recipes }) => Object.keys(recipes ?? {})))];
    const keys = [swatch("", "its own recipe", "background: var(--fp8)"), swatch("", "BF16", "background: var(--bf16)")];
    if (recipes.length) keys.push(swatch("", `moved to ${recipes.join(", ")}`, "background: var(--recipe)"));
    byId("precision-hint").replaceChildren(...(view.precision.length ? keys : ["no layer was moved"]));
    drawPrecision(frame, view.precision.length ? view.precision : [{ label: "all layers", spans: [] }], data.steps);
  }
  if (data.audit?.plan) drawAudit(data.audit);
}

function choose(changes) {
  const asked = query();
  Object.assign(chosen, changes);
  drawCharts();
  if (embedded.live && asked !== query()) refresh();
}

function withinRun(range) {
  if (!range) return null;
  const middle = (range[0] + range[1]) / 2;
  const [low, high] = [Math.min(range[0], middle - 2), Math.max(range[1], middle + 2)];
  const zoom = [Math.max(low, data.steps[0] - 0.5), Math.min(high, data.steps[1] - 0.5)];
  return zoom[0] < zoom[1] ? zoom : null;
}

const zoomTo = (range) => choose({ zoom: withinRun(range) });

function zoomAround(step, factor) {
  const [low, high] = byId("line").frame.range;
  zoomTo([step - (high - low) / factor / 2, step + (high - low) / factor / 2]);
}

function bringIntoView(id) {
  const { top } = byId(id).getBoundingClientRect();
  if (top < 0 || top > innerHeight - 360) byId(id).scrollIntoView({ block: "start" });
}

function openLayer(layer, signal = null) {
  choose({ layer, focus: { signal, limit: null }, incident: null });
  bringIntoView("layer-panel");
}

function aimAt({ id, signal, limit }, layer) {
  return { layer: layer ?? null, focus: { signal, limit }, incident: id, ...(data.maps.includes(signal) && { map: signal }) };
}

const cardHandlers = {
  visit(incident, layer) {
    choose({ ...aimAt(incident, layer), zoom: withinRun(incident.around.map((step) => step - 0.5)) });
    bringIntoView("charts");
  },
  // Returns whether that showed anything new.
  select(incident, wasOpen) {
    if (!incident.layers.length || chosen.incident === incident.id) return false;
    choose(aimAt(incident, incident.layers[0]));
    if (wasOpen) bringIntoView("layer-panel");
    return true;
  },
};

function clickOnLine({ x, y, step }, byTouch) {
  const reach = byTouch ? MARK_SIZE : MARK_SIZE / 2;
  const distance = (mark) => Math.hypot(mark.x - x, mark.y - y);
  const [mark] = byId("line").marks.filter((mark) => distance(mark) <= reach).sort((a, b) => distance(a) - distance(b));
  const incident = mark && data.incidents.find(({ number }) => number === mark.number);
  if (mark?.others || (!mark && byTouch)) zoomAround(mark?.step ?? step, 5);
  if (!incident || mark.others) return;
  const card = byId(`incident-${mark.number}`);
  card.open = true;
  cardHandlers.select(incident, false);
  // Beside the charts only the list scrolls. Below them, a layer's charts are the nearer answer.
  const list = card.closest(".scroll");
  if (list.scrollHeight > list.clientHeight) list.scrollTop = card.offsetTop;
  else if (!incident.layers.length) card.scrollIntoView({ block: "nearest" });
}

function show() {
  showSummary(data);
  showIncidents(data, cardHandlers);
  byId("audit").hidden = !data.audit?.plan;
  const layerButton = (name) => element("button", { className: "link", onclick: () => openLayer(name) }, ...breakable(name));
  if (data.audit?.plan) ifChanged("audit", data.audit, () => showAudit(data.audit, layerButton));
  // Redrawing would end a drag. The text never waits, since a menu or another window can swallow the release.
  if (window.Plotly && !dragging) ifChanged("charts", [data.views, data.steps, data.layers, data.audit, data.verdict.tone], drawCharts);
}

let timer;
let newestRequest = 0;
let press = null;
let dragging = false;

function query() {
  const [low, high] = chosen.zoom ?? [];
  return new URLSearchParams({
    ...(chosen.zoom && { start: Math.max(0, Math.floor(low)), stop: Math.ceil(high) + 1 }),
    ...(chosen.layer !== null && { layer: chosen.layer }),
    ...(chosen.map !== null && { signal: chosen.map }),
  }).toString();
}

async function fetchData() {
  const response = await fetch(`data.json${query() && "?"}${query()}`, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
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
  } else {
    data = fresh;
    chosen.zoom = withinRun(chosen.zoom); // a new run in the directory may not reach it
    show();
  }
}

byId("log").onclick = () => choose({ log: byId("log").ariaPressed !== "true" });
byId("reset").onclick = () => zoomTo(null);
byId("layer-close").onclick = () => choose({ layer: null, incident: null });
byId("layer-name").onchange = ({ target }) => choose({ layer: target.value });
byId("map-signal").onchange = ({ target }) => choose({ map: target.value });
// Plotly covers the page while a button is down, and the click that it then sends on lacks a touch's place.
byId("charts").addEventListener("pointerdown", (event) => ([press, dragging] = [event, event.button === 0]), true);
for (const type of ["pointerup", "pointercancel", "contextmenu", "blur"]) addEventListener(type, () => (dragging = false));
addEventListener("pointermove", ({ buttons }) => (dragging &&= buttons > 0));
byId("back").hidden = !(embedded.live && /\/runs\/[^/]+\/$/.test(location.pathname));
byId("charts").addEventListener("click", ({ target }) => {
  const [chart, down] = [target.closest(".js-plotly-plot"), press];
  press = null;
  if (!chart || !down) return;
  const place = placeOf(chart, down);
  const layer = chart.layerAt?.(place);
  if (chart.id === "line") clickOnLine(place, down.pointerType === "touch");
  else if (data.layer_names.includes(layer)) openLayer(layer, chart.signal);
}, true);
show();
addEventListener("DOMContentLoaded", () => {
  show();
  onThemeChange(drawCharts);
  onWidthChange(drawCharts);
  if (embedded.live) timer = setTimeout(refresh, linked ? 0 : REFRESH_MS);
});
