// One tensor signal over layers and steps.

const ALARM = (calm, mild, high) => [[0, "calm"], [calm, "calm"], [mild, "mild"], [high, "high"], [1, "peak"]];
const RATIO = {
  place: (value) => Math.min(Math.max(Math.log2(value), 0), 8) / 8,
  stops: ALARM(0.125, 0.3, 0.5),
  ends: ["≤1", "≥256"],
  show: (value) => (value >= 1e4 && value < Infinity ? value.toExponential(2) : reading(value)),
};
const SHARE = { place: Math.sqrt, stops: ALARM(0.14, 0.32, 0.65), ends: ["0", "100%"], show: percent };
const SCALES = { overflow_ratio: RATIO, overflow_fraction: SHARE, underflow_fraction: SHARE };

const asNumber = (value) => (value === "inf" ? Infinity : value === "-inf" ? -Infinity : value);

// No threshold holds for every model, so other signals get no alarm colours: only the worse end is darker.
function spreadScale(values, lowIsWorst, limit) {
  const finite = values.filter(Number.isFinite).sort((a, b) => a - b);
  const usual = finite[finite.length >> 1] ?? 0;
  // It reaches past a limit that a rule has seen crossed, or else well past the usual value, so that a calm run looks calm.
  const reached = lowIsWorst ? (limit > 0 ? [limit / 2, 2 * limit] : [usual / 4]) : limit > 0 ? [limit / 8, 2 * limit] : [usual / 4, 4 * usual];
  const [low, high] = [Math.min(finite[0] ?? 0, ...reached), Math.max(finite.at(-1) ?? 0, ...reached)];
  const warp = low > 0 && high > 30 * low ? Math.log : (value) => value;
  const share = (value) => (high > low ? Math.min(1, Math.max(0, (warp(value) - warp(low)) / (warp(high) - warp(low)))) : Number(!Number.isFinite(value)));
  const ends = [low, high].map((value) => reading(value));
  return {
    place: lowIsWorst && high > low ? (value) => 1 - share(value) : share,
    stops: [[0, "calm"], [0.5, "shade"], [1, "deep"]],
    ends: lowIsWorst ? ends.reverse() : ends,
    show: reading,
  };
}

// Layers are sampled in turn. A wait takes its calmer neighbour's colour, so peaks stay as narrow as they were.
function bridged(row, reach, usual, isAway) {
  const filled = [...row];
  const samples = [-1, ...row.flatMap((value, bin) => (value === null ? [] : [bin])), row.length];
  if (samples.length === 2) return filled;
  samples.slice(1).forEach((next, index) => {
    const last = samples[index];
    if (next - last > reach) return;
    // After the last sample, the one before it stands in, or a lasting fault would seem to have ended.
    const value = Math.min(row[last] ?? usual, row[next] ?? row[samples[index - 1]] ?? usual);
    // Some signals go on while their layer is in BF16, and those have samples there.
    const goesOn = [last, next].every((bin) => bin < 0 || bin >= row.length || isAway(bin));
    for (let bin = last + 1; bin < next; bin++) if (goesOn || !isAway(bin)) filled[bin] = value;
  });
  return filled;
}

// Where a cell is narrower than a pixel, a heatmap may drop it. These marks cannot be dropped.
function peakTrace({ x, colorscale }, placed) {
  const cells = placed.flatMap((line, row) => line.flatMap((value, bin) => (value >= 0.5 ? [{ value, row, bin }] : [])));
  const narrow = cells.filter(({ value, row, bin }) => [-1, 1].every((side) => !(placed[row][bin + side] > value - 0.25)));
  const line = { width: 2, color: narrow.map(({ value }) => value), colorscale, cmin: 0, cmax: 1 };
  return {
    x: narrow.map(({ bin }) => (x[bin] + x[bin + 1]) / 2),
    y: narrow.map(({ row }) => row),
    mode: "markers",
    hoverinfo: "skip",
    marker: { symbol: "line-ns", size: 9, line },
  };
}

function showLegend(id, scale, { origins }) {
  const gradient = scale.stops.map(([at, name]) => `var(--${name}) ${100 * at}%`).join(",");
  const ramp = element("span", { className: "ramp", style: `background: linear-gradient(to right, ${gradient})` });
  const keys = [element("span", { className: "key" }, scale.ends[0], ramp, scale.ends[1]), swatch("unmeasured", "not measured")];
  keys.unshift(element("span", { className: "key lead" }, `${TOUCH ? "tap" : "click"} a row to open its layer`));
  if (origins.includes(true)) keys.push(element("span", { className: "key origin" }, "▶ where an incident began"));
  byId(`${id}-legend`).replaceChildren(...keys);
}

function rowLabel(label, { blamed, origins }, row, frame) {
  const name = literal(frame.shortName(label));
  if (origins[row]) return `<span style="color:${colour("bad")}"><b>▶${name}</b></span>`;
  return blamed[row] ? `<span style="color:${colour("ink")}"><b>${name}</b></span>` : name;
}

function drawHeatmap(id, frame, map, { worst, limit }) {
  const { signal, labels, others, edges, reach, bf16 } = map;
  const node = byId(id);
  const numbers = map.values.map((row) => row.map(asNumber));
  const scale = SCALES[signal] ?? spreadScale(numbers.flat(), worst === "low", limit);
  const placed = numbers.map((row) => row.map((value) => (value === null ? null : scale.place(value))));
  const measured = placed.flat().filter((value) => value !== null).sort((a, b) => a - b);
  const isAway = (row) => (bin) => bf16[row].some(([from, to]) => from <= edges[bin] && edges[bin + 1] <= to);
  const z = placed.map((line, row) => bridged(line, reach, measured[(measured.length - 1) >> 1], isAway(row)));
  const layer = (row, bin) => (row === labels.length - 1 && others[bin]) || labels[row];
  const hover = (value, row, bin) => {
    const name = value === null ? labels[row] : layer(row, bin);
    const said = value === null ? "between samples" : `${literal(signal)} ${scale.show(value)}`;
    return `<b>${literal(name)}</b><br>${stepsText(edges[bin], edges[bin + 1])}<br>${said}`;
  };
  const height = Math.max(labels.length * ROW_HEIGHT, 42);
  const pitch = height / labels.length;
  const trace = {
    type: "heatmap",
    x: edges.map((step) => step - 0.5),
    y: [...labels.keys(), labels.length].map((row) => row - 0.5),
    z,
    text: numbers.map((line, row) => line.map((value, bin) => hover(value, row, bin))),
    hoverinfo: "text",
    hoverongaps: false,
    zmin: 0,
    zmax: 1,
    showscale: false,
    colorscale: scale.stops.map(([at, name]) => [at, colour(name)]),
  };
  node.layerAt = ({ y, step }) => {
    const bin = Math.min(edges.length - 2, Math.max(0, edges.findLastIndex((edge) => edge - 0.5 <= step)));
    return layer(Math.floor(y / pitch), bin);
  };
  node.signal = signal;
  // The hatching is the chart's background, and shows wherever there is no cell.
  node.style.backgroundPosition = `${frame.left}px ${TOP}px`;
  node.style.backgroundSize = `${plotWidth(node, frame) - 1}px ${height - 1}px`;
  const between = labels.slice(1).map((_, row) => ({ x: frame.range, y: [pitch * (row + 1), pitch * (row + 1)] }));
  const cramped = plotWidth(node, frame) < 2.5 * edges.length;
  const traces = [trace, rulers(between, { color: colour("card") }), ...(cramped ? [peakTrace(trace, placed)] : [])];
  drawOnSteps(node, frame, traces, height, { yaxis: rowAxis(labels.map((label, row) => rowLabel(label, map, row, frame))) });
  showLegend(id, scale, map);
}
