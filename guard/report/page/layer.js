// One layer: a small chart for each signal that the record holds of it, with the guard's actions marked.

const KIND_COLOURS = { input: "line", weight: "second", grad_output: "recipe" };
const DASHES = ["solid", "5px,2px", "1px,2px"];
const LAYER_HEIGHT = 122;
const LABEL_ROOM = 20;

const curveName = ({ kind, part }) => (part ? `${kind} (${part})` : kind);
const kindColour = (kind) => colour(KIND_COLOURS[kind] ?? "neutral");
const spoken = (signal) => signal.replace(/^layer_/, "").replaceAll("_", " ");
const heading = (signal) => spoken(signal).replace(/^./, (letter) => letter.toUpperCase());

// Actions at one place share a label. Labels take two lanes, and one that finds no room joins the last.
function actionLabels(actions, frame, width) {
  const labels = [];
  const spell = ({ words }) => [...words].slice(0, 3).join(", ") + (words.size > 3 ? "…" : "");
  const half = (text) => 2.9 * text.length + 3;
  for (const { step, label } of actions) {
    const x = pixelOf(step, frame, width);
    const crowded = (lane) => labels.some((other) => other.lane === lane && x - other.x < half(spell(other)) + 2 * half(label));
    const lane = [0, 1].find((lane) => !crowded(lane));
    if (lane === undefined || x - labels.at(-1)?.x < 12) labels.at(-1).words.add(label);
    else labels.push({ step, x, lane, words: new Set([label]) });
  }
  return labels.map((label) => {
    const text = spell(label);
    return { ...label, text, side: label.x + half(text) > width + 14 ? "left" : "center" };
  });
}

function actionTraces(actions, frame, width) {
  const labels = actionLabels(actions, frame, width);
  const hovers = actions.map(({ text }) => wrapped(text));
  return [
    rulers(actions.map(({ step }) => ({ x: [step, step], y: [LABEL_ROOM, LAYER_HEIGHT] })), { dash: "2px,3px" }),
    signTrace("actions", actions.map(({ step }) => step), LABEL_ROOM, { symbol: "triangle-down", size: 7, color: colour("ink") }, hovers),
    {
      x: labels.map(({ step }) => step),
      y: labels.map(({ lane }) => LABEL_ROOM - 10 * (lane + 1)),
      yaxis: "y2",
      mode: "text",
      cliponaxis: false,
      text: labels.map(({ text }) => literal(text)),
      textposition: labels.map(({ side }) => `middle ${side}`),
      textfont: { color: colour("ink"), size: 10 },
      hoverinfo: "skip",
    },
  ];
}

function switchedTraces(switched) {
  return Object.entries(switched).map(([name, spans]) => ({
    x: spans.flatMap(([from, to]) => [from, from, to, to, from].map((step) => step - 0.5).concat(null)),
    y: spans.flatMap(() => [LABEL_ROOM, LAYER_HEIGHT, LAYER_HEIGHT, LABEL_ROOM, LABEL_ROOM, null]),
    yaxis: "y2",
    mode: "none",
    fill: "toself",
    fillcolor: precisionColour(name),
    opacity: 0.14,
    hoverinfo: "skip",
  }));
}

function drawSignal(node, frame, { signal, curves, sampled, limit }, { width, actions, switched }, view) {
  const stepAt = (bin) => view.start + width * bin + (Math.min(width, view.stop - view.start - width * bin) - 1) / 2;
  const points = curves.map(({ values }) => values.map((value, bin) => ({ bin, x: stepAt(bin), y: asNumber(value) })));
  const shown = points.flat().filter(({ x, y }) => y !== null && inRange(x, frame.range));
  const finite = shown.map(({ y }) => y).filter(Number.isFinite);
  const positive = finite.filter((value) => value > 0);
  const log = finite.every((value) => value >= 0) && positive.length > finite.length / 2 && Math.max(...positive) > 50 * Math.min(...positive);
  const traces = curves.map((curve, index) => {
    const kept = points[index].filter(({ y }) => !sampled || y !== null);
    const part = curves.slice(0, index).filter(({ kind }) => kind === curve.kind).length;
    const stepsOf = (bin) => stepsText(view.start + width * bin, Math.min(view.stop, view.start + width * (bin + 1)));
    return {
      name: curveName(curve),
      x: kept.map(({ x }) => x),
      y: kept.map(({ y }) => (Number.isFinite(y) && (y > 0 || !log) ? y : null)),
      mode: sampled || kept.filter(({ y }) => y !== null).length < 30 ? "lines+markers" : "lines",
      line: { color: kindColour(curve.kind), width: 1.3, dash: DASHES[part] },
      marker: { size: 3 },
      hoverinfo: "text",
      hovertext: kept.map(({ bin, y }) => `${stepsOf(bin)}<br>${literal(curveName(curve))}: ${y === null ? "" : reading(y, 4)}`),
    };
  });
  const stepsWhere = (test) => [...new Set(shown.filter(({ y }) => test(y)).map(({ x }) => Math.round(x)))];
  const zeros = log ? stepsWhere((value) => value === 0) : [];
  const threshold = limit !== null && (limit > 0 || !log) ? [limit] : [];
  const marked = actions.filter(({ step }) => inRange(step, frame.range));
  const beside = [
    ...threshold.map((y) => ({ x: frame.range, y: [y, y], mode: "lines", hoverinfo: "skip", line: { color: colour("bad"), width: 1, dash: "5px,3px" } })),
    ...switchedTraces(switched),
    crosses(stepsWhere((value) => !Number.isFinite(value)), LABEL_ROOM + 10, "infinite"),
    signTrace("zero", zeros, LAYER_HEIGHT - 3, { symbol: "circle-open", size: 5, color: colour("soft") }, ["zero"]),
    ...actionTraces(marked, frame, plotWidth(node, frame)),
  ];
  const yaxis = valueAxis([...finite, ...threshold], { log, above: (LABEL_ROOM + 4) / LAYER_HEIGHT, count: 4 });
  drawOnSteps(node, frame, [...traces, ...beside], LAYER_HEIGHT, { yaxis });
}

// A signal that never moved, such as a format's bits, needs no chart.
function constantOf(curves) {
  const values = new Set(curves.flatMap(({ values }) => values.filter((value) => value !== null)));
  return values.size === 1 ? asNumber([...values][0]) : null;
}

// Under a recipe with no stored scale, even the amax is only sampled.
const hasGaps = (curves) => curves.some(({ values }) => values.filter((value, bin) => value !== null && values[bin + 1] === null).length > 2);

function signalBox(signal, { meaning, sampled }) {
  const title = element("h3", {}, heading(signal), element("span", { className: "hint" }, sampled ? "sampled" : ""));
  const box = element("section", {}, title, element("p", { className: "hint" }, meaning), element("div", { className: "plot" }));
  box.dataset.signal = signal;
  return box;
}

function layerKeys(layer, limit) {
  const curves = Object.values(layer.signals).flat();
  const kinds = [...new Set(curves.map(({ kind }) => kind))];
  const parts = [...new Set(curves.map(({ part }) => part).filter(Boolean))];
  return [
    ...kinds.map((kind) => swatch("stroke", kind, `background: ${kindColour(kind)}`)),
    ...(parts.length > 1 ? [element("span", { className: "key" }, `${parts[0]} solid, ${parts.slice(1, 3).join(" and ")} broken`)] : []),
    ...Object.keys(layer.switched).map((name) => swatch("wash", `in ${name.toUpperCase()}`, `background: ${precisionColour(name)}`)),
    ...(limit === null ? [] : [swatch("stroke", "the rule's limit", "background: var(--bad)")]),
    ...(layer.width > 1 ? [element("span", { className: "key" }, `worst of every ${grouped(layer.width)} steps`)] : []),
  ];
}

// `focus` is the signal that the reader came for, which leads, and the limit that it crossed.
function drawLayer(frame, view, layer, known, focus) {
  const names = Object.keys(layer.signals).sort((a, b) => (b === focus.signal) - (a === focus.signal));
  const constant = names.filter((name) => name !== focus.signal && constantOf(layer.signals[name]) !== null);
  const charted = names.filter((name) => !constant.includes(name));
  const grid = byId("layer-signals");
  const boxes = new Map([...grid.children].map((box) => [box.dataset.signal, box]));
  if (charted.join() !== [...boxes.keys()].join()) {
    for (const [name, box] of boxes) if (!charted.includes(name)) Plotly.purge(box.lastChild);
    grid.replaceChildren(...charted.map((name) => boxes.get(name) ?? signalBox(name, known[name])));
  }
  charted.forEach((signal, index) => {
    const limit = signal === focus.signal ? focus.limit : null;
    const own = { signal, curves: layer.signals[signal], sampled: known[signal].sampled || hasGaps(layer.signals[signal]), limit };
    drawSignal(grid.children[index].lastChild, { ...frame, left: 50, right: 14 }, own, layer, view);
  });
  byId("layer-legend").replaceChildren(...layerKeys(layer, charted.includes(focus.signal) ? focus.limit : null));
  const facts = constant.map((name) => `${spoken(name)} ${reading(constantOf(layer.signals[name]))}`);
  const none = names.length ? "" : "Nothing was measured of this layer in these steps.";
  const away = (layer.switched.bf16 ?? []).filter(([from, to]) => to > frame.range[0] && from < frame.range[1]);
  const stays = away.length > 2 ? "in the shaded steps" : `in ${away.map(([from, to]) => stepsText(from, to)).join(" and ")}`;
  const why = away.length ? `This layer ran in BF16 ${stays}, where it has no FP8 cast to measure.` : "";
  const unchanged = facts.length ? `Unchanged in these steps: ${facts.join(", ")}.` : "";
  byId("layer-note").textContent = [why || none, unchanged].join(" ").trim();
}

function clearLayer(note) {
  for (const box of byId("layer-signals").children) Plotly.purge(box.lastChild);
  for (const id of ["layer-signals", "layer-legend"]) byId(id).replaceChildren();
  byId("layer-note").textContent = note;
}
