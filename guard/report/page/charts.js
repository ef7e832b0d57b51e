// The charts over steps. Each takes a `frame`: the step range, the margins and the marks.

const ROW_HEIGHT = 14;
const TOP = 6;
const BOTTOM = 22;
const MARK_SIZE = 21;
const MARK_LANES = 3;
const TONES = { recovered: "good", quiet: "neutral", commanded: "bf16", ongoing: "warn", unresolved: "warn", raised: "warn", standing: "warn", stopped: "bad" };

// A replay lays the runs of one log end to end, and shows each under its own numbers.
const ownStep = (step) => step - (embedded.restarts.findLast(([from]) => from <= step)?.[1] ?? 0);
const stepsText = (start, stop) =>
  stop - start > 1 ? `steps ${grouped(ownStep(start))} to ${grouped(ownStep(stop - 1))}` : `step ${grouped(ownStep(start))}`;
const plotWidth = (node, frame) => node.clientWidth - frame.left - frame.right;
const pixelOf = (step, { range: [low, high] }, width) => (width * (step - low)) / (high - low);
const inRange = (step, [low, high]) => step >= low && step <= high;

function stepAxis({ range }, width) {
  const [low, high] = range;
  const count = Math.max(2, Math.floor(width / (7 * grouped(Math.round(high)).length + 22)));
  const runs = [[-Infinity, 0], ...embedded.restarts];
  const tickvals = runs.flatMap(([from, shift], index) => {
    const to = runs[index + 1]?.[0] ?? Infinity;
    const own = roundNumbers(low - shift, high - shift, count).filter(Number.isInteger);
    // The last tick of a run must leave room for the first of the next.
    return own.map((step) => step + shift).filter((step) => step >= from && step < to - (high - low) / count / 2);
  });
  return axis({ range: [...range], showgrid: false, ticks: "", tickvals, ticktext: tickvals.map((step) => grouped(ownStep(step))) });
}

// `yaxis2` counts pixels from the top, for what is placed beside the data.
function drawOnSteps(node, frame, traces, height, layout) {
  node.frame = frame;
  plot(node, traces, {
    height: height + TOP + BOTTOM,
    margin: { l: frame.left, r: frame.right, t: TOP, b: BOTTOM, autoexpand: false },
    hovermode: "closest",
    xaxis: stepAxis(frame, plotWidth(node, frame)),
    yaxis2: { overlaying: "y", range: [height, 0], visible: false, fixedrange: true },
    ...layout,
  });
  onZoom(node, frame.zoomTo);
}

// Where in a chart a click fell: at which step, and how many pixels into the plot.
function placeOf(node, { clientX, clientY }) {
  const box = node.getBoundingClientRect();
  const [x, y] = [clientX - box.left - node.frame.left, clientY - box.top - TOP];
  const [low, high] = node.frame.range;
  return { x, y, step: low + ((high - low) * x) / plotWidth(node, node.frame) };
}

// One trace for them all: plotly's shapes are too slow by the hundred.
function rulers(segments, line) {
  const x = segments.flatMap(({ x }) => [...x, null]);
  const y = segments.flatMap(({ y }) => [...y, null]);
  return { x, y, yaxis: "y2", mode: "lines", hoverinfo: "skip", line: { color: colour("soft"), width: 1, ...line } };
}

function rowAxis(labels) {
  const range = [labels.length - 0.5, -0.5];
  const tickvals = labels.map((_, row) => row);
  return axis({ range, tickvals, ticktext: labels.map((label) => `${label}\u00a0`), ticks: "", showgrid: false, fixedrange: true });
}

// A mark takes the first lane with room. If none has any, it joins its neighbour, and the more urgent shows.
function placedMarks(frame, width) {
  const latest = [];
  const placed = [];
  for (const mark of frame.marks.toSorted((a, b) => a.step - b.step)) {
    const x = pixelOf(mark.step, frame, width);
    const free = latest.findIndex((other) => x - other.x >= MARK_SIZE);
    const lane = free < 0 ? latest.length : free;
    if (lane < MARK_LANES) {
      placed.push((latest[lane] = { ...mark, x, lane }));
    } else {
      const near = placed.at(-1);
      const { step } = near;
      Object.assign(near, mark.urgency > near.urgency && mark, { step, others: near.others + mark.others + 1 });
    }
  }
  return placed.map((mark) => ({ ...mark, y: MARK_SIZE * (mark.lane + 0.5) }));
}

function markTrace(marks) {
  return {
    name: "incidents",
    x: marks.map(({ step }) => step),
    y: marks.map(({ y }) => y),
    yaxis: "y2",
    mode: "markers+text",
    cliponaxis: false,
    text: marks.map(({ number, others }) => (others ? "+" : String(number))),
    textfont: { color: colour("card"), size: marks.some(({ number }) => number > 99) ? 8 : 10 },
    marker: {
      size: marks.map(({ outcome }) => MARK_SIZE - (outcome === "commanded" ? 4 : 2)),
      symbol: marks.map(({ outcome }) => (outcome === "commanded" ? "square" : "circle")),
      color: marks.map(({ outcome }) => colour(TONES[outcome])),
      opacity: 1,
      line: { width: 0 },
    },
    hoverinfo: "text",
    hovertext: marks.map(({ step, rule, action, ending, outcome, others }) => {
      const more = others ? `<br>and ${grouped(others)} more: click to zoom` : "";
      return `<b>${stepsText(step, step)}: ${literal(rule)}</b> (${outcome === "standing" ? "not mended" : ending})<br>${wrapped(action)}${more}`;
    }),
  };
}

function signTrace(name, steps, y, marker, texts) {
  const hovertext = steps.map((step, index) => `${stepsText(step, step)}<br>${texts[index] ?? texts[0]}`);
  return { name, x: steps, y: steps.map(() => y), yaxis: "y2", mode: "markers", marker, hoverinfo: "text", hovertext };
}

const crosses = (steps, y, text) => signTrace("not finite", steps, y, { symbol: "x", size: 8, color: colour("bad") }, [text]);

// The points in the range, and one more on each side, so that the line reaches the edges.
function visiblePart({ x, y, ...rest }, [low, high]) {
  const first = Math.max(0, x.findLastIndex((step) => step <= low));
  const beyond = x.findIndex((step) => step >= high);
  const stop = beyond < 0 ? x.length : beyond + 1;
  return { ...rest, x: x.slice(first, stop), y: y.slice(first, stop) };
}

function visibleValues(lines, range) {
  const inside = lines.flatMap(({ x, y }) => y.filter((value, i) => value !== null && inRange(x[i], range)));
  return inside.length ? inside : lines.flatMap(({ y }) => y.filter((value) => value !== null));
}

function drawLines(frame, lines, log, height) {
  const node = byId("line");
  const traces = lines.map(({ name, x, y }, index) => ({
    name,
    x,
    y,
    customdata: x.map(ownStep),
    mode: x.length < 100 ? "lines+markers" : "lines",
    line: { color: colour(index ? "second" : "line"), width: 1.4, dash: name === "schedule" ? "4px,3px" : "solid" },
    marker: { size: 4 },
    hovertemplate: `step %{customdata:,d}<br>${spoken(name)} %{y:.5~g}<extra></extra>`,
  }));
  const marks = (node.marks = placedMarks(frame, plotWidth(node, frame)));
  const lanes = MARK_SIZE * Math.max(1, ...marks.map(({ lane }) => lane + 1));
  const total = height + lanes - MARK_SIZE;
  const { notes } = frame;
  const restarts = embedded.restarts.map(([from]) => ({ x: [from - 0.5, from - 0.5], y: [0, total] }));
  const dotted = marks.length <= 40 ? marks.map(({ step, y }) => ({ x: [step, step], y: [y, total] })) : [];
  const beside = [
    { ...rulers(dotted, { dash: "2px,3px" }), opacity: 0.5 },
    rulers(restarts, { width: 2 }),
    crosses(lines[0].nonfinite, lanes + 10, "NaN or Inf"),
    signTrace("notes", notes.map(({ step }) => step), lanes + 2, { symbol: "triangle-down", size: 7, color: colour("neutral") }, notes.map(({ text }) => wrapped(text))),
    markTrace(marks),
  ];
  const above = (lanes + (lines[0].nonfinite.length ? 14 : 0)) / total;
  drawOnSteps(node, frame, [...traces, ...beside], total, { yaxis: valueAxis(visibleValues(lines, frame.range), { log, above, count: 7 }) });
}

const precisionColour = (name) => colour({ fp8: "fp8", bf16: "bf16" }[name] ?? "recipe");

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
    marker: { color: precisionColour(name), line: { color: precisionColour(name), width: 1 } },
    hoverinfo: name === "fp8" ? "skip" : "text",
    hovertext: spans.map(({ row, from, to }) => `<b>${literal(rows[row].label)}</b><br>${literal(name.toUpperCase())}, ${stepsText(from, to)}`),
  });
  const spansIn = (name) => rows.flatMap((one, row) => ((name === "bf16" ? one.spans : one.recipes?.[name]) ?? []).map(([from, to]) => ({ row, from, to })));
  const moved = [...new Set(rows.flatMap(({ recipes }) => Object.keys(recipes ?? {}))), "bf16"];
  const traces = [bars("fp8", rows.map((_, row) => ({ row, from: start, to: stop }))), ...moved.map((name) => bars(name, spansIn(name)))];
  const node = byId("precision");
  node.layerAt = ({ y }) => rows[Math.floor(y / (ROW_HEIGHT + 3))]?.label;
  drawOnSteps(node, frame, traces, rows.length * (ROW_HEIGHT + 3), {
    barmode: "overlay",
    yaxis: rowAxis(rows.map(({ label }) => literal(frame.shortName(label)))),
  });
}
