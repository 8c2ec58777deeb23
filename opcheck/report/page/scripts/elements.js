// Builds elements. Data only ever becomes text nodes and attributes, never markup.

// The budget share of a wrong NaN, infinity or integer.
const UNBOUNDED = 1e30;

function selectAll(selector, within = document) {
  return [...within.querySelectorAll(selector)];
}

// Replace a node's children. Lists are flattened, and what is false or empty is left out.
function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function populate(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return fill(node, children);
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

function createCopyButton(label, text) {
  return createButton(label, async (node) => {
    try {
      await navigator.clipboard.writeText(text);
      node.textContent = "Copied";
    } catch {
      // Browsers allow it only in files and over HTTPS.
      prompt("Copy it from here:", text);
    }
    setTimeout(() => { node.textContent = label; }, 1500);
  });
}

function renderChip(status) {
  return element("span", { class: `chip ${toClass(status)}` }, `${facts.signs[status]} ${status}`);
}

function toClass(status) {
  return status.replace(" ", "-");
}

// On a phone a row becomes a card, in which each cell needs the heading of its column.
function labelCells(table) {
  const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  for (const cell of selectAll("td:not([data-label])", table)) cell.dataset.label = headings[cell.cellIndex];
  return table;
}

function formatNumber(count) {
  return count.toLocaleString("en");
}

function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

function formatShare(share) {
  if (share === null) return "";
  if (share <= 1) return `${Math.round(share * 100)}%`;
  if (share >= UNBOUNDED) return "∞";
  return `${share < 1000 ? share : share.toExponential(0).replace("+", "")}×`;
}
