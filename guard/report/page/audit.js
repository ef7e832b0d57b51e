// The latest precision audit of the run.

const AUDIT_ROWS = 10;

function auditGaps({ before, after }) {
  const text = ({ loss, loss_error, gradient }) =>
    `${reading(Number(loss))} ± ${reading(Number(loss_error), 2)} in the loss, and ${percent(Number(gradient))} in the gradient.`;
  return [["Gap now", text(before)], ...(after ? [["With the plan", text(after)]] : [])];
}

function auditLayers({ layers, keep }, layerButton) {
  const row = ({ name, flops, harm }) => [layerButton(name), percent(Number(flops)), percent(Number(harm)), keep.includes(name) ? "keep" : ""];
  const shown = [...layers.filter(({ name }) => keep.includes(name)), ...layers.filter(({ name }) => !keep.includes(name))];
  const more = layers.length > AUDIT_ROWS ? [[`${grouped(layers.length - AUDIT_ROWS)} more layers`, "", "", ""]] : [];
  return tableOf([["Layer", "FLOPs", "Harm", "Plan"], ...shown.slice(0, AUDIT_ROWS).map(row), ...more]);
}

function showAudit({ step, plan }, layerButton) {
  byId("audit-hint").textContent = `at step ${grouped(step)}`;
  byId("audit-text").replaceChildren(...terms([["Verdict", plan.summary], ...auditGaps(plan), ...plan.notes.map((note) => ["Note", note])]));
  byId("audit-layers").replaceChildren(auditLayers(plan, layerButton));
}

function drawAudit({ plan: { curve, budget } }) {
  const [x, y] = [0, 1].map((column) => curve.map((point) => 100 * point[column]));
  const remaining = { x, y, mode: "lines", line: { color: colour("line"), width: 1.6 }, hovertemplate: "%{x:.3~g}% of the FLOPs<br>leaves %{y:.3~g}%<extra></extra>" };
  const limit = { x: [100 * budget, 100 * budget], y: [0, 100], mode: "lines+text", text: ["", " budget"], textposition: "bottom right", hoverinfo: "skip" };
  plot(byId("audit-curve"), [remaining, { ...limit, line: { color: colour("soft"), width: 1, dash: "2px,3px" } }], {
    height: 230,
    margin: { l: 56, r: 14, t: 8, b: 42 },
    xaxis: axis({ title: { text: "FLOPs kept in high precision" }, ticksuffix: "%", fixedrange: true }),
    yaxis: axis({ title: { text: "predicted harm left" }, ticksuffix: "%", range: [-3, 103], fixedrange: true }),
  });
}
