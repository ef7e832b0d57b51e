// What every page needs: its data, safe text, and plots in the page's colours.

const embedded = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const grouped = new Intl.NumberFormat("en-US").format;
const onThemeChange = (draw) => matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);

// Strings among the children become text nodes, never markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Plotly reads tags and entities in every label and hover.
function literal(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function axis(options) {
  return { gridcolor: colour("rule"), zeroline: false, exponentformat: "e", ...options };
}

function plot(node, traces, layout) {
  const hoverlabel = { bgcolor: colour("card"), bordercolor: colour("soft"), font: { color: colour("ink") } };
  const themed = {
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("soft") },
    hoverlabel: { ...hoverlabel, align: "left", namelength: -1 },
    showlegend: false,
  };
  node.style.height = `${layout.height}px`;
  const config = { displayModeBar: false, responsive: true, showTips: false, doubleClick: "autosize" };
  return Plotly.react(node, traces, { ...themed, ...layout }, config);
}
