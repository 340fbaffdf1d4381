// Shows the rows that page.cpp wrote. Text from the data only ever goes into text nodes. A group's
// rows are drawn when it is first opened, so a graph of any size costs only what is on show.
"use strict";

const MOST_ROWS_IN_A_GROUP = 400;
const ROWS_OPEN_AT_FIRST = 120;
const DEEPEST_MODULE = 32;
const MOST_NEIGHBOURS = 8;
const SEARCH_DELAY_MS = 200;
const MARKS = { made: "+", erased: "−", changed: "~", moved: "↕" };
const SECTIONS = { param: "inputs", input: "inputs", grad: "gradients" };

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const sides = data.rewritten ? [0, 1] : [0];
const state = { rule: null, matches: [], at: -1, chosen: null, pending: null };
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function tint(element, rule) {
  element.style.setProperty("--hue", (209 + 137.5 * rule) % 360);
  return element;
}

const badge = (rule, tag = "span") => tint(make(tag, "rule", data.rules[rule].name), rule);

const swatch = (rule) => Object.assign(tint(make("i", "rule"), rule), { title: data.rules[rule].name });

// Rows, and the path of groups that each is folded under.

function readRows(graph) {
  let direction = "forward";
  let section = null;
  const rows = graph.rows.map((pair) => {
    const cells = pair.length === 1 ? [pair[0], pair[0]] : pair;
    const cell = cells[1] ?? cells[0];
    const rules = new Set(cells.flatMap((c) => c?.events ?? []).map((event) => event.rule));
    if (cell.op === "backward") direction = "backward";
    // What stands between the `grad` lines only serves them.
    section = SECTIONS[cell.op] ?? (section === "gradients" && !cells[0] ? section : null);
    const module = cell.module ? cell.module.split(".", DEEPEST_MODULE) : null;
    const words = cells.flatMap((c) => (c ? [c.text, c.module ?? "", c.source ?? ""] : []));
    words.push(...[...rules].map((rule) => data.rules[rule].name));
    const path = section ? [section] : cell.op === "return" ? [] : module;
    return { graph, cells, rules, direction, path, words: words.join("\n").toLowerCase() };
  });
  placeStrays(rows);
  return rows.filter((row) => row.cells[0]?.op !== "backward");
}

// A node of no module goes into the innermost one that holds both its neighbours.
function placeStrays(rows) {
  let previous = [];
  let strays = [];
  for (const row of [...rows, { path: [] }]) {
    if (!row.path) {
      strays.push(row);
      continue;
    }
    const fork = previous.findIndex((name, depth) => name !== row.path[depth]);
    for (const stray of strays) stray.path = fork < 0 ? previous : previous.slice(0, fork);
    [previous, strays] = [row.path, []];
  }
}

// Groups. Each holds neighbouring rows, so the listing stays in execution order.

function group(name, items) {
  while (items.length > MOST_ROWS_IN_A_GROUP) {
    const parts = [];
    for (let i = 0; i < items.length; i += MOST_ROWS_IN_A_GROUP) {
      parts.push(group(`part ${parts.length + 1}`, items.slice(i, i + MOST_ROWS_IN_A_GROUP)));
    }
    items = parts;
  }
  const made = { name, items, size: 0, rules: new Set() };
  for (const item of items) {
    item.parent = made;
    made.size += item.size ?? 1;
    item.rules.forEach((rule) => made.rules.add(rule));
  }
  return made;
}

function runs(rows, keyOf) {
  const all = [];
  for (const row of rows) {
    if (all.length === 0 || keyOf(row) !== all.at(-1).key) all.push({ key: keyOf(row), rows: [] });
    all.at(-1).rows.push(row);
  }
  return all;
}

function fold(rows, depth) {
  return runs(rows, (row) => row.path[depth]).flatMap((run) => {
    if (run.key === undefined) return run.rows;
    const items = fold(run.rows, depth + 1);
    const name = run.rows[0].path.slice(0, depth + 1).join(".");
    return items.length === 1 && items[0].items ? items : [group(name, items)];
  });
}

function foldGraph(graph, rows) {
  const prefix = data.graphs.length > 1 ? `${graph.name}: ` : "";
  return runs(rows, (row) => row.direction).map((run) => group(prefix + run.key, fold(run.rows, 0)));
}

// The listing.

function highlighted(text) {
  const wanted = byId("search").value.trim().toLowerCase();
  const at = wanted ? text.toLowerCase().indexOf(wanted) : -1;
  if (at < 0) return [text];
  const end = at + wanted.length;
  return [text.slice(0, at), make("mark", "", text.slice(at, end)), text.slice(end)];
}

// On the left what became of the node, and on the right where it came from.
const mainEvent = (cell, side) => cell.events?.at(side === 0 ? -1 : 0);

function drawCell(row, side) {
  const cell = row.cells[side];
  const element = make("div", "cell");
  if (!cell) return element;
  const event = mainEvent(cell, side);
  if (event) {
    tint(element, event.rule).dataset.mark = MARKS[event.edit];
    if (side === 1 || !row.cells[1]) element.append(badge(event.rule));
  }
  element.append(...highlighted(cell.text));
  element.classList.toggle("chosen", state.chosen?.row === row && state.chosen.side === side);
  element.onclick = () => choose(row, side);
  return element;
}

function redraw(row) {
  row?.element?.replaceChildren(...sides.map((side) => drawCell(row, side)));
}

function draw(item, depth) {
  if (!item.items) {
    item.element = make("div", "row");
    redraw(item);
    return item.element;
  }
  const rules = [...item.rules].sort((a, b) => a - b).map(swatch);
  const size = make("small", "", counted(item.size, "line"));
  const summary = make("summary", "", item.name, size, ...rules);
  summary.style.setProperty("--depth", depth);
  item.depth = depth;
  item.element = make("details", "", summary);
  item.element.ontoggle = () => item.element.open && unfold(item);
  return item.element;
}

function unfold(item) {
  if (item.element.children.length === 1) {
    item.element.append(...item.items.map((child) => draw(child, item.depth + 1)));
  }
  item.element.open = true;
}

function reveal(item) {
  if (!item.parent) return;
  reveal(item.parent);
  unfold(item.parent);
}

function isListed(row) {
  if (state.rule !== null) return row.rules.has(state.rule);
  return !byId("changes").checked || row.rules.size > 0;
}

function drawListing() {
  for (const row of allRows) row.element = row.parent = null;
  const tops = data.graphs.flatMap((graph) => foldGraph(graph, graph.rows.filter(isListed)));
  byId("graphs").replaceChildren(...tops.map((top) => draw(top, 0)));
  // Whole levels open for as long as they fit.
  let shown = tops.length;
  for (let level = tops; level.length > 0; level = level.flatMap((g) => g.items.filter((i) => i.items))) {
    shown += level.reduce((sum, item) => sum + item.items.length, 0);
    if (shown > ROWS_OPEN_AT_FIRST && level !== tops) break;
    level.slice(0, ROWS_OPEN_AT_FIRST).forEach(unfold);
    if (level.length > ROWS_OPEN_AT_FIRST) break;
  }
  search();
}

// Search.

function search() {
  clearTimeout(state.pending);
  state.pending = null;
  const wanted = byId("search").value.trim().toLowerCase();
  state.matches = wanted ? allRows.filter((row) => isListed(row) && row.words.includes(wanted)) : [];
  state.at = -1;
  allRows.forEach(redraw);
  byId("matches").textContent = wanted ? "No match" : "";
  step(1);
}

function step(by) {
  const count = state.matches.length;
  if (count === 0) return;
  state.at = (state.at + by + count) % count;
  byId("matches").textContent = `${state.at + 1} of ${count.toLocaleString("en")}`;
  const row = state.matches[state.at];
  goTo(row, row.cells[1] ? sides.at(-1) : 0);
}

function goTo(row, side) {
  if (!isListed(row)) {
    byId("changes").checked = false;
    filterBy(null);
  }
  reveal(row);
  choose(row, side);
  row.element.scrollIntoView({ block: "center" });
}

// The inspector.

function shape(tag, attributes, ...children) {
  const element = document.createElementNS(byId("shapes").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Operands stand above the node and users below, each joined to it by a line down the left.
function drawNeighbours(centre, side, operands, users) {
  const rows = [...operands.slice(0, MOST_NEIGHBOURS), centre, ...users.slice(0, MOST_NEIGHBOURS)];
  const middle = (index) => 15 + 30 * index;
  const hub = middle(rows.indexOf(centre));
  const picture = shape("svg", { viewBox: `0 0 316 ${30 * rows.length}` });
  rows.forEach((row, index) => {
    const cell = row.cells[side];
    const [y, x] = [middle(index), row === centre ? 1 : 34];
    const name = cell.results ? `%${cell.results[0]}` : "";
    const room = Math.max(38 - cell.op.length, 8);
    const label = `${name.length > room ? `%…${name.slice(3 - room)}` : name} ${cell.op}`;
    const event = mainEvent(cell, side);
    const box = shape(
      "g",
      { class: `${event ? "edited" : ""} ${row === centre ? "centre" : ""}` },
      shape("title", {}, cell.text),
      shape("rect", { x, y: y - 11, width: 315 - x, height: 22, rx: 4 }),
      shape("text", { x: x + 6, y: y + 4 }, label),
    );
    box.onclick = () => goTo(row, side);
    const line = y < hub ? `M34 ${y} H16 V${hub - 11} m-4 -6 l4 6 l4 -6` : `M16 ${hub + 11} V${y} H34 m-6 -4 l6 4 l-6 4`;
    if (row !== centre) picture.append(shape("path", { d: line }));
    picture.append(event ? tint(box, event.rule) : box);
  });
  return picture;
}

function choose(row, side) {
  const former = state.chosen?.row;
  state.chosen = { row, side };
  [former, row].forEach(redraw);

  const cell = row.cells[side];
  const linked = (theirs, ours) => {
    const names = new Set(cell[ours]);
    return row.graph.rows.filter((other) => other.cells[side]?.[theirs]?.some((name) => names.has(name)));
  };
  const [operands, users] = [linked("results", "operands"), linked("operands", "results")];
  const history = (cell.events ?? []).map(({ rule, edit, firing }) =>
    make("p", "", `${edit} by `, badge(rule), ` ${data.rules[rule].place}, firing ${firing}`),
  );
  const part = (title, ...content) => (content[0] ? [make("h2", "", title), ...content] : []);
  byId("inspector").replaceChildren(
    make("code", "", cell.text),
    ...part(
      `${counted(operands.length, "operand")}, ${counted(users.length, "user")}`,
      drawNeighbours(row, side, operands, users),
    ),
    ...part("History", ...history),
    ...part("Module", cell.module),
    ...part("Source", cell.source),
  );
}

// The controls.

function filterBy(rule) {
  state.rule = rule;
  [...byId("legend").children].forEach((button, i) => button.setAttribute("aria-pressed", i === rule));
  drawListing();
}

for (const graph of data.graphs) graph.rows = readRows(graph);
const allRows = data.graphs.flatMap((graph) => graph.rows);

document.title = byId("title").textContent = data.title;
const nodesOn = (side) => counted(allRows.filter((row) => row.cells[side]).length, "node");
byId("before").textContent = data.rewritten ? `Before: ${nodesOn(0)}` : nodesOn(0);
byId("after").textContent = `After: ${nodesOn(1)}`;
byId("after").hidden = byId("changes-label").hidden = !data.rewritten;
data.rules.forEach(({ place, count }, rule) => {
  const button = badge(rule, "button");
  button.append(` ×${count.toLocaleString("en")}`);
  button.title = `${place}. Click to show only this rule's nodes.`;
  button.onclick = () => filterBy(state.rule === rule ? null : rule);
  byId("legend").append(button);
});

// Searching at each key would open the groups of every half-typed word.
byId("search").oninput = () => {
  clearTimeout(state.pending);
  state.pending = setTimeout(search, SEARCH_DELAY_MS);
};
byId("search").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  if (state.pending === null) step(event.shiftKey ? -1 : 1);
  else search();
};
byId("next").onclick = () => step(1);
byId("previous").onclick = () => step(-1);
byId("changes").onchange = drawListing;
byId("fold").onclick = () => document.querySelectorAll("details").forEach((d) => (d.open = false));
document.onkeydown = (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").select();
};
filterBy(null);
