// Overlays any logged columns of any trials or variants. explorer.py describes the data that it is given.
const GREY = "#6b7480", PALE = "#c5cbd3", INK = "#22272e", RED = "#c62828";
const SHADES = ["#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#9ccb3b", "#d9c514"];
const CROWD = 12;  // more lines than this are joined into one trace for each colour, which keeps plotly quick
const MOST_POINTS = 2500;  // in a trace. A crowd of lines has fewer points each.
const MOST_PANELS = 36, CLOCKS = ["frames", "updates", "time"];

// Children that are strings stay text.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Plotly reads its text as HTML, and as maths between dollar signs.
const literal = text => text.replace(/[&<>$]/g, sign => `&#${sign.charCodeAt(0)};`);

// A mean whose weights fall with the distance, both ways, so that a curve neither lags nor starts from 0.
function smoothed(values, strength) {
  const keep = strength ? 1 - 1 / (1 + strength * values.length / 8) : 0;
  const sums = new Float64Array(values.length), weights = sums.slice();
  for (const order of [[...values.keys()], [...values.keys()].reverse()]) {
    let sum = 0, weight = 0;
    for (const at of order) {
      const known = Number.isFinite(values[at]);
      sums[at] += sum = keep * sum + (known ? values[at] : 0);
      weights[at] += weight = keep * weight + known;
    }
  }
  return values.map((value, at) => sums[at] / weights[at] + 0 * value);
}

function meanAndMargin(sessions, student) {
  const mean = [], margin = [];
  for (const at of sessions[0].keys()) {
    let count = 0, sum = 0, squares = 0;
    for (const own of sessions) if (Number.isFinite(own[at])) count++, sum += own[at];
    for (const own of sessions) if (Number.isFinite(own[at])) squares += (own[at] - sum / count) ** 2;
    mean.push(sum / count);
    margin.push(student[count] * Math.sqrt(squares / (count - 1) / count));
  }
  return {mean, margin};
}

// Curves with a gap after each, as one trace.
function joined(curves, style) {
  const trace = {x: [], y: [], customdata: [], text: [], mode: "lines", hoverinfo: "text+x+y", ...style};
  for (const {x, y, line, text} of curves) {
    const label = literal(text ?? line.label);
    const stride = Math.ceil(x.length / Math.max(20, MOST_POINTS / curves.length));
    for (const at of [...[...x.keys()].filter(at => (x.length - 1 - at) % stride === 0), -1]) {
      trace.x.push(x[at] ?? null), trace.y.push(Number.isFinite(y[at]) ? y[at] : null);
      trace.customdata.push(line.number), trace.text.push(label);
    }
  }
  const sparse = curves[curves.length > CROWD ? "every" : "some"](({y}) => y.filter(Number.isFinite).length < 2);
  return sparse ? {...trace, mode: "lines+markers", marker: {color: style.line.color, size: 6}} : trace;
}

function explore(root, {noun, lines, columns, tasks, axes, parallel, student, palette}, numbers, blank) {
  const varying = columns.filter(column => column.constant === null), several = lines.length > 1;
  const firstTasks = [...tasks.keys()].slice(0, 8), firstLines = lines.filter(line => line.chosen);
  const state = {
    lines: firstLines.map(line => line.number),
    tasks: firstTasks,
    columns: varying.filter(({score}) => score || varying.length * firstTasks.length <= MOST_PANELS).map(({key}) => key),
    clock: "frames", colour: "line", smoothing: 0, log: false, others: firstLines.length < lines.length,
    spread: !several ? "both" : firstLines.length <= 4 ? "bands" : "neither",
  };
  const first = structuredClone(state);
  Object.assign(state, history.state?.explorer);  // a live page has been loaded again
  const updaters = [], plots = new Map();
  let generation = 0;

  function change(values) {
    Object.assign(state, values);
    history.replaceState({...history.state, explorer: {...history.state?.explorer, ...values}}, "");
    return root.drawn = draw();
  }
  const toggle = (name, item) =>
    change({[name]: state[name].includes(item) ? state[name].filter(other => other !== item) : [...state[name], item]});

  function control(label, name, input, property = "value") {
    updaters.push(() => input[property] = state[name]);
    input.name = name;
    input.oninput = () => change({[name]: input.type === "range" ? +input.value : input[property]});
    return element("label", {}, ...input.type === "checkbox" ? [input, label] : [label, input]);
  }
  const menu = (label, name, options) =>
    control(label, name, element("select", {}, ...options.map(([value, text]) => element("option", {value}, text ?? value))));
  const check = (label, name) => control(label, name, element("input", {type: "checkbox"}), "checked");
  const button = (text, values) => element("button", {className: "action", onclick: () => change(values)}, text);

  function chips(label, name, items, ...actions) {
    return element("div", {className: "chips", id: name}, element("b", {}, label), ...actions, ...items.map(([item, text]) => {
      const chip = element("button", {value: item, onclick: () => toggle(name, item)}, text);
      updaters.push(() => chip.ariaPressed = state[name].includes(item));
      return chip;
    }));
  }

  const legend = element("div", {className: "legend"}), panels = element("div", {className: "explored"});
  const coordinates = element("div", {className: "plot", id: "coordinates"}), every = lines.map(line => line.number);
  const controls = element("div", {className: "controls"},
    menu("Against", "clock", CLOCKS.map(clock => [clock])),
    menu("Spread", "spread", [["bands", "95% bands"], ["sessions", "single sessions"], ["both"], ["neither"]]),
    ...axes.length ? [menu("Colour by", "colour", [["line", noun], ...axes.map((axis, at) => [at, axis.name])])] : [],
    control("Smoothing", "smoothing", element("input", {type: "range", min: 0, max: 1, step: 0.05})),
    check("Log axis", "log"),
    ...several ? [check(`Other ${noun}s in grey`, "others"), button(`All ${noun}s`, {lines: every}), button("None", {lines: []})] : [],
    button("First view", first));
  root.append(
    ...parallel && axes.length > 1 ? [element("p", {}, "Drag a box around points, or click one, to choose trials. The table above chooses them too."), coordinates] : [],
    ...tasks.length > 1 ? [chips("Envs", "tasks", tasks.map(({name}, at) => [at, name]))] : [],
    chips("Columns", "columns", columns.map(({key, title, constant}) => [key, constant ? `${title} = ${constant}` : title]),
      button("All", {columns: varying.map(({key}) => key)}), button("None", {columns: []})),
    element("div", {className: "toolbar"}, controls, legend), panels);
  for (const box of document.querySelectorAll("input[data-line]")) {
    updaters.push(() => box.checked = state.lines.includes(+box.dataset.line));
    const row = box.closest("tr");
    row.classList.add("choosable");
    row.onclick = () => getSelection().isCollapsed && toggle("lines", +box.dataset.line);
  }

  function shadeAt(axis, place) {
    if (place === null) return GREY;
    if (axis.choices) return palette[Math.round(place / (2 * axis.ticks[0][0]) - 0.5) % palette.length];
    return SHADES[Math.max(0, Math.min(SHADES.length - 1, Math.floor(place * SHADES.length)))];
  }
  function colourOf(line) {
    if (state.colour !== "line") return shadeAt(axes[state.colour], line.places[state.colour]);
    return state.lines.length > 2 * CROWD ? palette[line.number % palette.length] : line.colour;
  }

  function byColour(curves, style) {
    const groups = new Map();
    for (const curve of curves) {
      const key = state.lines.length > CROWD ? colourOf(curve.line) : curve.line;
      groups.has(key) ? groups.get(key).push(curve) : groups.set(key, [curve]);
    }
    return [...groups.values()].reverse().map(own => joined(own, style(colourOf(own[0].line))));
  }

  function curveOf(line, task, key) {
    const log = line.logs.find(log => log.task === task && log.columns.includes(key));
    if (!log) return [];
    const row = index => numbers.subarray(log.at + index * log.points, log.at + (index + 1) * log.points);
    const start = CLOCKS.length + log.columns.indexOf(key) * log.sessions;
    const raw = Array.from({length: log.sessions}, (_, session) => row(start + session));
    const sessions = state.smoothing ? raw.map(values => smoothed(values, state.smoothing)) : raw;
    const {mean, margin} = meanAndMargin(sessions, log.pooled ? [] : student);
    return [{line, x: row(CLOCKS.indexOf(state.clock)), y: mean, margin, sessions}];
  }

  function band({x, y, margin, line}, count) {
    const known = [...x.keys()].filter(at => Number.isFinite(margin[at])), back = [...known].reverse();
    const low = at => state.log ? Math.max(y[at] - margin[at], y[at] / 100) : y[at] - margin[at];
    return {
      x: [...known, ...back].map(at => x[at]), y: [...known.map(low), ...back.map(at => y[at] + margin[at])], meta: "band",
      mode: "none", fill: "toself", fillcolor: colourOf(line), opacity: 0.18 / Math.max(1, count / 2) ** 0.75, hoverinfo: "skip",
    };
  }

  function figure(task, column) {
    const chosen = new Set(state.lines), curves = own => own.flatMap(line => curveOf(line, task, column.key));
    const shown = curves(lines.filter(line => chosen.has(line.number))), crowded = shown.length > CROWD;
    const others = state.others ? curves(lines.filter(line => !chosen.has(line.number))) : [];
    const sessions = !/sessions|both/.test(state.spread) ? [] : shown.flatMap(({line, x, sessions}) =>
      sessions.map((y, at) => ({line, x, y, text: `${line.label}${several ? ", session" : "Session"} ${at}`})));
    const bands = /bands|both/.test(state.spread) ? shown.map(curve => band(curve, shown.length)) : [];
    const data = [
      ...others.length ? [joined(others, {meta: "others", line: {color: PALE, width: 1}, opacity: 0.6})] : [],
      ...bands,
      ...byColour(sessions, color => ({meta: "sessions", line: {color, width: 0.8}, opacity: 0.4})),
      ...byColour(shown, color => ({meta: "mean", line: {color, width: crowded ? 1 : 2}, opacity: crowded ? 0.7 : 1})),
    ];
    // The axis follows the chosen lines. A wide band runs off it, and so does the loss of another trial that diverged.
    const framing = [...shown, ...sessions, ...column.score || !shown.length ? others : []];
    const levels = tasks[task].levels[column.key] ?? [], usable = y => Number.isFinite(y) && (y > 0 || !state.log);
    let low = Infinity, high = -Infinity;
    for (const {y} of [...framing, {y: levels.map(([, y]) => y)}]) for (const x of y) if (usable(x)) low = Math.min(low, x), high = Math.max(high, x);
    if (state.log) [low, high] = [Math.log10(low), Math.log10(high)];
    const room = (high - low || Math.abs(high) || 1) * (bands.length ? 0.15 : 0.05), layout = structuredClone(blank);
    layout.title.text = literal(column.title + (tasks.length > 1 ? ` · ${tasks[task].name}` : ""));
    layout.title.font.size = 13;
    layout.margin = {l: 52, r: 12, t: 32, b: 40};
    layout.xaxis.title.text = {frames: tasks[task].frames, updates: "Updates", time: "Wall time (s)"}[state.clock];
    Object.assign(layout.yaxis, {type: state.log ? "log" : "linear", range: low <= high ? [low - room, high + room] : undefined, hoverformat: ".4~r"});
    layout.shapes = levels.filter(([, y]) => usable(y)).map(([text, y], at) => ({
      type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: {color: text === "Limit" ? RED : INK, width: 1, dash: "dot"},
      label: {text: literal(text), textposition: ["end", "start", "middle"][at % 3], font: {size: 10, color: GREY}},
    }));
    if (!(low <= high) && framing.length) {
      layout.annotations = [{text: "Nothing above 0 for a log axis", xref: "paper", yref: "paper", showarrow: false}];
    }
    return {data, layout, config};
  }

  function parallelFigure() {
    const chosen = new Set(state.lines), x = [...axes.keys()], layout = structuredClone(blank);
    const curves = lines.map(line => ({line, x, y: line.places.map(place => place ?? -0.08)}));
    const style = (color, width, size) => ({mode: "lines+markers", hoverinfo: "text", line: {color, width}, marker: {color, size}, unselected: {marker: {opacity: 1}}});
    const data = [
      joined(curves.filter(({line}) => !chosen.has(line.number)), {...style(PALE, 1, 4), opacity: 0.6}),
      ...byColour(curves.filter(({line}) => chosen.has(line.number)), color => style(color, chosen.size > CROWD ? 1 : 2, 6)),
    ];
    Object.assign(layout.xaxis, {tickvals: x, ticktext: axes.map(({name}) => literal(name)), range: [-0.1, axes.length - 0.75], gridcolor: GREY, showline: false, fixedrange: true});
    Object.assign(layout.yaxis, {visible: false, range: [-0.12, 1.05], fixedrange: true});
    const note = {showarrow: false, xanchor: "left", xshift: 5, bgcolor: "#ffffffd9", font: {size: 11}};
    layout.annotations = axes.flatMap((axis, x) => axis.ticks.map(([y, text]) => ({x, y, text: literal(text), ...note})));
    return {data, layout: {...layout, dragmode: "select", selections: [], margin: {l: 16, r: 16, t: 8, b: 30}}, config: {...config, displayModeBar: false}};
  }

  function drawLegend() {
    const entry = (colour, text, more) => element("button", more ?? {}, element("span", {style: `border-top:3px solid ${colour}`}), text);
    const axis = axes[state.colour], listed = lines.filter(line => lines.length <= CROWD || state.lines.includes(line.number));
    const entries = listed.slice(0, CROWD).map(line =>
      entry(colourOf(line), line.label, {value: line.number, ariaPressed: state.lines.includes(line.number), onclick: () => toggle("lines", line.number)}));
    if (axis) legend.replaceChildren(`${axis.name}:`, ...axis.ticks.map(([place, text]) => entry(shadeAt(axis, place), text)));
    else legend.replaceChildren(...several ? entries : [], listed.length > CROWD ? `and ${listed.length - CROWD} more` : "");
    for (const box of document.querySelectorAll("input[data-line]")) {
      const line = lines.find(line => line.number === +box.dataset.line);
      box.style.accentColor = line ? colourOf(line) : "";
    }
  }

  async function draw() {
    const own = ++generation, wanted = [];
    updaters.forEach(update => update());
    drawLegend();
    for (const column of columns.filter(({key}) => state.columns.includes(key))) {
      for (const task of [...state.tasks].sort((a, b) => a - b)) {
        if (!lines.some(line => line.logs.some(log => log.task === task && log.columns.includes(column.key)))) continue;
        const id = `${column.key} ${task}`, wide = state.tasks.length > 1 ? state.tasks.length % 3 > 0 : column.score;
        if (!plots.has(id)) plots.set(id, element("div", {}));
        Object.assign(plots.get(id).dataset, {column: column.key, task, wide});
        wanted.push([plots.get(id), () => figure(task, column)]);
      }
    }
    panels.replaceChildren(...wanted.map(([plot]) => plot));
    if (coordinates.isConnected) wanted.push([coordinates, parallelFigure]);
    // What is on the screen comes first, and a newer choice ends the work on an older one.
    const distance = plot => Math.abs(plot.getBoundingClientRect().top - innerHeight / 3);
    for (const [plot, made] of wanted.sort(([a], [b]) => distance(a) - distance(b))) {
      const fresh = !plot.data;
      await Plotly.react(plot, made());
      if (fresh && several) {
        plot.on("plotly_click", ({points}) => toggle("lines", points[0].customdata));
        plot.on("plotly_selected", event => event?.points.length && change({lines: [...new Set(event.points.map(point => point.customdata))]}));
      }
      await new Promise(resolve => setTimeout(resolve));
      if (own !== generation) return;
    }
  }
  return root.drawn = draw();
}
