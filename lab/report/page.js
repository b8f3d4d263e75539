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
