const config = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
  toImageButtonOptions: {format: "svg"},
};

// The reverse of _packed in page.py.
async function unpacked(id) {
  const text = document.getElementById(id).textContent.replaceAll("~", "<"), words = new Uint32Array(text.length / 5);
  for (let at = text.length - 1; at >= 0; at--) words[at / 5 | 0] = words[at / 5 | 0] * 85 + text.charCodeAt(at) - 40;
  const stream = new Blob([new Uint8Array(words.buffer, 4, words[0])]).stream();
  return new Uint8Array(await new Response(stream.pipeThrough(new DecompressionStream("deflate"))).arrayBuffer());
}

function floats(planes) {
  const count = planes.length / 4, bytes = new Uint8Array(planes.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = planes[(at & 3) * count + (at >> 2)];
  return new Float32Array(bytes.buffer);
}

// A live page loads again, less often as it grows stale, and never under the reader's hand.
function keepUp(written) {
  const age = Math.max(0, Date.now() / 1000 - written.dataset.at);
  written.append(`, ${age < 120 ? `${Math.round(age)} s` : `${Math.round(age / 60)} min`} ago`);
  let due = Date.now() + 1000 * Math.min(60, Math.max(5, age / 2));
  for (const kind of ["pointerdown", "keydown", "input", "wheel"]) addEventListener(kind, () => due = Math.max(due, Date.now() + 8000), true);
  scrollTo(0, history.state?.scroll ?? 0);
  setInterval(() => {
    if (Date.now() < due || document.hidden || document.activeElement.matches("select")) return;
    history.replaceState({...history.state, scroll: scrollY}, "");
    location.reload();
  }, 500);
}

const drawn = (async () => {
  const [plotly, data, numbers] = await Promise.all(["plotly", "data", "numbers"].map(unpacked));
  document.head.append(element("script", {}, new TextDecoder().decode(plotly)));
  const {figures, explorer, blank} = JSON.parse(new TextDecoder().decode(data));
  const explored = explorer && explore(document.getElementById("explorer"), explorer, floats(numbers), blank);
  if (document.getElementById("written")) keepUp(document.getElementById("written"));
  await explored;
  for (const [index, plot] of document.querySelectorAll("figure .plot").entries()) {
    await Plotly.newPlot(plot, {...figures[index], config});
  }
})();

for (const entry of document.querySelectorAll("figure .legend button")) entry.onclick = () => {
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
