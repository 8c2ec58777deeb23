// The page's data, and the only ways in which it becomes elements: never as markup.

const facts = JSON.parse(document.getElementById("facts").textContent);
const packs = new Map(all("[data-cases-of]").map((pack) => [pack.dataset.casesOf, pack]));
const unpackedPacks = new Map();
const UNBOUNDED = 1e30;

function all(selector, within = document) {
  return [...within.querySelectorAll(selector)];
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

function element(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function shape(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function button(text, onClick) {
  const node = element("button", { type: "button" }, text);
  node.addEventListener("click", () => onClick(node));
  return node;
}

function unpacked(pack, revive = (value) => value) {
  if (!unpackedPacks.has(pack)) {
    const bytes = Uint8Array.from(atob(pack.textContent), (letter) => letter.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    unpackedPacks.set(pack, new Response(stream).json().then(revive));
  }
  return unpackedPacks.get(pack);
}

async function casesOf(op) {
  const named = ([column, id, dtype, check, kernel, status, share, group, details]) => (
    { op, column: facts.columns[column], id, dtype, check, kernel, status, share, group, ...details }
  );
  return packs.has(op) ? unpacked(packs.get(op), (rows) => rows.map(named)) : [];
}

async function allCases() {
  const lists = [];
  for (const op of packs.keys()) lists.push(await casesOf(op));
  return lists.flat();
}

function worstFirst(a, b) {
  return facts.ranks[a.status] - facts.ranks[b.status]
    || (b.check === "parity") - (a.check === "parity") || (b.share ?? 0) - (a.share ?? 0);
}

function number(count) {
  return count.toLocaleString("en");
}

function shareText(share) {
  if (share === null) return "";
  if (share <= 1) return `${Math.round(share * 100)}%`;
  if (share >= UNBOUNDED) return "∞";
  return `${share < 1000 ? share : share.toExponential(0).replace("+", "")}×`;
}

function chip(status) {
  return element("span", { class: `chip ${status}` }, `${facts.signs[status]} ${status}`);
}
