// The page of line plots.

function drawPlots() {
  const colours = ["line", "second", "good", "bf16", "bad"].map(colour);
  embedded.plots.forEach(({ lines, x_title }, index) => {
    const traces = lines.map(({ name, x, y }) => ({
      x,
      y,
      name: literal(name),
      mode: x.length < 50 ? "lines+markers" : "lines",
      line: { width: 1.4 },
    }));
    plot(byId(`plot-${index}`), traces, {
      height: 340,
      margin: { l: 60, r: 16, t: 30, b: 44 },
      colorway: colours,
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      hovermode: "x",
      uirevision: "kept",
      xaxis: axis({ title: { text: literal(x_title) }, exponentformat: "SI" }),
      yaxis: axis({ automargin: true }),
    });
  });
}

document.title = byId("name").textContent = embedded.title;
byId("notes").append(...embedded.notes.map((note) => element("p", {}, note)));
embedded.plots.forEach(({ title }, index) => {
  const bar = element("div", { className: "bar" }, element("h2", {}, title));
  byId("plots").append(element("section", { className: "card" }, bar, element("div", { id: `plot-${index}` })));
});
addEventListener("DOMContentLoaded", drawPlots);
onThemeChange(drawPlots);
