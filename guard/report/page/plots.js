// A page of line plots under a verdict. Plots over the same quantity zoom together.

const zooms = new Map();
const logs = new Map();

function zoomPlots(over, range) {
  zooms.set(over, range);
  drawPlots();
}

function plotTraces(lines) {
  const colours = ["line", "second", "good", "bf16", "bad"].map(colour);
  const data = lines.filter(({ role }) => role !== "guide" && role !== "faint");
  return lines.map((line) => {
    const { name, x, y, role } = line;
    const style = { guide: { color: colour("soft"), dash: "4px,3px" }, faint: { color: colour("shade"), width: 1 } }[role];
    return {
      x,
      y,
      name: literal(name),
      mode: x.length < 50 && !role ? "lines+markers" : "lines",
      line: { width: 1.4, color: colours[data.indexOf(line) % colours.length], ...style },
      hovertemplate: "%{y:.5~g}",
    };
  });
}

function drawPlots() {
  embedded.plots.forEach(({ lines, x_title }, index) => {
    const [node, button] = [byId(`plot-${index}`), byId(`log-${index}`)];
    const range = zooms.get(x_title);
    const inside = (x) => !range || (x >= range[0] && x <= range[1]);
    const values = lines.flatMap(({ x, y }) => y.filter((value, i) => value !== null && inside(x[i])));
    const canLog = values.length > 0 && values.every((value) => value > 0);
    const log = canLog && (logs.get(index) ?? wantsLog(values));
    Object.assign(button, { hidden: !canLog, ariaPressed: String(log) });
    byId(`reset-${index}`).hidden = !range;
    plot(node, plotTraces(lines), {
      height: isNarrow() ? 260 : 320,
      margin: { l: 40, r: 16, t: 8, b: 40 },
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      hovermode: "x",
      xaxis: axis({ title: { text: literal(x_title) }, exponentformat: "SI", ...(range && { range: [...range] }) }),
      yaxis: { ...valueAxis(values, { log, above: 0, count: 6 }), automargin: true, zeroline: true, zerolinecolor: colour("hatch") },
    });
    onZoom(node, (chosen) => zoomPlots(x_title, chosen));
  });
}

function plotCard({ title, x_title }, index) {
  const toggle = ({ target }) => logs.set(index, target.ariaPressed !== "true") && drawPlots();
  const bar = element(
    "div",
    { className: "bar" },
    element("h2", {}, title),
    element("span", { className: "hint" }),
    element("button", { id: `reset-${index}`, hidden: true, onclick: () => zoomPlots(x_title, null) }, "Whole run"),
    element("button", { id: `log-${index}`, hidden: true, onclick: toggle }, "Log scale"),
  );
  return element("section", { className: "card" }, bar, element("div", { id: `plot-${index}` }));
}

document.title = byId("name").textContent = embedded.title;
if (embedded.banner) {
  const { tone, title, message, notes } = embedded.banner;
  byId("verdict").className = tone;
  byId("status").textContent = title;
  byId("message").textContent = message;
  byId("findings").append(...terms(notes));
} else {
  byId("verdict").remove();
}
byId("figures").append(...embedded.figures.map(figureTile));
byId("notes").append(...embedded.notes.map((note) => element("p", {}, note)));
byId("plots").append(...embedded.plots.map(plotCard));
if (embedded.table.length) byId("table").append(tableOf(embedded.table));
addEventListener("DOMContentLoaded", drawPlots);
onThemeChange(drawPlots);
onWidthChange(drawPlots);
