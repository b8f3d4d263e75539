"""The style sheet and script of a report."""

STYLE = """
* { box-sizing: border-box; }
body { margin: 0 auto; padding: 32px 24px 64px; max-width: 1200px; color: #22272e; background: #fff;
  font: 14px/1.5 system-ui, -apple-system, "Segoe UI", Roboto, Helvetica, Arial, sans-serif; }
h1 { margin: 0; font-size: 26px; overflow-wrap: anywhere; }
h2 { margin: 36px 0 12px; padding-bottom: 4px; font-size: 18px; border-bottom: 1px solid #d8dde3; }
h3 { margin: 20px 0 6px; font-size: 14px; }
p, figcaption { margin: 6px 0; color: #59626e; overflow-wrap: anywhere; }
figcaption { font-size: 13px; }
.warning { padding: 6px 12px; color: #5c4400; background: #fff8e1; border-left: 3px solid #e69f00; }
.tiles { display: flex; flex-wrap: wrap; gap: 12px; margin: 18px 0; }
.tile { flex: 1 1 150px; padding: 10px 14px; background: #f5f7f9; border-radius: 6px; color: #59626e; }
.tile b { display: block; font-size: 22px; color: #22272e; }
.scroll { max-height: 640px; margin: 8px 0; overflow: auto; }
.scroll:has(.prose) { max-height: 280px; }
table { min-width: 50%; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 11px; text-align: left; border-bottom: 1px solid #e8ebef; white-space: pre; }
th { position: sticky; top: 0; background: #f5f7f9; cursor: pointer; }
th[aria-sort=ascending]::after { content: " ▲"; }
th[aria-sort=descending]::after { content: " ▼"; }
.number { text-align: right; }
.prose { min-width: 260px; white-space: pre-wrap; overflow-wrap: anywhere; }
.best { font-weight: 700; }
.good, .best { color: #00694d; background: #e7f6f0; }
.bad { color: #b3261e; background: #fdeeed; }
.muted { color: #78818d; }
.swatch { display: inline-block; width: 10px; height: 10px; margin-right: 7px; border-radius: 2px; }
.charts { display: flex; flex-wrap: wrap; }
figure { width: 100%; margin: 8px 0 16px; }
figure.half { width: 50%; padding-right: 16px; }
.panels { display: grid; grid-template-columns: repeat(var(--columns), minmax(0, 1fr)); }
.legend { display: flex; flex-wrap: wrap; justify-content: center; gap: 0 16px; }
.legend button { padding: 2px 0; border: 0; background: none; color: inherit; font: inherit; font-size: 12px;
  cursor: pointer; }
.legend button[aria-pressed=false] { opacity: 0.35; }
.legend span { margin-right: 5px; font-weight: 700; }
.legend span:empty { display: inline-block; width: 22px; vertical-align: middle; }
summary { margin: 6px 0; cursor: pointer; }
pre { margin: 0; padding: 12px; overflow: auto; background: #f5f7f9; font-size: 12px; }
@media (max-width: 800px) { .panels { grid-template-columns: minmax(0, 1fr); } figure.half { width: 100%; } }
@media print { .scroll { max-height: none; } figure { break-inside: avoid; } }
"""

SCRIPT = """
const figures = JSON.parse(document.getElementById("figures").textContent);
const config = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
  toImageButtonOptions: {format: "svg"},
};
document.querySelectorAll(".plot").forEach((plot, i) => Plotly.newPlot(plot, {...figures[i], config}));

for (const entry of document.querySelectorAll(".legend button")) entry.onclick = () => {
  const visible = entry.ariaPressed === "false";
  entry.ariaPressed = visible;
  for (const plot of entry.closest("figure").querySelectorAll(".plot")) {
    const traces = plot.data.flatMap((trace, i) => trace.meta === entry.value ? [i] : []);
    if (traces.length) Plotly.restyle(plot, {visible}, traces);
  }
};

for (const heading of document.querySelectorAll("th")) heading.onclick = () => {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.children) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const body = heading.closest("table").tBodies[0];
  body.append(...[...body.rows].sort((...rows) => {
    const [a, b] = rows.map(row => row.cells[heading.cellIndex]);
    const [x, y] = [a.dataset.value, b.dataset.value];
    if (x && y) return sign * (x - y);
    return x ? -1 : y ? 1 : sign * a.textContent.localeCompare(b.textContent);
  }));
};
"""
