// Loads the page's data, and builds elements. Data only ever becomes text nodes, never markup.

const facts = JSON.parse(document.getElementById("facts").textContent);
const payloads = new Map(selectAll("[data-cases-of]").map((payload) => [payload.dataset.casesOf, payload]));
const decompressed = new Map();
// The budget share of a wrong NaN, infinity or integer.
const UNBOUNDED = 1e30;

function selectAll(selector, within = document) {
  return [...within.querySelectorAll(selector)];
}

function populate(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

function element(tag, attributes = {}, ...children) {
  return populate(document.createElement(tag), attributes, children);
}

function createSvg(tag, attributes = {}, ...children) {
  return populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function createButton(text, onClick) {
  const node = element("button", { type: "button" }, text);
  node.addEventListener("click", () => onClick(node));
  return node;
}

// Decode the gzipped JSON in a <script> element, once.
function decompress(payload, revive = (value) => value) {
  if (!decompressed.has(payload)) {
    const bytes = Uint8Array.from(atob(payload.textContent), (letter) => letter.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    decompressed.set(payload, new Response(stream).json().then(revive));
  }
  return decompressed.get(payload);
}

async function loadCases(op) {
  const named = ([column, id, dtype, check, kernel, status, share, group, details]) => (
    { op, column: facts.columns[column], id, dtype, check, kernel, status, share, group, ...details }
  );
  return payloads.has(op) ? decompress(payloads.get(op), (rows) => rows.map(named)) : [];
}

async function loadAllCases() {
  const lists = [];
  for (const op of payloads.keys()) lists.push(await loadCases(op));
  return lists.flat();
}

// The same order as `sort_worst_first` in Python.
function compareWorstFirst(a, b) {
  return facts.ranks[a.status] - facts.ranks[b.status]
    || (b.check === "parity") - (a.check === "parity") || (b.share ?? 0) - (a.share ?? 0);
}

function formatNumber(count) {
  return count.toLocaleString("en");
}

function formatShare(share) {
  if (share === null) return "";
  if (share <= 1) return `${Math.round(share * 100)}%`;
  if (share >= UNBOUNDED) return "∞";
  return `${share < 1000 ? share : share.toExponential(0).replace("+", "")}×`;
}

function renderChip(status) {
  return element("span", { class: `chip ${status}` }, `${facts.signs[status]} ${status}`);
}
