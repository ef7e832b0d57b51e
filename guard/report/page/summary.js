// The text of a run's page: the banner, the figures and the incidents' cards.

const OPEN_AT_FIRST = 3;
const rendered = new Map();
const openCards = new Map();

// Redrawing what has not changed would drop the reader's selection, focus and hover.
function ifChanged(key, value, render) {
  const text = JSON.stringify(value);
  if (rendered.get(key) !== text) render();
  rendered.set(key, text);
}

const fill = (id, value, build) => ifChanged(id, value, () => byId(id).replaceChildren(...build(value)));
const dated = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "long" }).format;
const moment = (seconds) => dated(seconds * 1000);

function showSummary(data) {
  const { tone, title, message, notes } = data.verdict;
  document.title = `${title} · ${data.run} · fp8guard`;
  byId("verdict").className = tone;
  const clock = `${embedded.live ? "Live, updated" : "Report of"} ${moment(data.time)}`;
  const texts = { name: data.run, about: data.about.join(" · "), clock, status: title, message, judging: data.judging };
  for (const [id, text] of Object.entries(texts)) fill(id, text, breakable);
  fill("findings", notes, terms);
  fill("figures", data.figures, (figures) => figures.map(figureTile));
  byId("checkpoints").hidden = !data.checkpoints.length;
  fill("checkpoint-list", data.checkpoints, (checkpoints) => checkpoints.map(checkpointRow));
}

function checkpointRow({ step, verdict, reason, writer, path, time }) {
  const tone = { good: "good", bad: "bad" }[verdict] ?? "warn";
  return element(
    "p",
    { className: "checkpoint" },
    element("b", {}, `Step ${grouped(step)}`),
    element("span", { className: `status ${tone}` }, verdict),
    element("span", { className: "reason" }, reason),
    element("code", {}, path),
    element("time", {}, `${writer}, ${moment(time)}`),
  );
}

// `visit(card, layer)` zooms to the incident and opens that layer, and `select(card)` only opens its first.
function incidentCard(incident, position, { visit, select }) {
  const { id, number, title, lines, journal, outcome, ending, standing, time, around, layers, origin } = incident;
  const summary = element(
    "summary",
    {},
    element("span", { className: "number" }, String(number)),
    element("b", {}, ...breakable(title)),
    element("span", { className: "outcome" }, ending),
  );
  const zoom = element("button", { onclick: () => visit(incident, layers[0]), disabled: around[0] >= around[1] }, "Zoom to it");
  const chip = (layer) => {
    const properties = { className: layer === origin ? "chip origin" : "chip", onclick: () => visit(incident, layer) };
    return element("button", properties, ...breakable(layer === origin ? `▶ ${layer}` : layer));
  };
  const footer = element("footer", {}, zoom, ...layers.map(chip), element("time", {}, time ? moment(time) : ""));
  const raw = element("details", { className: "journal", hidden: !journal.length }, element("summary", {}, "Journal"));
  raw.append(...journal.map((line) => element("p", {}, line)));
  const properties = { id: `incident-${number}`, className: `incident ${standing ? "standing" : outcome}`, open: openCards.get(id) ?? position < OPEN_AT_FIRST };
  const card = element("details", properties, summary, element("dl", {}, ...terms(lines)), footer, raw);
  card.ontoggle = () => openCards.set(id, card.open);
  // The first click on an open card shows its layer, and the second closes the card.
  summary.onclick = (event) => {
    if (select(incident, card.open) && card.open) event.preventDefault();
  };
  return card;
}

function showIncidents(data, handlers) {
  fill("incidents", data.incidents, (incidents) => incidents.map((one, position) => incidentCard(one, position, handlers)));
  byId("incident-hint").textContent = data.incidents.length > 1 ? "newest first" : "";
  const unlisted = data.unlisted ? `fp8guard explain also lists the ${grouped(data.unlisted)} before these.` : "";
  byId("unlisted").textContent = data.incidents.length ? unlisted : "No rule has fired.";
  byId("idle").hidden = !data.idle_rules.length;
  fill("idle-rules", data.idle_rules.join(", "), breakable);
  byId("earlier").hidden = !data.earlier;
  if (!data.earlier) return;
  const count = data.earlier.length;
  byId("earlier-title").textContent = `An earlier run in this directory: ${count || "no"} incident${count === 1 ? "" : "s"}`;
  fill("earlier-list", data.earlier, (lines) => lines.map((line) => element("p", {}, ...breakable(line))).reverse());
}
