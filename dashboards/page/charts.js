// The charts of a run. Each takes a `frame`: the step range, the incident marks and the left margin.

const ROW_HEIGHT = 14;
const LONGEST_BRIDGE = 8;
const TONES = { recovered: "good", quiet: "neutral", commanded: "neutral", raised: "warn", ongoing: "warn", unresolved: "warn", stopped: "bad" };
const RATIO = {
  place: (value) => Math.min(Math.max(Math.log2(value), 0), 8) / 8,
  stops: [[0, "calm"], [0.125, "calm"], [0.3, "mild"], [0.5, "high"], [1, "peak"]],
  ticks: { tickvals: [0, 0.5, 1], ticktext: ["≤1", "16", "≥256"] },
  show: (value) => (value === Infinity ? "inf" : value >= 1e4 ? value.toExponential(2) : String(value)),
};
const SHARE = {
  place: Math.sqrt,
  stops: [[0, "calm"], [0.14, "calm"], [0.32, "mild"], [0.65, "high"], [1, "peak"]],
  ticks: { tickvals: [0, 0.5, 1], ticktext: ["0", "25%", "100%"] },
  show: (value) => `${Number((100 * value).toPrecision(3))}%`,
};

const stepsText = (start, stop) =>
  stop - start > 1 ? `steps ${grouped(start)} to ${grouped(stop - 1)}` : `step ${grouped(start)}`;

// Names differ at their ends, so a long one loses its start.
function shortened(name, frame) {
  const most = Math.floor((frame.left - 8) / 6.4);
  return literal(name.length > most ? `…${name.slice(1 - most)}` : name);
}

function drawOnSteps(id, frame, traces, height, layout) {
  // One trace for all the rules: plotly's shapes are too slow by the hundred.
  const rules = {
    x: frame.marks.flatMap(({ step }) => [step, step, null]),
    y: frame.marks.flatMap(() => [0, 1, null]),
    yaxis: "y2",
    mode: "lines",
    hoverinfo: "skip",
    opacity: 0.5,
    line: { color: colour("soft"), width: 1, dash: "2px,3px" },
  };
  const ruled = id === "line" && frame.marks.length <= 40;
  const few = frame.range[1] - frame.range[0] < 10;
  return plot(byId(id), ruled ? [...traces, rules] : traces, {
    height: height + 28,
    margin: { l: frame.left, r: 62, t: 6, b: 22, autoexpand: false },
    hovermode: "closest",
    xaxis: axis({ range: [...frame.range], showgrid: false, ticks: "", tickformat: ",d", ...(few && { dtick: 1 }) }),
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    ...layout,
  });
}

function rowAxis(labels) {
  const range = [labels.length - 0.5, -0.5];
  const tickvals = labels.map((_, row) => row);
  return axis({ range, tickvals, ticktext: labels.map((label) => `${label}\u00a0`), ticks: "", showgrid: false, fixedrange: true });
}

function visibleValues(lines, [low, high]) {
  return lines.flatMap(({ x, y }) => y.filter((value, i) => value !== null && x[i] >= low && x[i] <= high));
}

// On a linear axis, one huge spike flattens all the rest.
function wantsLog(lines, range) {
  const values = visibleValues(lines, range).sort((a, b) => a - b);
  return values[0] > 0 && values.at(-1) > 10 * values[values.length >> 1];
}

function valueAxis(lines, range, log) {
  let values = visibleValues(lines, range);
  if (log) values = values.filter((value) => value > 0).map(Math.log10);
  const [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 1];
  const span = high - low || Math.abs(high) || 1;
  // The room at the top is for the incident marks.
  const padded = [low - 0.05 * span, high + 0.2 * span];
  return axis({ type: log ? "log" : "linear", range: padded, fixedrange: true, nticks: 6 });
}

function incidentTrace(marks) {
  const roomy = marks.length <= 40;
  return {
    name: "incidents",
    x: marks.map(({ step }) => step),
    y: marks.map(() => 0.95),
    yaxis: "y2",
    mode: roomy ? "markers+text" : "markers",
    cliponaxis: false,
    text: marks.map(({ number }) => String(number)),
    textfont: { color: colour("card"), size: 10 },
    marker: { size: roomy ? 19 : 6, opacity: 1, color: marks.map(({ outcome }) => colour(TONES[outcome])) },
    customdata: marks.map(({ number }) => number),
    hoverinfo: "text",
    hovertext: marks.map(({ step, rule, actions, outcome, others }) => {
      const more = others ? `<br>and ${grouped(others)} more incidents` : "";
      return `<b>step ${grouped(step)}: ${literal(rule)}</b><br>${literal(actions.join(", "))}; ${outcome}${more}`;
    }),
  };
}

function drawLines(frame, lines, log, height) {
  const traces = lines.map(({ name, x, y }, index) => ({
    name,
    x,
    y,
    mode: x.length < 100 ? "lines+markers" : "lines",
    line: { color: colour(index ? "second" : "line"), width: 1.4 },
    marker: { size: 4 },
    hovertemplate: `step %{x:,d}<br>${name} %{y:.5~g}<extra></extra>`,
  }));
  const { nonfinite } = lines[0];
  const broken = {
    name: "not finite",
    x: nonfinite,
    y: nonfinite.map(() => 0.84),
    yaxis: "y2",
    mode: "markers",
    marker: { symbol: "x", size: 8, color: colour("bad") },
    hovertemplate: "step %{x:,d}<br>NaN or Inf<extra></extra>",
  };
  const yaxis = valueAxis(lines, frame.range, log);
  return drawOnSteps("line", frame, [...traces, broken, incidentTrace(frame.marks)], height, { yaxis });
}

// Layers are sampled in turn. Filling the short waits with the calmer neighbour keeps peaks as narrow as they were.
function bridged(row) {
  const filled = [...row];
  let last = -Infinity;
  row.forEach((value, bin) => {
    if (value === null) return;
    if (bin - last <= LONGEST_BRIDGE) filled.fill(Math.min(value, row[last]), last + 1, bin);
    last = bin;
  });
  return filled;
}

// Where a cell is narrower than a pixel, a heatmap may drop it. These marks cannot be dropped.
function peakTrace({ x, z, colorscale }) {
  const cells = z.flatMap((line, row) => line.flatMap((value, bin) => (value >= 0.5 ? [{ value, row, bin }] : [])));
  const line = { width: 2, color: cells.map(({ value }) => value), colorscale, cmin: 0, cmax: 1 };
  return {
    x: cells.map(({ bin }) => (x[bin] + x[bin + 1]) / 2),
    y: cells.map(({ row }) => row),
    mode: "markers",
    hoverinfo: "skip",
    marker: { symbol: "line-ns", size: 9, line },
  };
}

function drawHeatmap(id, frame, { signal, labels, blamed, others, edges, values }) {
  const scale = signal === "overflow_ratio" ? RATIO : SHARE;
  const numbers = values.map((row) => row.map((value) => (value === "inf" ? Infinity : value)));
  const layer = (row, bin) => (row === labels.length - 1 && others[bin]) || labels[row];
  const hover = (value, row, bin) =>
    `<b>${literal(layer(row, bin))}</b><br>${stepsText(edges[bin], edges[bin + 1])}<br>${signal} ${scale.show(value)}`;
  const height = Math.max(labels.length * ROW_HEIGHT, 56);
  const trace = {
    type: "heatmap",
    x: edges.map((step) => step - 0.5),
    y: [...labels.keys(), labels.length].map((row) => row - 0.5),
    z: (scale === SHARE ? numbers.map(bridged) : numbers).map((row) => row.map((value) => (value === null ? null : scale.place(value)))),
    text: numbers.map((line, row) => line.map((value, bin) => (value === null ? "not sampled" : hover(value, row, bin)))),
    hoverinfo: "text",
    hoverongaps: false,
    zmin: 0,
    zmax: 1,
    ygap: 1,
    colorscale: scale.stops.map(([at, name]) => [at, colour(name)]),
    colorbar: { ...scale.ticks, thickness: 8, outlinewidth: 0, x: 1, xpad: 8, ypad: 6 },
  };
  const strong = (label) => `<span style="color:${colour("ink")}"><b>${label}</b></span>`;
  const names = labels.map((label, row) => (blamed[row] ? strong : String)(shortened(label, frame)));
  const cramped = byId("charts").clientWidth - frame.left < 2.5 * edges.length;
  return drawOnSteps(id, frame, cramped ? [trace, peakTrace(trace)] : [trace], height, { yaxis: rowAxis(names) });
}

function drawPrecision(frame, rows, [start, stop]) {
  const bars = (name, spans) => ({
    type: "bar",
    name,
    orientation: "h",
    y: spans.map(({ row }) => row),
    base: spans.map(({ from }) => from - 0.5),
    x: spans.map(({ from, to }) => to - from),
    width: 0.8,
    // The outline keeps a short stay visible in a long run.
    marker: { color: colour(name.toLowerCase()), line: { color: colour(name.toLowerCase()), width: 1 } },
    hoverinfo: name === "BF16" ? "text" : "skip",
    hovertext: spans.map(({ row, from, to }) => `<b>${literal(rows[row].label)}</b><br>${name}, ${stepsText(from, to)}`),
  });
  const fp8 = rows.map((_, row) => ({ row, from: start, to: stop }));
  const bf16 = rows.flatMap(({ spans }, row) => spans.map(([from, to]) => ({ row, from, to })));
  return drawOnSteps("precision", frame, [bars("FP8", fp8), bars("BF16", bf16)], rows.length * (ROW_HEIGHT + 3), {
    barmode: "overlay",
    yaxis: rowAxis(rows.map(({ label }) => shortened(label, frame))),
  });
}
