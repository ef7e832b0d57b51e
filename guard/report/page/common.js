// What every page needs: its data, safe text, the banner and figures, and plots in the page's colours.

const embedded = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const grouped = new Intl.NumberFormat("en-US").format;
const onThemeChange = (draw) => matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
const TOUCH = matchMedia("(pointer: coarse)").matches;
const isNarrow = () => document.documentElement.clientWidth < 640;
const percent = (share) => `${Number((100 * share).toPrecision(3))}%`;

// Strings among the children become text nodes, never markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A long layer name may break after its dots.
function breakable(text) {
  const parts = text.split(/(\s+)/).map((word) => (word.length > 28 ? word.split(/(?<=[./])(?=[a-z])/i) : [word]));
  return parts.flatMap((word) => word.flatMap((part, index) => (index ? [element("wbr"), part] : [part])));
}

// A command is set apart, and one click selects it.
function prose(text) {
  return text.split(/`(fp8guard [^`]+)`/).flatMap((part, index) => (index % 2 ? [element("code", {}, part)] : breakable(part)));
}

const terms = (pairs) => pairs.flatMap(([label, text]) => [element("dt", {}, label), element("dd", {}, ...prose(text))]);

function figureTile({ label, value, note }) {
  return element("div", { className: "figure" }, element("span", {}, label), element("b", {}, value), element("span", {}, note));
}

// The first row is the head.
function tableOf([head, ...rows]) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, ...(cell.split ? breakable(cell) : [cell]))));
  return element("table", {}, row("th", head), ...rows.map((cells) => row("td", cells)));
}

// Plotly reads tags and entities in every label and hover.
function literal(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// A hover label has no width of its own.
const wrapped = (text) => (text.match(/\S.{0,47}(?=\s|$)|\S+/gs) ?? []).map(literal).join("<br>");

function reading(value, digits = 3) {
  if (!Number.isFinite(value)) return value > 0 ? "inf" : value < 0 ? "-inf" : "NaN";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size && (size >= 1e5 || size < 1e-3) ? rounded.toExponential().replace("e+", "e") : String(rounded);
}

function axis(options) {
  return { gridcolor: colour("rule"), zeroline: false, exponentformat: "e", ...options };
}

// At most about `count` round numbers from `low` to `high`.
function roundNumbers(low, high, count) {
  const power = 10 ** Math.floor(Math.log10((high - low) / count));
  const step = power * [1, 2, 5, 10].find((factor) => (high - low) / (factor * power) <= count);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

// Plotly labels the steps of a log axis with bare digits, so that 20 and 200 both read "2".
function logTicks(low, high, count) {
  if (high - low < 0.7) return roundNumbers(10 ** low, 10 ** high, count);
  const stride = Math.ceil((high - low) / count);
  const factors = 3 * (high - low) <= count + 1 ? [1, 2, 5] : 2 * (high - low) <= count + 1 ? [1, 3] : [1];
  const first = Math.floor(low / stride);
  const powers = Array.from({ length: Math.ceil(high / stride) - first + 1 }, (_, index) => 10 ** (stride * (first + index)));
  return powers.flatMap((power) => factors.map((factor) => factor * power)).filter((tick) => tick >= 10 ** low && tick <= 10 ** high);
}

// An axis for these values that leaves the share `above` of its height free.
function valueAxis(values, { log, above = 0.05, count = 5 }) {
  const placed = log ? values.filter((value) => value > 0).map(Math.log10) : values;
  let [low, high] = placed.reduce(([a, b], value) => [Math.min(a, value), Math.max(b, value)], [Infinity, -Infinity]);
  if (!placed.length) [low, high] = [0, 1];
  const margin = high - low > 1e-9 * Math.abs(high) ? 0.06 * (high - low) : 0.1 * Math.abs(high) || 0.5;
  [low, high] = [low - margin, high + margin];
  const tickvals = log ? logTicks(low, high, count) : roundNumbers(low, high, count);
  const ticktext = tickvals.map((tick) => reading(tick, 7));
  const range = [low, low + (high - low) / (1 - above)];
  return axis({ type: log ? "log" : "linear", range, fixedrange: true, tickvals, ticktext });
}

// On a linear axis, one huge spike flattens all the rest.
function wantsLog(values) {
  const sorted = Float64Array.from(values).sort();
  return sorted[0] > 0 && sorted.at(-1) > 10 * sorted[sorted.length >> 1];
}

function plot(node, traces, layout) {
  const hoverlabel = { bgcolor: colour("card"), bordercolor: colour("soft"), font: { color: colour("ink") } };
  const themed = {
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: isNarrow() ? 10 : 11, color: colour("soft") },
    hoverlabel: { ...hoverlabel, align: "left", namelength: -1 },
    showlegend: false,
    width: node.clientWidth,
  };
  node.style.height = `${layout.height}px`;
  // Plotly would take a swipe for a zoom. Kept from touches, it still gets a tap, as the browser's click.
  if (!node.data) node.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  const config = { displayModeBar: false, showTips: false, doubleClick: "autosize" };
  return Plotly.react(node, traces, { ...themed, ...layout }, config);
}

// Calls back with the range that a drag has chosen, or with null after a double click.
function onZoom(chart, zoom) {
  if (chart.dataset.listening) return;
  chart.dataset.listening = "yes";
  chart.on("plotly_relayout", (change) => {
    if (change["xaxis.autorange"]) zoom(null);
    else if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) zoom([...chart.layout.xaxis.range]);
  });
}

// A phone's address bar changes the height with every scroll, which needs no redrawing.
function onWidthChange(draw) {
  let timer;
  let width = document.documentElement.clientWidth;
  addEventListener("resize", () => {
    if (width === document.documentElement.clientWidth) return;
    width = document.documentElement.clientWidth;
    clearTimeout(timer);
    timer = setTimeout(draw, 200);
  });
}

const swatch = (className, text, style = "") => element("span", { className: "key" }, element("span", { className, style }), text);
