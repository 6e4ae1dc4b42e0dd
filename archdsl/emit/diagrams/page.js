"use strict";
const ROW_PITCH = 44, ROW_MIDDLE = 20, COSTLIEST = 8, MOST_FOUND = 50;
const COSTS = { parameters: "parameters", macs: "MACs" };
const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent), rows = data.rows;
const dims = (list) => list.join("\u00d7");
const count = (number) => number.toLocaleString("en");
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const short = (number) => brief.format(number).replace("B", "G");

// Rows come in execution order, so a block holds those from its own index to `last`.
const uses = new Map(), byKey = new Map(), largest = { parameters: 1, macs: 1 };
rows.forEach((row, index) => {
  const use = (uses.get(row.path) ?? 0) + 1;  // a reused step has the path of its first use
  uses.set(row.path, use);
  row.parent = rows[row.parent];
  Object.assign(row, { index, last: index, level: (row.parent?.level ?? 0) + 1, key: use > 1 ? `${row.path}#${use}` : row.path });
  for (let block = row.parent; block; block = block.parent) block.last = index;
  for (const cost in COSTS) largest[cost] = Math.max(largest[cost], row[cost] ?? 0);
  byKey.set(row.key, row);
});
const edges = rows.flatMap((to) => to.reads.map(([from, onlySize]) => ({ from: rows[from], to, onlySize })));
const holds = (block, row) => block.index <= row.index && row.index <= block.last;
const entering = (row) => edges.filter((edge) => holds(row, edge.to) && !holds(row, edge.from));
const leaving = (row) => edges.filter((edge) => holds(row, edge.from) && !holds(row, edge.to));

// The state lives in the address, so that a reload or a link brings it back.
let depth, toggled, chosen, shown = [];
const isOpen = (row) => row.kind === "block" && (row.level < depth) !== toggled.has(row);

function saveState() {
  const state = new URLSearchParams();
  if (chosen) state.set("at", chosen.key);
  if (depth !== data.depth) state.set("depth", depth);
  if ($("#search").value) state.set("find", $("#search").value);
  for (const row of toggled) state.append("toggle", row.key);
  history.replaceState(null, "", `#${state}`);
}

function loadState() {
  const state = new URLSearchParams(location.hash.slice(1)), at = byKey.get(state.get("at"));
  depth = Number(state.get("depth")) || data.depth;
  toggled = new Set(state.getAll("toggle").map((key) => byKey.get(key)).filter(Boolean));
  $("#search").value = state.get("find") ?? "";
  listFound();
  drawRows();
  choose(at, "center");
}

// Strings become text nodes, so nothing from a spec is ever parsed as markup.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  for (const child of children) element.append(child);
  return element;
}

function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function link(row, remark = row.title) {
  const button = make("button", "link", make("span", "", row.path), " ", make("span", "muted", remark));
  button.onclick = () => choose(row, "center");
  return button;
}

function rowElement(row) {
  const bars = Object.keys(COSTS).flatMap((cost) => {
    const bar = make("i", cost);
    bar.style.width = `${100 * (row[cost] ?? 0) / largest[cost]}%`;
    return [bar, make("span", "", row[cost] ? short(row[cost]) : "\u00a0")];
  });
  const title = [row.title || row.path.split(".").at(-1), row.note].filter(Boolean).join(", ");
  const element = make("div", `row ${row.kind}`, make("span", "title", title),
    make("span", "muted path", make("bdi", "", row.path)), make("span", "muted shape", row.shape), make("span", "bars", ...bars));
  Object.assign(element, { id: `row${row.index}`, role: "treeitem", ariaLevel: row.level, tabIndex: -1 });
  element.dataset.path = row.path;
  element.style.marginLeft = `min(${(row.level - 1) * 2.5}%, 20%)`;
  if (row.fill) element.style.background = row.fill;
  element.onclick = () => row.kind === "block" ? toggle(row) : choose(row);
  return element;
}

function drawRows() {
  const list = document.createDocumentFragment();
  shown = [];
  for (const row of rows) {
    const isShown = !row.parent || (row.parent.standIn === row.parent && isOpen(row.parent));
    row.standIn = isShown ? row : row.parent.standIn;  // the folded block that its edges go to
    if (isShown) {
      row.position = shown.push(row) - 1;
      row.element ??= rowElement(row);
      if (row.kind === "block") row.element.ariaExpanded = isOpen(row);
      list.append(row.element);
    }
  }
  $("#rows").replaceChildren(list);
  drawEdges();
}

// An edge to the next layer runs straight down. Any other swings out to a lane, which a row's edges share.
function drawEdges() {
  const stops = shown.filter((row) => !isOpen(row)), next = new Map(stops.map((row, at) => [row, stops[at + 1]]));
  const lines = new Map(), reach = new Map();
  for (const edge of edges) {
    const from = edge.from.standIn, to = edge.to.standIn, key = `${from.index} ${to.index}`;
    if (from === to) continue;
    if (!lines.has(key)) lines.set(key, { from, to, edges: [] });
    lines.get(key).edges.push(edge);
    if (next.get(from) !== to) reach.set(from, Math.max(reach.get(from) ?? 0, to.position));
  }
  const lanes = [], laneOf = new Map();
  for (const [from, end] of [...reach].sort(([a, aEnd], [b, bEnd]) => aEnd - a.position - (bEnd - b.position))) {
    let lane = lanes.findIndex((taken) => taken.every(([first, last]) => last <= from.position || end <= first));
    if (lane < 0) lane = lanes.push([]) - 1;
    lanes[lane].push([from.position, end]);
    laneOf.set(from, lane);
  }
  const step = Math.min(10, $("main").clientWidth / 5 / (lanes.length || 1)), trunk = 10 + step * lanes.length;
  const y = (row) => row.position * ROW_PITCH + ROW_MIDDLE, picture = document.createDocumentFragment();
  for (const line of lines.values()) {
    const { from, to } = line, x = trunk - 6 - step * (laneOf.get(from) + 1);
    const course = next.get(from) === to ? `V${y(to) - 4} m-3,-6 l3,6 l3,-6`
      : `Q${x},${y(from) + 4} ${x},${y(from) + 16} V${y(to) - 12} Q${x},${y(to)} ${trunk - 4},${y(to)} m-5,-4 l5,4 l-6,2`;
    const onlySize = line.edges.every((edge) => edge.onlySize);
    const path = svg("path", { d: `M${trunk},${y(from)} ${course}`, class: onlySize ? "size" : "" });
    picture.append(Object.assign(path, { edges: line.edges }));
  }
  for (const row of stops) picture.append(svg("circle", { cx: trunk, cy: y(row), r: 3.5 }));
  $("#edges").replaceChildren(picture);
  $("#rows").style.marginLeft = `${trunk + 10}px`;
  markEdges();
}

function markEdges() {
  const sides = { in: new Set(chosen && entering(chosen)), out: new Set(chosen && leaving(chosen)) };
  for (const path of $("#edges").querySelectorAll("path")) {
    for (const side in sides) path.classList.toggle(side, path.edges.some((edge) => sides[side].has(edge)));
  }
}

function flip(row) {
  if (!toggled.delete(row)) toggled.add(row);
}

function toggle(row) {
  flip(row);
  drawRows();
  choose(row);
}

function unfoldTo(levels) {
  depth = levels;
  toggled.clear();
  drawRows();
  choose(chosen?.standIn);
}

// With no row, the panel lists the costliest layers.
function choose(row, scrollTo = "nearest") {
  if (row && row.standIn !== row) {
    for (let block = row.parent; block; block = block.parent) if (!isOpen(block)) flip(block);
    drawRows();
  }
  for (const old of [chosen, rows[0]]) if (old) Object.assign(old.element, { ariaSelected: false, tabIndex: -1 });
  chosen = row;
  Object.assign((row ?? rows[0]).element, { ariaSelected: Boolean(row), tabIndex: 0 });
  $("aside").replaceChildren(...(row ? details(row) : overview()));
  $("aside").scrollTop = 0;
  markEdges();
  row?.element.focus({ preventScroll: true });
  row?.element.scrollIntoView({ block: scrollTo });
  saveState();
}

const share = (row, cost) => `${(100 * row[cost] / (data[cost] || 1)).toFixed(1)}%`;

function overview() {
  const lists = ["macs", "parameters"].map((cost) => {
    const layers = rows.filter((row) => row.kind === "layer" && row[cost]).sort((a, b) => b[cost] - a[cost]);
    const links = layers.slice(0, COSTLIEST).map((row) => link(row, `${short(row[cost])}, ${share(row, cost)}`));
    return make("section", `most-${cost}`, make("h3", "", `Layers with the most ${COSTS[cost]}`), ...links);
  });
  const keys = "\u2191 \u2193 move, \u2192 unfolds, \u2190 folds or goes to the parent, [ and ] follow an edge, / finds.";
  return [...lists, make("h3", "", "Keys"), keys];
}

function details(row) {
  const links = (found, end) => {
    const values = new Set(found.filter((edge) => !edge.onlySize).map((edge) => edge[end]));
    const ends = row.kind === "layer" && end === "from" ? found.map((edge) => edge.from) : [...new Set(found.map((edge) => edge[end]))];
    return ends.length && make("div", "", ...ends.map((other) => link(other, values.has(other) ? other.title : "only the size")));
  };
  const cost = (name) => name in row && `${count(row[name])} (${share(row, name)})`;
  const field = row.field, place = data.places[row.place];
  const lines = [
    ["Op", row.title], ["Reads", links(entering(row), "from"), "in"], ["Read by", links(leaving(row), "to"), "out"],
    ["Part of", row.parent && link(row.parent)], ["Output", row.shape], ["Parameters", cost("parameters")], ["MACs", cost("macs")],
    ["Kept to train", row.kept && `${row.kept} a sample`],
    ["Receptive field", field && `${dims(field.size)}, stride ${dims(field.stride)}${field.global ? ", and a global path" : ""}`],
  ].filter(([, value]) => value);
  return [
    make("h2", "", row.path),
    make("table", "", ...lines.map(([name, value, side = ""]) => make("tr", side, make("td", side, name), make("td", "", value)))),
    ...(place ? [make("h3", "", `${place.file}, line ${place.line}`), make("pre", "", place.text)] : []),
    ...(field ? [make("h3", "", `On the ${dims(data.size)} input`), fieldPicture(field)] : []),
  ];
}

function fieldPicture(field) {
  // The last two axes, for the position nearest the middle of the input. One axis is drawn as a strip.
  const axes = field.size.map((size, axis) => {
    const length = data.size[axis], step = field.stride[axis] || 1;
    const centre = field.center[axis] + Math.max(0, Math.round((length / 2 - field.center[axis]) / step)) * field.stride[axis];
    return { length, size, start: centre - size / 2 };
  }).slice(-2);
  if (axes.length === 1) axes.unshift({ length: axes[0].length / 6, size: axes[0].length / 6, start: 0 });
  const [y, x] = axes, low = (a) => Math.min(0, a.start), span = (a) => Math.max(a.length, a.start + a.size) - low(a);
  const margin = span(x) / 40;
  const picture = svg("svg", { viewBox: `${low(x) - margin} ${low(y) - margin} ${span(x) + 2 * margin} ${span(y) + 2 * margin}`, role: "img", "aria-label": "The receptive field on the input" });
  picture.append(
    svg("rect", { width: x.length, height: y.length, fill: field.global ? "#f6dcc8" : "#fff", stroke: "#333" }),
    svg("rect", { id: "field", x: x.start, y: y.start, width: x.size, height: y.size, fill: "#c4520a66", stroke: "#c4520a" }));
  return picture;
}

// The path itself comes first, then paths that end in the text, then whatever has it.
function matches() {
  const text = $("#search").value.trim().toLowerCase();
  const rank = (row) => {
    const path = row.path.toLowerCase();
    return [path === text, path.endsWith(`.${text}`), path.includes(text), row.title.toLowerCase().replaceAll("\u00d7", "x").includes(text.replaceAll("\u00d7", "x"))].indexOf(true);
  };
  return text ? rows.map((row) => [rank(row), row]).filter(([at]) => at >= 0).sort(([a], [b]) => a - b).map(([, row]) => row) : [];
}

function listFound() {
  const found = matches(), more = found.length - MOST_FOUND;
  const remark = more > 0 ? `and ${count(more)} more` : !found.length && $("#search").value.trim() ? "Nothing matches." : "";
  $("#found").replaceChildren(...found.slice(0, MOST_FOUND).map((row) => link(row)), ...(remark ? [make("span", "muted", remark)] : []));
}

const KEYS = {
  ArrowDown: (row) => choose(shown[row.position + 1] ?? row),
  ArrowUp: (row) => choose(shown[row.position - 1] ?? row),
  ArrowLeft: (row) => isOpen(row) ? toggle(row) : choose(row.parent ?? row),
  ArrowRight: (row) => row.kind === "block" && (isOpen(row) ? KEYS.ArrowDown(row) : toggle(row)),
  Home: () => choose(shown[0]),
  End: () => choose(shown.at(-1)),
  Enter: (row) => row.element.click(),
  " ": (row) => row.element.click(),
  // The farthest end, since the arrow keys reach the nearest.
  "[": (row) => choose(entering(row).reduce((far, edge) => edge.from.index < far.index ? edge.from : far, row)),
  "]": (row) => choose(leaving(row).at(-1)?.to ?? row),
};

document.onkeydown = (event) => {
  const isShortcut = event.metaKey || ((event.ctrlKey || event.altKey) && !"[]".includes(event.key));  // some keyboards type [ with AltGr
  if (isShortcut) return;
  if (event.target === $("#search")) {
    if (event.key === "Enter" && matches().length) choose(matches()[0], "center");
    return;
  }
  if (event.key === "/") $("#search").focus();
  else if (event.key in KEYS && event.target.matches("body, .row")) KEYS[event.key](chosen ?? rows[0]);
  else return;
  event.preventDefault();
};

document.title = $("h1").textContent = data.title;
$("#totals").textContent = `${count(data.parameters)} parameters, ${count(data.macs)} MACs`;
$("#search").onfocus = () => $("#search").select();
$("#search").oninput = () => { listFound(); saveState(); };
$("#found").onmousedown = (event) => event.preventDefault();  // Safari gives a button no focus, and the list would close
$("#unfold").onclick = () => unfoldTo(Infinity);
$("#fold").onclick = () => unfoldTo(1);
$("#overview").onclick = () => choose();
window.onhashchange = loadState;
window.onresize = drawEdges;
loadState();
